"""Paddle's symmetric quantisation, with the integers held in floats.

A `scale` is the magnitude that becomes `qmax`: one number, or one for each place along `axis`.
Gradients pass straight through the rounding and the clipping, and scales get none.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._gradients import with_gradient_of

_FLOAT8 = {448: jnp.float8_e4m3fn, 57344: jnp.float8_e5m2}  # by their largest values


def quantize_linear(
    x: ArrayLike, scale: ArrayLike, qmax: int = 127, axis: int | None = None, round_type: int = 0
) -> jax.Array:
    """`x * qmax / scale`, rounded to whole numbers. The gradient is that of the product.

    Args:
        scale: one number, or with `axis` one for each place along it.
        qmax: 448 and 57344 round to the two float8 formats instead.
        round_type: 0 rounds ties to even, and clips to `-qmax - 1` and `qmax`. 1 rounds them away
            from zero, and clips to `-qmax` and `qmax`.
    """
    if round_type not in (0, 1):
        raise ArgumentError(f"round_type must be 0 or 1, not {round_type}.")
    wide = widened(x)
    scale = _along(scale, wide, axis)
    # Paddle's order of operations, on which a value next to a tie depends.
    factor = qmax * lax.optimization_barrier(1 / jnp.where(scale <= 1e-30, scale + 1e-6, scale))
    if round_type == 1:
        y = lax.round(factor * jnp.clip(wide, -scale, scale))
    elif qmax in _FLOAT8:
        y = _to_float8(jnp.clip(factor * wide, -qmax, qmax), jnp.finfo(_FLOAT8[qmax]))
    else:
        y = jnp.clip(jnp.round(factor * wide), -qmax - 1, qmax)
    return with_gradient_of(y, factor * wide).astype(jnp.result_type(x, float))


def dequantize_linear(
    x: ArrayLike, scale: ArrayLike, qmax: float = 127, axis: int | None = None
) -> jax.Array:
    """`x * scale / qmax`, which undoes `quantize_linear`, in the dtype of `scale`."""
    wide = widened(x)
    return (wide * _along(scale, wide, axis) / qmax).astype(jnp.result_type(scale, float))


def fake_quantize(
    x: ArrayLike, scale: ArrayLike, qmax: int = 127, axis: int | None = None, round_type: int = 1
) -> jax.Array:
    """`x` after `quantize_linear` and `dequantize_linear`, with the gradient of `x` itself."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    whole = quantize_linear(widened(x), scale, qmax, axis, round_type)
    return with_gradient_of(dequantize_linear(whole, scale, qmax, axis).astype(x.dtype), x)


def abs_max(x: jax.Array, axis: int | None = None) -> jax.Array:
    """The scale that clips nothing: `[1]`, or one for each place along `axis`."""
    others = tuple(a for a in range(x.ndim) if axis is None or a != axis % x.ndim)
    return jnp.abs(lax.stop_gradient(x)).max(others, initial=0).reshape(-1)


def moving_abs_max(
    x: jax.Array, total: jax.Array, count: jax.Array, rate: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The moving average of `abs_max`, and the new decayed sum and count that it divides."""
    total, count = rate * total + abs_max(x)[0].astype(total.dtype), rate * count + 1
    return total / count, total, count


def _along(scale: ArrayLike, x: jax.Array, axis: int | None) -> jax.Array:
    scale = lax.stop_gradient(widened(scale))
    if scale.size == 1:
        return scale.reshape(())
    if axis is None or scale.size != x.shape[axis]:
        raise ArgumentError(f"{scale.size} scales do not fit the axis {axis} of {x.shape}.")
    return scale.reshape([-1 if a == axis % x.ndim else 1 for a in range(x.ndim)])


def _to_float8(x: jax.Array, kind: jnp.finfo) -> jax.Array:
    """XLA may drop a cast there and back, and `reduce_precision` has no subnormal numbers."""
    exponent = jnp.maximum(jnp.frexp(x)[1] - 1, kind.minexp) - kind.nmant
    step = lax.bitcast_convert_type((exponent.astype(jnp.int32) + 127) << 23, jnp.float32)
    return jnp.round(x / step) * step
