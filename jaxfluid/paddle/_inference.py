"""From the files of a Paddle export to a layer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from jaxfluid._files import as_path, head, reading
from jaxfluid.atomic import PathLike
from jaxfluid.errors import FormatError, NotFoundError
from jaxfluid.jit import InputSpec
from jaxfluid.paddle._combined import check_fit
from jaxfluid.paddle._load import find_program, read_for_program
from jaxfluid.paddle.program import ImportedLayer, make_layer, make_plan, read_graph


def import_program(
    path: PathLike,
    *,
    fetch: str | Sequence[str] | None = None,
    weights: PathLike | None = None,
    input_spec: Sequence[InputSpec] | None = None,
) -> ImportedLayer:
    """The layer of a saved Paddle program. The arguments are those of `jf.load_program`."""
    path = as_path(path)
    program = find_program(path) or _refuse(path)
    graph = read_graph(program)
    plan = make_plan(graph, fetch, program)
    if plan.problems:
        listed = "".join(f"\n  {problem}" for problem in plan.problems)
        raise FormatError(
            f"{program} has parts that jaxfluid cannot run:{listed}\nAdd an op with "
            "jf.paddle.register_op, or end the program before it with fetch=. Its weights still "
            "open with jf.load."
        )
    source = path if weights is None else as_path(weights)
    if weights is not None:
        with reading(source):
            source.stat()
    loaded = read_for_program(program, source)
    state = loaded.value if isinstance(loaded.value, Mapping) else {}
    arrays = {loaded.automatic_names.get(key, key): value for key, value in state.items()}
    for name in graph.stored:
        if not isinstance(array := state.get(name, arrays.get(name)), np.ndarray):
            raise FormatError(
                f"{program} declares {name}, which the weights at {source} lack. Use those that "
                "were saved with it."
            )
        check_fit(name, graph.variables[name], program, array, source)
        arrays[name] = array
    return make_layer(plan, {n: arrays[n] for n in graph.stored}, loaded.frozen, input_spec)


def _refuse(path: Path) -> NoReturn:
    files = [path, *(Path(f"{path}{suffix}") for suffix in (".json", ".pdmodel"))]
    files += sorted(path.glob("*.pdmodel")) + sorted(path.glob("__model__"))
    for file in filter(Path.is_file, files):
        if head(file).startswith(b"version https://git-lfs"):
            raise FormatError(f"{file} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
        if file.suffix in (".json", ".pdmodel") or file.name == "__model__":
            raise FormatError(f"{file} is not a whole Paddle program. Export it again.")
    if not path.exists():
        raise NotFoundError(f"There is no program at {path}. Check the path.")
    raise FormatError(
        f"{path} has no program: neither an export of jaxfluid's nor a __model__, .pdmodel or "
        ".json of Paddle's. Weights alone open with jf.load."
    )
