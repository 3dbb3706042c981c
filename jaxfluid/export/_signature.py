"""The inputs and outputs of a program that has no source: specs, nesting, and checks of a call."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import array_type
from jaxfluid.errors import ArgumentError, ArgumentTypeError

Size = int | str | None


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class InputSpec:
    """The shape, dtype and name of one input of a program, for `jf.save_program`.

    Args:
        shape: Each size is a number; None or -1 for any size from 1; or a name such as `"n"` or
            `"32*n"`, which stands for one size wherever it appears.
        dtype: 64-bit types are narrowed as JAX narrows them.
        name: The feed name; by default that of the argument.

    Example:
        >>> jf.InputSpec([-1, 1, 28, 28], name="image")
        InputSpec([None, 1, 28, 28], 'float32', name='image')
    """

    shape: tuple[Size, ...]
    dtype: np.dtype
    name: str | None

    def __init__(
        self, shape: Sequence[Size], dtype: DTypeLike | None = "float32", name: str | None = None
    ) -> None:
        if not isinstance(shape, list | tuple):
            raise ArgumentTypeError(f"shape is {shape!r}. Pass a list, such as [None, 784].")
        if not isinstance(name, str | None):
            raise ArgumentTypeError(f"name is {name!r}. Pass a string, or None.")
        object.__setattr__(self, "shape", tuple(map(_size, shape)))
        object.__setattr__(self, "dtype", _dtype(dtype))
        object.__setattr__(self, "name", name)

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"InputSpec({list(self.shape)}, {self.dtype.name!r}{name})"

    def __str__(self) -> str:
        return array_type(self)


def _size(size: Any) -> Size:
    if size is None or isinstance(size, str):
        return size
    if not hasattr(size, "__index__") or size < -1:
        raise ArgumentError(f"A size is {size!r}. Use a whole number, None or a name.")
    return None if size == -1 else operator.index(size)


def _dtype(dtype: Any) -> np.dtype:
    try:
        found = jnp.dtype(dtype)
    except TypeError:
        found = None
    if found is None or not (found.kind == "b" or jnp.issubdtype(found, jnp.number)):
        raise ArgumentTypeError(f"dtype is {dtype!r}. Use one for numbers, such as 'float32'.")
    return found


def order_feeds(
    names: Sequence[str], args: Sequence[PyTree], named: Mapping[str, PyTree]
) -> list[PyTree]:
    """A call's inputs in the order of `names`; each was passed by position or by name."""
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names):
        problem = f"got {len(args)} inputs"
    elif unknown := [name for name in named if name not in names]:
        problem = f"has no input {unknown[0]!r}"
    elif twice := [name for name in named if name in given]:
        problem = f"got {twice[0]!r} twice"
    elif missing := [name for name in names if name not in given and name not in named]:
        problem = f"did not get {missing[0]!r}"
    else:
        return [given[name] if name in given else named[name] for name in names]
    raise ArgumentTypeError(
        f"The program {problem}. Pass params, buffers, then {list(names)} in order or by name."
    )


def conform(
    value: PyTree,
    spec: InputSpec,
    what: str,
    sizes: dict[str, tuple[int, str]],
    *,
    is_paddles: bool = False,
) -> jax.Array:
    """`value` as an array that fits `spec`. `sizes` collects the named sizes of one call.

    A program of Paddle's is traced for each call, so it takes a size of 0, and can get a new spec.
    """
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        value = _host_array(value, what)
    value = _cast(value if isinstance(value, np.ndarray) else jnp.asarray(value), spec.dtype, what)
    problem = f"{what} has shape {list(value.shape)}, but the program was exported for {spec}"
    if value.ndim != len(spec.shape):
        raise ArgumentError(f"{problem}. Reshape it to {len(spec.shape)} dimensions.")
    for size, wanted in zip(value.shape, spec.shape, strict=True):
        if isinstance(wanted, int):
            if size != wanted:
                how = "load it with an input_spec= that has" if is_paddles else "export with"
                raise ArgumentError(f"{problem}. Fit it to that, or {how} None there.")
        elif size == 0 and not is_paddles:
            raise ArgumentError(f"{problem}, where every free size is at least 1. Skip the call.")
        elif wanted is not None:
            first, where = sizes.setdefault(wanted, (size, what))
            if size != first:
                raise ArgumentError(f"{problem}, and {wanted} is {first} in {where}. Match them.")
    return value


def _host_array(value: PyTree, what: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        array = None
    if array is None or array.dtype.kind in "OSU":
        raise ArgumentTypeError(f"{what} is a {type(value).__name__}. Pass an array of numbers.")
    check_integers(array, what)
    return array


def _cast(array: np.ndarray | jax.Array, dtype: np.dtype, what: str) -> jax.Array:
    """Floats are converted; integers only if none can wrap."""
    if jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(array.dtype, jnp.integer):
        fits = np.can_cast(array.dtype, dtype) or (
            not isinstance(array, jax.core.Tracer) and bool((array.astype(dtype) == array).all())
        )
    elif jnp.issubdtype(dtype, jnp.inexact):
        is_number = array.ndim == 0 and jnp.issubdtype(array.dtype, jnp.integer)
        fits = is_number or array.dtype == dtype or jnp.issubdtype(array.dtype, jnp.floating)
    else:
        fits = array.dtype == dtype
    if not fits:
        raise ArgumentTypeError(
            f"{what} is {array.dtype}, but the program was exported for {dtype}. Convert it."
        )
    return jnp.asarray(array, dtype)


# ("array",), ("static", value), or (kind, {key: Nesting}) for a tuple, list, dict or record.
# An "ordered dict" is an input whose order the program depends on.
Nesting = tuple[Any, ...]

# Our own dataclasses, which are one value each. They are stored under their names as kinds.
_VALUES: dict[str, tuple[type, Callable[..., PyTree]]] = {}
_ARRAY: Nesting = ("array",)
_ARRAY_TYPES = (InputSpec, jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.number, np.bool_)
_STATIC_TYPES = (type(None), bool, int, float, complex, str, bytes)


def register_value(kind: type, make: Callable[..., PyTree]) -> None:
    """Has exports take and give the dataclass `kind`, which `make` builds from its fields."""
    _VALUES[kind.__name__] = kind, make


def nesting_of(tree: PyTree, what: str, arrays: list[PyTree]) -> Nesting:
    """The nesting of `tree`, whose arrays and `InputSpec`s are appended to `arrays`."""
    if type(tree) in _STATIC_TYPES:
        return ("static", tree)
    if isinstance(tree, _ARRAY_TYPES):
        arrays.append(tree)
        return _ARRAY
    kind, items = container_items(tree)
    if kind is None:
        raise ArgumentTypeError(
            f"{what} is a {type(tree).__name__}, which an export cannot hold. Use arrays, numbers, "
            "strings and None, in tuples, lists, dicts or dataclasses."
        )
    return (kind, {k: nesting_of(item, f"{what}[{k!r}]", arrays) for k, item in items.items()})


def container_items(tree: PyTree) -> tuple[str | None, dict[Hashable, PyTree]]:
    """The kind of container that `tree` is, or None, and what it holds."""
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return "record", dict(zip(tree._fields, tree, strict=True))
    if isinstance(tree, tuple | list):
        return "tuple" if isinstance(tree, tuple) else "list", dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return "dict", dict(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        is_value = _VALUES.get(name := type(tree).__name__, (None,))[0] is type(tree)
        fields: dict[Hashable, PyTree] = {
            f.name: getattr(tree, f.name) for f in dataclasses.fields(tree)
        }
        return name if is_value else "record", fields
    return None, {}


def top_level(nesting: Nesting) -> dict[Hashable, Nesting]:
    """What a container holds, or else the one value under the key 0."""
    return {0: nesting} if nesting[0] in ("array", "static", *_VALUES) else nesting[1]


def unflatten(nesting: Nesting, arrays: Iterator[PyTree]) -> PyTree:
    """The inverse of `nesting_of`. A record comes back as a named tuple."""
    kind = nesting[0]
    if kind == "array":
        return next(arrays)
    if kind == "static":
        return nesting[1]
    items = {key: unflatten(child, arrays) for key, child in nesting[1].items()}
    if kind in _VALUES:
        return _VALUES[kind][1](*items.values())
    if kind == "record":
        return _record(tuple(items))(*items.values())
    return items if kind.endswith("dict") else (tuple if kind == "tuple" else list)(items.values())


def order_sensitive(nesting: Nesting) -> Nesting:
    """`nesting`, but only for dicts that are in its own order."""
    if nesting[0] in ("array", "static"):
        return nesting
    kind = "ordered dict" if nesting[0] == "dict" and len(nesting[1]) > 1 else nesting[0]
    return kind, {key: order_sensitive(child) for key, child in nesting[1].items()}


def match_nesting(nesting: Nesting, tree: PyTree, what: str) -> Iterator[tuple[str, PyTree]]:
    """The parts of `tree` that stand where `nesting` has arrays, each with its description."""
    if nesting[0] == "array":
        yield what, tree
    elif nesting[0] == "static":
        if type(tree) is not type(nesting[1]) or tree != nesting[1]:
            raise ArgumentTypeError(f"{what} was fixed at {nesting[1]!r} by the export. Pass that.")
    else:
        kind, items = container_items(tree)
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
            yield from match_nesting(child, items[key], f"{what}[{key!r}]")


@functools.cache
def _record(fields: tuple[str, ...]) -> Callable[..., tuple[object, ...]]:
    return collections.namedtuple("Record", fields, rename=True)
