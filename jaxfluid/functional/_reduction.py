"""Reductions, norms, running sums and orders. An `axis` that is None or empty means all axes."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfluid.errors import ArgumentError, CaptureError
from jaxfluid.functional._arrays import array, axis_of, cast, is_float, is_integer, namespace
from jaxfluid.functional._conv_cpu import types_have_axes
from jaxfluid.functional._loops_cpu import stored
from jaxfluid.functional._math import truncated_divide
from jaxfluid.functional._spatial import is_static

Axes = int | Sequence[int] | None


def reduced_axes(x: jax.Array, axis: Axes) -> tuple[int, ...] | None:
    axes = () if axis is None else tuple(axis_of(x, a) for a in np.ravel(axis))
    return axes if axes and x.ndim else None


def sum(
    x: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    keepdim: bool = False,
    *,
    name: str | None = None,
) -> jax.Array:
    """The sum along `axis`, after a cast to `dtype`."""
    x = array(x) if dtype is None else cast(x, dtype)
    return x.sum(reduced_axes(x, axis), keepdims=keepdim)


def prod(
    x: ArrayLike,
    axis: Axes = None,
    keepdim: bool = False,
    dtype: DTypeLike | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """The product along `axis`, after a cast to `dtype`."""
    x = array(x) if dtype is None else cast(x, dtype)
    return x.prod(reduced_axes(x, axis), keepdims=keepdim)


def mean(
    x: ArrayLike,
    axis: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> jax.Array:
    """The mean along `axis`, after a cast to `dtype`. That of integers is rounded towards zero."""
    axes = reduced_axes(x := array(x) if dtype is None else cast(x, dtype), axis)
    if not is_integer(x):
        return x.mean(axes, keepdims=keepdim)
    count = math.prod(x.shape if axes is None else [x.shape[axis] for axis in axes])
    if namespace() is np or x.dtype in (np.int64, np.uint32, np.uint64) or count == 0:
        return truncated_divide(x.sum(axes, keepdims=keepdim), count)
    # The sum may not fit in 32 bits, so the quotients and the remainders are added up apart.
    x, n = x.astype(np.int32), jnp.full(x.shape, count, np.int32)
    axes, start = axes or tuple(range(x.ndim)), tuple(np.array([0, 0, 1], np.int32))
    floor, rest, _ = jax.lax.reduce((x // n, x % n, n), start, _add_mixed, axes)
    return jnp.expand_dims(floor + ((floor < 0) & (rest > 0)), axes if keepdim else ())


def _add_mixed(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """The sum of two mixed numbers, each a whole part, a numerator and a denominator."""
    rest, n = a[1] + b[1], jnp.maximum(a[2], b[2])
    return a[0] + b[0] + (rest >= n), rest - n * (rest >= n), n


def var(
    x: ArrayLike,
    axis: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    name: str | None = None,
) -> jax.Array:
    """The variance along `axis`. Unlike NumPy's, it divides by `n - 1` unless told otherwise."""
    return corrected_var(array(x), axis, int(unbiased), keepdim)


def corrected_var(x: jax.Array, axis: Axes, correction: float, keepdim: bool) -> jax.Array:
    """The variance that divides by `n - correction`, or is 0 if that is negative."""
    axes = reduced_axes(x, axis)
    count = math.prod(x.shape if axes is None else [x.shape[axis] for axis in axes])
    y = x.var(axes, keepdims=keepdim)
    n = jnp.asarray(count, jnp.promote_types(y.dtype, np.float32))
    factor = jnp.where(n < correction, 0, n / (n - correction))
    return (y * factor).astype(y.dtype) if correction else y


def std(
    x: ArrayLike,
    axis: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    name: str | None = None,
) -> jax.Array:
    """The square root of `var`.

    Example:
        >>> float(F.std(np.array([1.0, 2.0, 3.0])))
        1.0
    """
    return jnp.sqrt(var(x, axis, unbiased, keepdim))


@jax.custom_jvp
def _settled(x: jax.Array) -> jax.Array:
    """`x`, stored if it is differentiated.

    The gradient of an extreme looks for the values that equal it. XLA may compute `x` again for
    that, with other rounding, and then none does.
    """
    return x


_settled.defjvp(lambda primals, tangents: (stored(primals[0]), tangents[0]))


def settled(x: jax.Array) -> jax.Array:
    """`x`, for an extreme whose gradient compares with it."""
    is_plain = isinstance(x, jax.core.Tracer) and x.ndim and is_static(x.shape)
    return _settled(x) if is_plain and is_float(x) and not types_have_axes() else x


def _extreme(name: str, x: jax.Array, axis: Axes, keepdim: bool) -> jax.Array:
    axes = reduced_axes(x, axis)
    if namespace() is np or not is_float(x):
        return getattr(x, name)(axes, keepdims=keepdim)
    y = getattr(settled(x), name)(axes, keepdims=keepdim)
    return jnp.where(jnp.isnan(x).any(axes, keepdims=keepdim), jnp.nan, y)  # XLA:CPU drops it


def max(
    x: ArrayLike, axis: Axes = None, keepdim: bool = False, *, name: str | None = None
) -> jax.Array:
    """The largest value along `axis`, or NaN if there is one. Ties share the gradient."""
    return _extreme("max", array(x), axis, keepdim)


def min(
    x: ArrayLike, axis: Axes = None, keepdim: bool = False, *, name: str | None = None
) -> jax.Array:
    """The smallest value along `axis`, or NaN if there is one. Ties share the gradient."""
    return _extreme("min", array(x), axis, keepdim)


def logsumexp(
    x: ArrayLike, axis: Axes = None, keepdim: bool = False, *, name: str | None = None
) -> jax.Array:
    """`log(sum(exp(x)))` along `axis`, without overflow."""
    return jax.nn.logsumexp(x := array(x), reduced_axes(x, axis), keepdims=keepdim)


def norm(
    x: ArrayLike,
    p: float | str | None = None,
    axis: Axes = None,
    keepdim: bool = False,
    *,
    name: str | None = None,
) -> jax.Array:
    """The `p`-norm along `axis`, 2 by default. For two axes that is the spectral, not "fro"."""
    axes = reduced_axes(x := array(x), axis)
    order = 2 if p is None or p == "fro" else p
    if isinstance(order, str) or (p != "fro" and len(axes or ()) == 2):
        return jnp.linalg.norm(x, order, axes, keepdim)
    if order == 0:
        return sum(x != 0, axes, x.dtype, keepdim)
    if math.isinf(order):
        return (max if order > 0 else min)(abs(x), axes, keepdim)
    total = (jnp.where(x == 0, 0, abs(x)) ** order).sum(axes, keepdims=keepdim)
    # The gradient at zero is zero, not NaN.
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / order))


def cumsum(
    x: ArrayLike,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> jax.Array:
    """Running sums along `axis`, or of the flattened `x`. `exclusive` ones start at zero."""
    x = array(x) if dtype is None else cast(x, dtype)
    return accumulated(jnp.cumulative_sum, x, axis, exclusive, reverse)


def accumulated(
    running: Callable[..., jax.Array],
    x: jax.Array,
    axis: int | None,
    exclusive: bool,
    reverse: bool,
) -> jax.Array:
    """`jnp.cumulative_sum` or `jnp.cumulative_prod`, with the options of `cumsum`."""
    if axis is not None and not x.ndim:
        return accumulated(running, x[None], axis, exclusive, reverse)[0]
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(x, axis))
    x = jnp.flip(x, axis) if reverse else x
    y = running(x, axis=axis, include_initial=exclusive)
    y = jax.lax.slice_in_dim(y, 0, x.shape[axis], axis=axis)
    return jnp.flip(y, axis) if reverse else y


def _without_nan(x: jax.Array, value: float) -> jax.Array:
    return jnp.where(jnp.isnan(x), value, x) if is_float(x) else x


def _position(
    find: Callable[..., jax.Array], x: jax.Array, axis: int | None, keepdim: bool
) -> jax.Array:
    (axis,) = reduced_axes(x, axis) or [None]
    return find(x, axis, keepdims=keepdim)


def argmax(
    x: ArrayLike,
    axis: int | None = None,
    keepdim: bool = False,
    dtype: DTypeLike = "int64",
    *,
    name: str | None = None,
) -> jax.Array:
    """The position of the first largest value along `axis`, passing over NaN."""
    return cast(_position(jnp.argmax, _without_nan(array(x), -np.inf), axis, keepdim), dtype)


def argmin(
    x: ArrayLike,
    axis: int | None = None,
    keepdim: bool = False,
    dtype: DTypeLike = "int64",
    *,
    name: str | None = None,
) -> jax.Array:
    """The position of the first smallest value along `axis`, passing over NaN."""
    return cast(_position(jnp.argmin, _without_nan(array(x), np.inf), axis, keepdim), dtype)


def topk(
    x: ArrayLike,
    k: int,
    axis: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    *,
    name: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The `k` largest or smallest values along `axis`, the last by default, and their positions.

    They are always sorted, and a NaN counts as the largest.
    """
    axis = axis_of(x := array(x), -1 if axis is None else axis)
    if isinstance(k, jax.core.Tracer):
        raise CaptureError("topk's k decides a shape, so it cannot be traced. Pass a number.")
    k = np.asarray(k).item() if is_static([k]) else k
    size = x.shape[axis] if x.ndim else 1
    if size == 0:
        return x, jnp.zeros(x.shape, np.int32)
    if is_static([k, size]) and not 0 <= k <= size:
        raise ArgumentError(f"topk cannot take {k} values from an axis of {size}.")
    if not x.ndim:
        return x, jnp.zeros((), np.int32)
    ranked = _without_nan(x, np.nan)  # XLA would go by a NaN's sign
    if not largest:
        ranked = -ranked if is_float(x) else ~ranked
    order = jnp.moveaxis(jax.lax.top_k(jnp.moveaxis(ranked, axis, -1), k)[1], -1, axis)
    return jnp.take_along_axis(x, order, axis), order
