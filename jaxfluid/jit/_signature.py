"""One rule for arguments and results: arrays are traced, the rest is static."""

import dataclasses
import enum
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxfluid.errors import ArgumentTypeError

_ARRAYS = (jax.Array, np.ndarray, np.number, np.bool_, jax.ShapeDtypeStruct)
_PLAIN = (int, str, bytes, type, FunctionType, ModuleType, enum.Enum)
_DEEPEST = 4


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, slots=True)
class Skeleton:
    """A pytree without its arrays. `statics` has each other leaf, and None for each array."""

    structure: Any
    fingerprints: tuple[Any, ...]
    statics: tuple[Any, ...] = dataclasses.field(compare=False)


def split(tree: Any, *, is_result: bool = False) -> tuple[list[Any], Skeleton]:
    """The arrays of `tree`, and the rest."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]
    if len(arrays) == len(leaves):
        return arrays, Skeleton(structure, (), ())
    statics = tuple(None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves)
    return arrays, Skeleton(
        structure, tuple(map(id if is_result else _fingerprint, statics)), statics
    )


def join(arrays: list[Any], skeleton: Skeleton) -> Any:
    """The inverse of `split`."""
    if not skeleton.statics:
        return skeleton.structure.unflatten(arrays)
    rest = iter(arrays)
    return skeleton.structure.unflatten(
        [next(rest) if leaf is None else leaf for leaf in skeleton.statics]
    )


def _fingerprint(value: Any, depth: int = 0) -> Any:
    """Equal only for values that trace alike: 1, 1.0 and True differ, and so does a changed set."""
    kind = type(value)
    if value is None or isinstance(value, _PLAIN):
        return kind, value
    if isinstance(value, float | complex):
        return kind, repr(value)  # NaN equals itself, and -0.0 is not 0.0
    if depth > _DEEPEST or isinstance(value, jax.Array):
        return kind, _Identity(value)
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, set | frozenset):
        return kind, frozenset(_fingerprint(item, depth + 1) for item in value)
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return kind, *((key, _fingerprint(item, depth + 1)) for key, item in items)
    if isinstance(value, slice):
        return kind, _fingerprint((value.start, value.stop, value.step), depth)
    state = _fingerprint(vars(value), depth) if getattr(value, "__dict__", None) else None
    try:
        hash(value)
    except TypeError:
        if state is None and depth == 0:
            raise ArgumentTypeError(
                f"An argument that is not an array is static and must be hashable, but a "
                f"{kind.__name__} is not. Pass an array, a tuple or a frozen dataclass."
            ) from None
        return kind, state or _Identity(value)
    return kind, value, state


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value  # held, so that its id is not reused

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)
