"""Exported programs: a checkpoint of the weights with the StableHLO attached, or an ONNX file."""

import os
from collections.abc import Mapping, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp

from jaxfluid import _atomic, checkpoint
from jaxfluid._atomic import PathLike
from jaxfluid._pytrees import PyTree
from jaxfluid.checkpoint import load_with_attachment, save_with_attachment
from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError
from jaxfluid.export import (
    Export,
    ExportedLayer,
    InputSpec,
    Record,
    StoredLayer,
    StoredState,
    export_program,
)
from jaxfluid.io._load import PROGRAM_VERSION_KEY, Kind, classify
from jaxfluid.io._persistables import load_persistables, read_persistables
from jaxfluid.jit import PartialProgram, loaded_program
from jaxfluid.nn import StateDict
from jaxfluid.paddle import from_state_dict, import_program

VERSION = 2


def save_program(
    program: object,
    params: Mapping[str, PyTree],
    buffers: Mapping[str, PyTree],
    path: PathLike,
    input_spec: Sequence[PyTree] | None = None,
    *,
    fetch_names: Sequence[str] | None = None,
    gradient: bool = True,
    precision: str | None = None,
    overwrite: bool = False,
    check: bool = True,
) -> None:
    """Saves both modes of `program`, their gradients and its weights, as one atomic checkpoint.

    A `path` that ends in `.onnx` gets eval mode alone, as one file. That needs the extra `onnx`.

    Args:
        program: A program, or a model or function that `jf.to_static` takes.
        params: The weights by name, whose shapes are fixed in the export.
        buffers: The buffers that go with `params`. For a plain function, both are `{}`.
        path: A new or empty folder, a checkpoint to replace, or an `.onnx` file.
        input_spec: For each argument a `jf.InputSpec`, an example array, a nest of those, or a
            static value, which is fixed in the export. A loaded program needs none.
        fetch_names: A name for each output.
        gradient: False leaves the gradients out, which is quicker and smaller.
        precision: That of the products on a GPU or TPU, as `jax.default_matmul_precision` takes
            it, such as "highest" or "bfloat16". By default a Paddle program has "highest".
        overwrite: For ONNX, replaces any file, and not only an unchanged one that this call wrote.
        check: For ONNX, False skips comparing the model with `program` in onnxruntime.

    Example:
        >>> model = nn.Linear(3, 2)
        >>> params, buffers = jf.init(model, jax.random.key(0))
        >>> jf.save_program(model, params, buffers, "linear", [jf.InputSpec([None, 3])])
        >>> jf.io.inspect("linear").format
        'jaxfluid program'
    """
    if not (isinstance(params, Mapping) and isinstance(buffers, Mapping)):
        raise ArgumentTypeError(
            "params and buffers must be dicts, or {} where there are none. Write "
            "save_program(program, params, buffers, path, input_spec)."
        )
    if isinstance(path, str | os.PathLike) and os.fsdecode(path).lower().endswith(".onnx"):
        if precision is not None:
            raise ArgumentError("An ONNX model's precision is its runtime's. Leave precision out.")
        path = _atomic.local_path(path)
        data = onnx_converter().to_onnx(program, params, buffers, input_spec, fetch_names, check)
        with _atomic.replace_file(path, writer="jf.save_program", overwrite=overwrite) as staging:
            staging.write_bytes(data)
        return
    if overwrite or not check:
        raise ArgumentError(
            f"overwrite= and check= are for ONNX, and {path} does not end in .onnx. Leave them out."
        )
    record = export_program(program, params, buffers, input_spec, fetch_names, gradient, precision)
    write_program(record, params, buffers, path)


def onnx_converter() -> ModuleType:
    """The package `export.onnx`, which only the extra makes importable."""
    try:
        import jaxfluid.export.onnx as converter
    except ImportError as error:
        raise ArgumentError(
            f'Writing ONNX needs onnx and onnxruntime ({error}). Run pip install "jaxfluid[onnx]", '
            'or in a checkout pip install ".[onnx]".'
        ) from error
    return converter


def write_program(
    record: Record,
    params: Mapping[str, PyTree],
    buffers: Mapping[str, PyTree],
    path: PathLike,
    metadata: Mapping[str, object] | None = None,
) -> None:
    """The second half of `save_program`, for writing one export with many sets of weights."""
    if both := params.keys() & buffers.keys():
        raise ArgumentError(f"{min(both)!r} is both a parameter and a buffer. Rename one.")
    metadata = {**(metadata or {}), PROGRAM_VERSION_KEY: VERSION}
    save_with_attachment({**params, **buffers}, record, path, metadata=metadata)


def load_program(
    path: PathLike,
    *,
    fetch: str | Sequence[str] | None = None,
    weights: PathLike | None = None,
    input_spec: Sequence[InputSpec] | None = None,
    max_loop_steps: int | None = None,
    padded: bool = False,
) -> tuple[PartialProgram, StateDict, StateDict]:
    """Opens an exported program, without the model's source.

    The program takes its inputs in feed order or by feed name, and returns several outputs as a
    tuple. `program.model` is a layer, with `feed_names`, `fetch_names` and `input_spec`.

    Args:
        path: A folder from `save_program`; or the folder, prefix or file of a program of Paddle's,
            which alone takes `fetch`, `input_spec`, `max_loop_steps` and `padded`.
        fetch: The outputs, from the names in `program.model.inner_values`. Only the ops, inputs
            and weights that they need are kept.
        weights: Other weights than the program's own, in the same shapes: any file or folder that
            `jf.load_persistables` opens, such as a trainer's checkpoint of this program.
        input_spec: The inputs' shapes, in place of those that the file declares.
        max_loop_steps: A bound on each data-dependent loop, which a gradient through it needs.
        padded: Gives each output whose shape depends on the data as a `jf.paddle.Padded`. The
            program is then one piece, which `jax.jit`, `jax.vmap` and `jf.save_program` take.

    Returns:
        `(program, params, buffers)`. The program starts in eval mode.

    Example:
        >>> jf.save_program(lambda x: 2 * x, {}, {}, "double", [jf.InputSpec([None])])
        >>> program, params, buffers = jf.load_program("double")
        >>> out, buffers = program(params, buffers, jnp.arange(3.0))
        >>> out.tolist()
        [0.0, 2.0, 4.0]
    """
    if classify(path) is not Kind.WEIGHTS:
        if padded or any(option is not None for option in (fetch, input_spec, max_loop_steps)):
            raise ArgumentError(
                f"{path} is not a program of Paddle's, so it is fixed as it was exported. Pass "
                "only the path and weights=."
            )
        layer: StoredLayer = _exported_layer(path)
        if weights is not None:
            layer = layer.clone(stored=_fitted(layer, weights))
    else:
        state = None  # Files of weights are read with the program, which may have to name them.
        if weights is not None and (kind := classify(weights)) is not Kind.WEIGHTS:
            state, _ = read_persistables(weights, kind)
        layer = import_program(
            path,
            fetch=fetch,
            weights=weights,
            input_spec=input_spec,
            padded=padded,
            state_dict=state,
        )
    params, buffers = (
        {key: jax.device_put(value) for key, value in state.items()}
        for state in (layer.stored.params, layer.stored.buffers)
    )
    return loaded_program(layer, max_loop_steps), params, buffers


def _fitted(layer: StoredLayer, weights: PathLike) -> StoredState:
    state_dict, _ = load_persistables(weights)
    try:
        return StoredState(*from_state_dict(layer, state_dict))
    except ArgumentError as error:
        raise ArgumentError(
            f"The weights at {weights} are not this program's. For more control, load it without "
            f"weights=, and call jf.from_state_dict. {error}"
        ) from None


def _exported_layer(path: PathLike) -> ExportedLayer:
    version = checkpoint.read_metadata(path).get(PROGRAM_VERSION_KEY)
    weights_advice = "Its weights still open with jf.load."
    if version is None:
        raise FormatError(
            f"{path} is a checkpoint with no program. Open it with jf.load, or write one "
            "with jf.save_program."
        )
    if version not in range(1, VERSION + 1):
        raise FormatError(
            f"{path} has program format {version}, and this jaxfluid reads up to {VERSION}. "
            f"Upgrade jaxfluid, or export the program again. {weights_advice}"
        )
    weights, record, _ = load_with_attachment(path)
    try:
        export = Export.open(record)
        params = {key: jnp.asarray(weights.pop(key)) for key in record["params"]}
        buffers = {key: jnp.asarray(weights.pop(key)) for key in record["buffers"]}
    except Exception as error:  # JAX's parsers raise many kinds for another release's bytes
        writer = record.get("jax_version") if isinstance(record, dict) else None
        raise FormatError(
            f"The program in {path} was exported with JAX {writer}, and cannot run with JAX "
            f"{jax.__version__} here: {str(error).strip().rstrip('.')}. Export it again from the "
            f"model's source. {weights_advice}"
        ) from error
    return ExportedLayer(stored=StoredState(params, buffers), export=export)
