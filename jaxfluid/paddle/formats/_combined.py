"""Combined files: tensors end to end, in the string order of names that are kept elsewhere."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.paddle.formats import _pickle
from jaxfluid.paddle.formats._tensor import TensorFile
from jaxfluid.paddle.program import Declared, stored_variables

_ADVICE = "They were not saved together, or one of them is damaged."


def is_named_as_combined(path: Path) -> bool:
    """For a combined file of one tensor, which only its name tells from an uncombined one."""
    return path.name == "__params__" or path.suffix == ".pdiparams"


def read_with_names(tensors: TensorFile, names: Collection[str]) -> OrderedDict[str, Any]:
    is_list = isinstance(names, Collection) and not isinstance(names, str)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"names must be a list of strings, got {names!r}.")
    if not len(names) == len(set(names)) == tensors.count:
        raise ArgumentError(
            f"{tensors.path} holds {tensors.count} tensors, so names needs as many different "
            f"names, not {len(set(names))} in a list of {len(names)}."
        )
    order = sorted(names)
    if isinstance(names, Mapping) and all(isinstance(name, str) for name in names.values()):
        order.sort(key=names.__getitem__)  # from keys to the names that ordered the file
    return OrderedDict(zip(order, tensors.read(), strict=True))


def read_with_program(tensors: TensorFile, program: Path) -> OrderedDict[str, Any]:
    declared = stored_variables(program)
    if len(declared) != tensors.count:
        raise FormatError(
            f"{tensors.path} holds {tensors.count} tensors, but {program} declares "
            f"{len(declared)}. {_ADVICE}"
        )
    for (name, wanted), record in zip(declared.items(), tensors.records, strict=False):
        check_fit(name, wanted, program, record, tensors.path)
    return read_with_names(tensors, list(declared))


def read_info(weights: Path, variables: Iterable[str]) -> tuple[dict[str, str], frozenset[str]]:
    """From the `.info` beside `weights`, if any: variables by structured key, and frozen ones."""
    info, names, frozen = Path(f"{weights}.info"), {}, set()
    if info.is_file() and isinstance(table := _pickle.read(info)[0], dict):
        for name in variables:
            match table.get(name):
                case {"structured_name": str(key)}:
                    names[key] = name
            match table.get(name):
                case {"trainable": False} | {"stop_gradient": True}:
                    frozen.add(name)
    return names, frozenset(frozen)


def check_fit(name: str, wanted: Declared, program: Path, found: Any, weights: Path) -> None:
    """Refuses an array or a record whose dtype or shape is not what `program` declares."""
    # Old programs write a scalar as [1].
    sizes = [sizes or (1,) for sizes in (wanted.shape, found.shape)]
    fits = len(sizes[0]) == len(sizes[1]) and all(a in (b, -1) for a, b in zip(*sizes, strict=True))
    if not fits or (wanted.dtype is not None and wanted.dtype != found.dtype):
        raise FormatError(
            f"{program} declares {name} as {wanted.dtype}{list(wanted.shape or ())}, but {weights} "
            f"has {found.dtype}{list(found.shape)} in its place. {_ADVICE}"
        )
