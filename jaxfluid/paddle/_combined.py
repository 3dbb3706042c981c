"""Combined files: tensors end to end, in the string order of names that are kept elsewhere."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.paddle._program import stored_variables
from jaxfluid.paddle._tensor import TensorFile

_ADVICE = "They were not saved together, or one of them is damaged."


def is_named_as_combined(path: Path) -> bool:
    """For a combined file of one tensor, which only its name tells from an uncombined one."""
    return path.name == "__params__" or path.suffix == ".pdiparams"


def read_with_names(tensors: TensorFile, names: Sequence[str]) -> OrderedDict[str, Any]:
    is_list = isinstance(names, Collection) and not isinstance(names, str)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"names must be a list of strings, got {names!r}.")
    if not len(names) == len(set(names)) == tensors.count:
        raise ArgumentError(
            f"{tensors.path} holds {tensors.count} tensors, so names needs as many different "
            f"names, not {len(set(names))} in a list of {len(names)}."
        )
    return OrderedDict(zip(sorted(names), tensors.read(), strict=True))


def read_with_program(tensors: TensorFile, program: Path) -> OrderedDict[str, Any]:
    declared = stored_variables(program)
    if len(declared) != tensors.count:
        raise FormatError(
            f"{tensors.path} holds {tensors.count} tensors, but {program} declares "
            f"{len(declared)}. {_ADVICE}"
        )
    for (name, (dtype, shape)), record in zip(declared.items(), tensors.records, strict=False):
        # Old programs write a scalar as [1].
        sizes = [sizes or (1,) for sizes in (shape, record.shape)]
        fits = len(sizes[0]) == len(sizes[1]) and all(
            a in (b, -1) for a, b in zip(*sizes, strict=True)
        )
        if not fits or (dtype is not None and dtype != record.dtype):
            raise FormatError(
                f"{program} declares {name} as {dtype}{list(shape)}, but {tensors.path} has "
                f"{record.dtype}{list(record.shape)} in its place. {_ADVICE}"
            )
    return read_with_names(tensors, list(declared))
