"""Keeping sums and products in the precision that they should have."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def widened(x: ArrayLike) -> jax.Array:
    """`x` as float32, or as it is if it is float64."""
    x = jnp.asarray(x)
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def chosen_precision() -> str | None:
    """What `jax.default_matmul_precision` has set, if anything."""
    return jax.config.values["jax_default_matmul_precision"]
