"""What the functions compute with: JAX or, for sizes, NumPy; and in which precision."""

import contextlib
import contextvars
from collections.abc import Iterator
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfluid._inputs import check_integers
from jaxfluid.errors import ArgumentError

_namespace = contextvars.ContextVar[ModuleType]("namespace", default=jnp)
namespace = _namespace.get


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Has the functions that use `namespace()` and `array` compute in NumPy.

    An imported program works out its shapes that way, so that they are known while it is traced.
    A symbolic size then stands in an array of dtype `object`.
    """
    token = _namespace.set(np)
    try:
        yield
    finally:
        _namespace.reset(token)


def array(x: ArrayLike) -> jax.Array:
    """`x` as an array of the `namespace()`. Integers that would wrap are refused."""
    if namespace() is jnp:
        check_integers(x, "An array")
    return namespace().asarray(x)


def axis_of(x: jax.Array, axis: ArrayLike) -> int:
    """`axis`, which may be an array of one element, counted from 0. A scalar has the axis 0."""
    number, rank = np.asarray(axis).item(), x.ndim or 1
    if not -rank <= number < rank:
        raise ArgumentError(f"An array of shape {x.shape} has no axis {number}.")
    return number % rank


def operands(*values: ArrayLike) -> list[jax.Array]:
    """Arrays of one rank, or scalars, which broadcast whatever `jax_numpy_rank_promotion` is."""
    arrays = list(map(array, values))
    rank = max(x.ndim for x in arrays)
    return [x[(None,) * (rank - x.ndim)] if 0 < x.ndim < rank else x for x in arrays]


def cast(x: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """`x` as `dtype`. A float that is too large for a small integer wraps, as in Paddle."""
    x, dtype = array(x), jnp.dtype(dtype)
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = x.real
    if x.dtype.kind == "f" and dtype.name in ("int8", "uint8", "int16"):
        x = x.astype(np.int32)  # from a float, XLA would saturate
    return x.astype(dtype if namespace() is np else jax.dtypes.canonicalize_dtype(dtype))


def is_integer(x: jax.Array) -> bool:
    """Whether `x` holds whole numbers, as symbolic sizes are."""
    return x.dtype.kind in "iuO"


def is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def widened(x: ArrayLike) -> jax.Array:
    """`x` as float32, or as it is if it is float64."""
    x = jnp.asarray(x)
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def chosen_precision() -> str | None:
    """What `jax.default_matmul_precision` has set, if anything."""
    return jax.config.values["jax_default_matmul_precision"]
