"""Losses."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError


def mse_loss(input: ArrayLike, label: ArrayLike, reduction: str = "mean") -> jax.Array:
    """The squared difference of two arrays of one shape."""
    input, label = _same_shape(input, label)
    return _reduce(jnp.square(input - label), reduction)


def _same_shape(input: ArrayLike, label: ArrayLike) -> tuple[jax.Array, jax.Array]:
    input, label = jnp.asarray(input), jnp.asarray(label)
    # [n, 1] against [n] would broadcast to [n, n] and train on nonsense.
    if jnp.broadcast_shapes(input.shape, label.shape) != input.shape:
        raise ArgumentError(
            f"The input has shape {input.shape} but the label has shape {label.shape}. "
            "Reshape one to match the other."
        )
    return input, label


def _reduce(losses: jax.Array, reduction: str) -> jax.Array:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    return losses if reduction == "none" else getattr(losses, reduction)()
