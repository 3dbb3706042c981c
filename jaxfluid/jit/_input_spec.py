"""The shapes, dtypes and names of an exported program's inputs."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid._inputs import check_integers
from jaxfluid._repr import array_type
from jaxfluid.errors import ArgumentError, ArgumentTypeError

Size = int | str | None


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class InputSpec:
    """One input of a program: `InputSpec([None, 1, 28, 28], "float32", name="image")`.

    Args:
        shape: Each size is a number; None or -1 for any size from 1; or a name such as `"n"` or
            `"32*n"`, which stands for one size wherever it appears.
        dtype: 64-bit types are narrowed as JAX narrows them.
        name: The feed name; by default that of the argument.
    """

    shape: tuple[Size, ...]
    dtype: np.dtype
    name: str | None

    def __init__(
        self, shape: Sequence[Size], dtype: Any = "float32", name: str | None = None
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


def conform(value: Any, spec: InputSpec, what: str, sizes: dict[str, tuple[int, str]]) -> jax.Array:
    """`value` as an array that fits `spec`. `sizes` collects the named sizes of one call."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        value = _host_array(value, what)
    value = _cast(value if isinstance(value, np.ndarray) else jnp.asarray(value), spec.dtype, what)
    problem = f"{what} has shape {list(value.shape)}, but the program was exported for {spec}"
    if value.ndim != len(spec.shape):
        raise ArgumentError(f"{problem}. Reshape it to {len(spec.shape)} dimensions.")
    for size, wanted in zip(value.shape, spec.shape, strict=True):
        if isinstance(wanted, int):
            if size != wanted:
                raise ArgumentError(f"{problem}. Fit it to that, or export with None there.")
        elif size == 0:
            raise ArgumentError(f"{problem}, where every free size is at least 1. Skip the call.")
        elif wanted is not None:
            first, where = sizes.setdefault(wanted, (size, what))
            if size != first:
                raise ArgumentError(f"{problem}, and {wanted} is {first} in {where}. Match them.")
    return value


def _host_array(value: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        array = None
    if array is None or array.dtype.kind in "OSU":
        raise ArgumentTypeError(f"{what} is a {type(value).__name__}. Pass an array of numbers.")
    check_integers(array, what)
    return array


def _cast(array: Any, dtype: np.dtype, what: str) -> jax.Array:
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
