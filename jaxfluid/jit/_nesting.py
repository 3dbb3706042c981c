"""The nesting of an exported program's inputs and outputs, as data that needs no source code."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.jit._input_spec import InputSpec

# ("array",), ("static", value), or (kind, {key: Nesting}) for a tuple, list, dict or record.
# An "ordered dict" is an input whose order the program depends on.
Nesting = tuple[Any, ...]

ARRAY: Nesting = ("array",)
_ARRAY_TYPES = (InputSpec, jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.number, np.bool_)
_STATIC_TYPES = (type(None), bool, int, float, complex, str, bytes)


def describe(tree: Any, what: str, arrays: list[Any]) -> Nesting:
    """The nesting of `tree`, whose arrays and `InputSpec`s are appended to `arrays`."""
    if type(tree) in _STATIC_TYPES:
        return ("static", tree)
    if isinstance(tree, _ARRAY_TYPES):
        arrays.append(tree)
        return ARRAY
    kind, items = children(tree)
    if kind is None:
        raise ArgumentTypeError(
            f"{what} is a {type(tree).__name__}, which an export cannot hold. Use arrays, numbers, "
            "strings and None, in tuples, lists, dicts or dataclasses."
        )
    return (kind, {k: describe(item, f"{what}[{k!r}]", arrays) for k, item in items.items()})


def children(tree: Any) -> tuple[str | None, dict[Any, Any]]:
    """The kind of container that `tree` is, or None, and what it holds."""
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return "record", dict(zip(tree._fields, tree, strict=True))
    if isinstance(tree, tuple | list):
        return "tuple" if isinstance(tree, tuple) else "list", dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return "dict", dict(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return "record", {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree)}
    return None, {}


def parts(nesting: Nesting) -> dict[Any, Nesting]:
    """What a container holds, or else the one value under the key 0."""
    return {0: nesting} if nesting[0] in ("array", "static") else nesting[1]


def build(nesting: Nesting, arrays: Iterator[Any]) -> Any:
    """The inverse of `describe`. A record comes back as a named tuple."""
    kind = nesting[0]
    if kind == "array":
        return next(arrays)
    if kind == "static":
        return nesting[1]
    items = {key: build(child, arrays) for key, child in nesting[1].items()}
    if kind == "record":
        return _record(tuple(items))(*items.values())
    return items if kind.endswith("dict") else (tuple if kind == "tuple" else list)(items.values())


def ordered(nesting: Nesting) -> Nesting:
    """`nesting`, but only for dicts that are in its own order."""
    if nesting[0] in ("array", "static"):
        return nesting
    kind = "ordered dict" if nesting[0] == "dict" and len(nesting[1]) > 1 else nesting[0]
    return kind, {key: ordered(child) for key, child in nesting[1].items()}


def match(nesting: Nesting, tree: Any, what: str) -> Iterator[tuple[str, Any]]:
    """The parts of `tree` that stand where `nesting` has arrays, each with its description."""
    if nesting[0] == "array":
        yield what, tree
    elif nesting[0] == "static":
        if type(tree) is not type(nesting[1]) or tree != nesting[1]:
            raise ArgumentTypeError(f"{what} was fixed at {nesting[1]!r} by the export. Pass that.")
    else:
        kind, items = children(tree)
        if kind is None or items.keys() != nesting[1].keys():
            raise ArgumentTypeError(
                f"{what} does not have the nesting that was exported. Pass a "
                f"{nesting[0].removeprefix('ordered ')} with the items {list(nesting[1])}."
            )
        if nesting[0] == "ordered dict" and list(items) != list(nesting[1]):
            raise ArgumentError(
                f"{what} has the keys {list(items)}, but the program depends on their order and "
                f"was exported for {list(nesting[1])}. Pass them in that order."
            )
        for key, child in nesting[1].items():
            yield from match(child, items[key], f"{what}[{key!r}]")


@functools.cache
def _record(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Record", fields, rename=True)
