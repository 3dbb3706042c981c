"""Special functions and comparisons, where Paddle's are not those of JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.functional._arrays import array, is_float, is_integer, operands, widened
from jaxfluid.functional._math import abs, clip, truncated_divide


def floating(x: ArrayLike) -> jax.Array:
    """`x`, as float32 if it holds no floats."""
    return x if is_float(x := array(x)) else widened(x)


def logit(x: ArrayLike, eps: float | None = None, *, name: str | None = None) -> jax.Array:
    """`log(x / (1 - x))`, after keeping `x` from `eps` to `1 - eps`."""
    x = clip(floating(x), eps, 1 - eps) if eps else floating(x)
    return jnp.log(x / (1 - x))


def i0(x: jax.Array) -> jax.Array:
    """The modified Bessel function of order 0. At zero, JAX's has the gradient 1 in place of 0."""
    return jnp.exp(abs(x)) * jax.lax.bessel_i0e(x)


def heaviside(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """1 where `x` is above zero, `y` where it is zero, and otherwise 0, also for NaN."""
    x, y = operands(x, y)
    return jnp.where(x == 0, y, x > 0)


def copysign(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """The size of `x` with the sign of `y`, with no gradient at zero."""
    x, y = operands(x, y)
    return jnp.where(jnp.signbit(y), -abs(x), abs(x))


def trunc_divide(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`x / y`, rounded towards zero."""
    x, y = operands(x, y)
    return truncated_divide(x, y) if is_integer(x) and is_integer(y) else jnp.trunc(x / y)


def equal_all(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """Whether `x` and `y` have the same shape and elements."""
    if (x := array(x)).ndim != (y := array(y)).ndim:
        return jnp.asarray(False)
    # Two symbolic sizes may turn out equal, so the shapes are compared when it runs.
    corner = tuple(map(slice, map(jax.core.min_dim, x.shape, y.shape)))
    same = (x[corner] == y[corner]).all()
    for ours, theirs in zip(x.shape, y.shape, strict=True):
        same &= jnp.asarray(ours, np.int32) == theirs
    return same
