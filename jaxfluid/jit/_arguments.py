"""One rule for arguments and results: arrays are traced, the rest is static."""

import dataclasses
import enum
import sys
from types import FunctionType, MemberDescriptorType, ModuleType

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentTypeError, CaptureError

_ARRAYS = (jax.Array, np.ndarray, np.number, np.bool_, jax.ShapeDtypeStruct)
_PLAIN = (int, str, bytes, type, FunctionType, ModuleType, enum.Enum)
_DEEPEST = 4
_device_types: set[type] = set()  # of the JAX arrays met so far; faster than isinstance

PYTREE_ADVICE = (
    "JAX cannot see the arrays in such an object. Use a NamedTuple or a dict, or put "
    "@jax.tree_util.register_dataclass on the dataclass."
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, slots=True)
class _Skeleton:
    """A pytree without its arrays. `statics` has each other leaf, and None for each array."""

    structure: jax.tree_util.PyTreeDef
    fingerprints: tuple[object, ...]
    statics: tuple[object, ...] = dataclasses.field(compare=False)


Split = tuple[list[PyTree], _Skeleton | None]


def split(tree: PyTree, *, is_result: bool = False) -> Split:
    """The arrays of `tree`, and the rest. A tree that JAX keeps as it is stays whole, with None."""
    leaves, _ = jax.tree_util.tree_flatten(tree, _pytrees.is_reordered)
    if not _device_types.issuperset(map(type, leaves)):
        _device_types.update(type(leaf) for leaf in leaves if isinstance(leaf, jax.Array))
    if _device_types.issuperset(map(type, leaves)):
        return [tree], None
    leaves, structure = _pytrees.flatten(tree)
    if _device_types.issuperset(map(type, leaves)):
        return [_pytrees.Packed(leaves, structure)], None
    arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]
    _device_types.update(type(array) for array in arrays if isinstance(array, jax.Array))
    if not is_result:
        check_integers(arrays)
    if len(arrays) == len(leaves):
        return [_pytrees.Packed(leaves, structure)], None
    statics = tuple(None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves)
    if is_result and (opaque := next(filter(_holds_tracer, statics), None)) is not None:
        raise CaptureError(f"The result has a {type(opaque).__name__}. {PYTREE_ADVICE}")
    return arrays, _Skeleton(
        structure, tuple(map(id if is_result else fingerprint, statics)), statics
    )


def join(arrays: list[PyTree], skeleton: _Skeleton | None) -> PyTree:
    """The inverse of `split`."""
    if skeleton is None:
        return arrays[0].unpack() if isinstance(arrays[0], _pytrees.Packed) else arrays[0]
    rest = iter(arrays)
    return skeleton.structure.unflatten(
        [next(rest) if leaf is None else leaf for leaf in skeleton.statics]
    )


def slot_descriptors(kind: type) -> list[MemberDescriptorType]:
    """The descriptor of each of the `__slots__` of a class."""
    spaces = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [v for space in spaces for v in space.values() if isinstance(v, MemberDescriptorType)]


def _attributes(value: object) -> dict[str, object]:
    names = (member.__name__ for member in slot_descriptors(type(value)))
    return {**getattr(value, "__dict__", {}), **{n: getattr(value, n, None) for n in names}}


def _holds_tracer(value: object, depth: int = 0) -> bool:
    if isinstance(value, _ARRAYS + _PLAIN) or depth > _DEEPEST:
        return isinstance(value, jax.core.Tracer)
    parts = _pytrees.leaves(list(_attributes(value).values()))
    return any(_holds_tracer(part, depth + 1) for part in parts)


def fingerprint(value: object, depth: int = 0) -> object:
    """Equal only for values that trace alike: 1, 1.0 and True differ, and so does a changed set."""
    kind = type(value)
    if value is None or isinstance(value, _PLAIN):
        return kind, value
    if isinstance(value, float | complex):
        return kind, repr(value)  # NaN equals itself, and -0.0 is not 0.0
    if depth > _DEEPEST or isinstance(value, jax.Array):
        return kind, Identity(value)
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, set | frozenset):
        return kind, frozenset(fingerprint(item, depth + 1) for item in value)
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return kind, *((key, fingerprint(item, depth + 1)) for key, item in items)
    if isinstance(value, slice):
        return kind, fingerprint((value.start, value.stop, value.step), depth)
    # A library object such as a path fills its slots as caches, and already compares by value.
    has_state = kind.__module__ not in sys.stdlib_module_names or hasattr(value, "__dict__")
    attributes = _attributes(value) if has_state else None
    state = fingerprint(attributes, depth) if attributes else None
    try:
        hash(value)
    except TypeError:
        if state is None and depth == 0:
            raise ArgumentTypeError(
                f"An argument that is not an array is static and must be hashable, but a "
                f"{kind.__name__} is not. Pass an array, a tuple or a frozen dataclass."
            ) from None
        return kind, state or Identity(value)
    return kind, value, state


class Identity:
    """Compares and hashes `value` by its identity."""

    def __init__(self, value: object) -> None:
        self.value = value  # held, so that its id is not reused

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)
