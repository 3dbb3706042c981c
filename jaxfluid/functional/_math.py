"""Element-wise arithmetic, where Paddle's result or gradient is not that of `jax.numpy`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import array, cast, is_integer, namespace, operands


def _divisible(x: ArrayLike, y: ArrayLike) -> list[jax.Array]:
    is_safe = isinstance(y, int) and y != 0  # so that the trace needs no check
    x, y = operands(x, y)
    if is_integer(x) and is_integer(y) and not is_safe:
        _faults.check(y == 0, "An integer is divided by zero.")
    return [x, y]


def truncated_divide(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """The quotient of integers, rounded towards zero as in C."""
    x, y = _divisible(x, y)
    if object in (x.dtype, y.dtype):  # symbolic sizes, which stay symbolic
        above, below = (np.frompyfunc(jax.core.max_dim, 2, 1)(n * np.sign(y), 0) for n in (x, -x))
        return above // (y * np.sign(y)) - below // (y * np.sign(y))
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0)))


def floor_divide(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`x // y`. An integer that is divided by zero is an error."""
    return namespace().floor_divide(*_divisible(x, y))


def remainder(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`x % y`, with the sign of `y`. An integer that is divided by zero is an error."""
    return namespace().remainder(*_divisible(x, y))


def pow(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`x ** y`. For integers, a fraction is rounded towards zero."""
    x, xp = array(x), namespace()
    if isinstance(y, int | float):
        y = int(y) if is_integer(x) else y
        if y >= 0 and float(y).is_integer():
            return x ** int(y)
    x, y = operands(x, y)
    if is_integer(x) and is_integer(y):
        return xp.where((y < 0) & (abs(x) > 1), 0, x ** abs(y))
    return xp.where((x == 0) & (y == 0), 1, x) ** y  # or the gradient of 0 ** 0 is NaN


def abs(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """The absolute value, with no gradient at zero."""
    x = array(x)
    return x.__abs__() if namespace() is np else jnp.where(x == 0, 0, jnp.abs(x))


def fmax(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> jax.Array:
    """The larger of `x` and `y`, passing over a NaN. A tie's gradient goes to `x`."""
    x, y = operands(x, y)
    return namespace().where((y > x) | (x != x), y, x)


def fmin(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> jax.Array:
    """The smaller of `x` and `y`, passing over a NaN. A tie's gradient goes to `x`."""
    x, y = operands(x, y)
    return namespace().where((y < x) | (x != x), y, x)


def round(
    x: ArrayLike, decimals: int = 0, *, half_to_even: bool = True, name: str | None = None
) -> jax.Array:
    """Round to `decimals` places. Before 3.1, Paddle rounded halves away from zero."""
    x, xp, unit = array(x), namespace(), 10.0 ** max(decimals, -decimals)
    if is_integer(x):
        return x
    x = x * unit if decimals >= 0 else x / unit
    y = xp.round(x)
    if not half_to_even:
        y = xp.where(abs(x - xp.trunc(x)) == 0.5, xp.trunc(x) + xp.sign(x), y)
    return y / unit if decimals >= 0 else y * unit


def scale(
    x: ArrayLike,
    scale: float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    *,
    name: str | None = None,
) -> jax.Array:
    """`x * scale + bias`, or `(x + bias) * scale`. For integers, both are rounded first."""
    x = array(x)
    if not isinstance(scale, jax.Array) and scale == 1 and bias == 0:
        return x
    by = scale if not is_integer(x) else whole(scale, x)
    bias = int(bias) if is_integer(x) else bias
    return x * by + bias if bias_after_scale else (x + bias) * by


def whole(number: float | jax.Array, like: jax.Array) -> int | jax.Array:
    """`number` rounded towards zero, to go with the integers `like`."""
    return cast(number, like.dtype) if isinstance(number, jax.Array) else int(number)


def clip(
    x: ArrayLike,
    min: float | None = None,
    max: float | None = None,
    *,
    closed: bool = True,
    name: str | None = None,
) -> jax.Array:
    """`x` kept from `min` to `max`. A value on a bound has a gradient if `closed`, as from 3.1."""
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        raise ArgumentError(f"clip's min, {min}, is above its max, {max}.")
    x = y = array(x)
    if max is not None:
        y = namespace().where(x > max if closed else x >= max, max, y)
    if min is not None:
        y = namespace().where(x < min if closed else x <= min, min, y)
    return y if is_integer(x) else y.astype(x.dtype)  # a float bound makes integers floats


def masked_fill(
    x: ArrayLike, mask: ArrayLike, value: ArrayLike, *, name: str | None = None
) -> jax.Array:
    """`x`, with `value` where `mask` is true."""
    x, mask, value = operands(x, mask, value)
    return jnp.where(mask, value.astype(x.dtype), x)


def lerp(x: ArrayLike, y: ArrayLike, weight: ArrayLike, *, name: str | None = None) -> jax.Array:
    """`x + weight * (y - x)`."""
    x, y, weight = operands(x, y, weight)
    return x + weight * (y - x)
