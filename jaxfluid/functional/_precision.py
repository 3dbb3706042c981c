"""Keeping sums in full precision when a model computes in half precision."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def widened(x: ArrayLike) -> jax.Array:
    """`x` as float32, or as it is if it is float64."""
    x = jnp.asarray(x)
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)
