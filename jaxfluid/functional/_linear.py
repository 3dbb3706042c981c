"""The affine map."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> jax.Array:
    """`x @ weight + bias`: `[..., in]` with `[in, out]` and `[out]` gives `[..., out]`."""
    x, weight = jnp.asarray(x), jnp.asarray(weight)
    if x.shape[-1:] != weight.shape[:1]:
        raise ArgumentError(
            f"A linear layer with {weight.shape[0]} input features got an input of shape {x.shape}."
        )
    # As one matrix, or XLA:CPU makes the gradient of a wide output once for each of its shapes.
    y = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) @ weight
    y = y if bias is None else y + jnp.broadcast_to(bias, y.shape)
    return y.reshape(*x.shape[:-1], *weight.shape[1:])
