"""The formulas of the schedules. `n` is an integer array."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def passed(n: jax.Array, boundaries: Sequence[float]) -> jax.Array:
    """How many of `boundaries` are at most n."""
    return sum((n >= boundary for boundary in boundaries), jnp.zeros(n.shape, jnp.int32))


def piecewise(n: jax.Array, boundaries: Sequence[float], values: Sequence[float]) -> jax.Array:
    return jnp.asarray(values)[passed(n, boundaries)]


def power(base: float, exponent: Any) -> jax.Array:
    # The logarithm is taken in float64: 0.99999 in float32 is 0.1% off after 100,000 steps.
    return jnp.exp(exponent * math.log(base)) if base else jnp.where(exponent == 0, 1.0, 0.0)


def polynomial(
    n: jax.Array, start: float, end: float, steps: float, exponent: float, cycle: bool
) -> jax.Array:
    span = steps * jnp.maximum(1, -(-n // steps)) if cycle else steps
    return end + (start - end) * (jnp.maximum(span - n, 0) / span) ** exponent


def noam(n: jax.Array, d_model: float, warmup_steps: float, scale: float) -> jax.Array:
    return scale * d_model**-0.5 * jnp.minimum(jnp.maximum(n, 1) ** -0.5, n * warmup_steps**-1.5)


def line(fraction: Any, start: float, end: float) -> jax.Array:
    # Rounding can take a fraction past 1, and so a rate that should end at 0 below it.
    return jnp.clip(start * (1 - fraction) + end * fraction, min(start, end), max(start, end))


def cosine(fraction: Any, start: Any, end: Any) -> jax.Array:
    # cos(x / 2)^2 is (1 + cos x) / 2, without the cancellation near the end.
    return end + (start - end) * jnp.cos(jnp.pi / 2 * fraction) ** 2
