"""From the files of a Paddle export to a layer."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxfluid._atomic import PathLike
from jaxfluid._files import as_path, reading, whole_version
from jaxfluid.errors import FormatError
from jaxfluid.export import InputSpec
from jaxfluid.paddle import formats
from jaxfluid.paddle.program import ImportedLayer, make_layer, make_plan, read_graph, state_keys

_ARRAYS = (np.ndarray, np.generic, jax.Array)
_NARROWED = {"int64": "int32", "float64": "float32", "complex128": "complex64"}


@whole_version
def import_program(
    path: PathLike,
    *,
    fetch: str | Sequence[str] | None = None,
    weights: PathLike | None = None,
    input_spec: Sequence[InputSpec] | None = None,
    padded: bool = False,
    state_dict: Mapping[str, object] | None = None,
) -> ImportedLayer:
    """The layer of a saved Paddle program. The arguments are those of `jf.load_program`.

    `state_dict` is what `weights` holds, where that is not a file of Paddle's.
    """
    path = as_path(path)
    program = formats.find_program(path)
    graph = read_graph(program)
    plan = make_plan(graph, fetch, program)
    if plan.problems:
        listed = "".join(f"\n  {problem}" for problem in plan.problems)
        raise FormatError(
            f"{program} has parts that jaxfluid cannot run:{listed}\n{plan.advice} Its weights "
            "still open with jf.load."
        )
    source = path if weights is None else as_path(weights)
    if state_dict is not None:
        loaded = formats.Loaded("state dict", state_dict)
    else:
        if weights is not None:
            with reading(source):
                source.stat()
        loaded = formats.read_for_program(program, source)
    # What the export says of its variables holds for other weights too.
    info = program.with_suffix(".pdiparams")
    names, frozen = (
        ({}, frozenset[str]()) if weights is None else formats.read_info(info, graph.stored)
    )
    keys = state_keys(plan)
    names |= {key: name for name, key in keys.items()}
    # Automatic names depend on what else a process had built, so the export's own keys come first.
    others = {key: name for key, name in loaded.automatic_names.items() if key not in names}
    arrays = _by_variable(loaded.value, others) | _by_variable(loaded.value, names)
    if weights is not None and keys.keys() <= arrays.keys() and {*graph.stored} - arrays.keys():
        # A state dict has no key for a constant, or for what `fetch` cuts off.
        own = formats.read_for_program(program, path)
        arrays = _by_variable(own.value, own.automatic_names) | arrays
    # A training program also declares its optimizer's state, which is often saved apart.
    wanted = [n for n in graph.stored if graph.fetches or n in plan.stored or n in arrays]
    for name in (*keys, *wanted):
        if name not in arrays:
            raise FormatError(
                f"{program} declares {name}, which the weights at {source} lack. Use those that "
                "were saved with it, or its own `params | buffers`."
            )
        arrays[name] = _widened(arrays[name], graph.variables[name].dtype)
        formats.check_fit(name, graph.variables[name], program, arrays[name], source)
    stored = {name: arrays[name] for name in wanted}
    return make_layer(plan, stored, frozen | loaded.frozen, input_spec, padded)


def _by_variable(state: object, names: Mapping[str, str]) -> dict[str, np.ndarray]:
    """The arrays of `state` under their own keys, and under the variables that those stand for."""
    items = state.items() if isinstance(state, Mapping) else ()
    arrays = {k: np.asarray(v) for k, v in items if isinstance(v, _ARRAYS)}
    return {names[key]: array for key, array in arrays.items() if key in names} | arrays


def _widened(array: np.ndarray, declared: np.dtype | None) -> np.ndarray:
    """Undoes JAX's narrowing to 32 bits. Any other dtype is left for `check_fit` to refuse."""
    if declared is not None and _NARROWED.get(declared.name) == array.dtype.name:
        return array.astype(declared)
    return array
