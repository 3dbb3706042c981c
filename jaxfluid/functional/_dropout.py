"""Dropout."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError

_SCALES_IN_TRAINING = {
    "upscale_in_train": True,
    "downscale_in_infer": False,
    "downgrade_in_infer": False,  # Fluid's spelling
}


def dropout(
    x: ArrayLike,
    p: float = 0.5,
    axis: int | Sequence[int] | None = None,
    training: bool = True,
    mode: str = "upscale_in_train",
    *,
    key: jax.Array | None = None,
) -> jax.Array:
    """Zero each element of `x` with probability `p`; the shape is kept.

    `axis` names the axes along which the mask varies (all by default). `"upscale_in_train"`
    divides by `1 - p` in training; `"downscale_in_infer"`, Fluid's default, multiplies by it at
    inference instead.
    """
    if not 0 <= p <= 1:
        raise ArgumentError(f"The dropout probability must be from 0 to 1, got {p}.")
    if mode not in _SCALES_IN_TRAINING:
        raise ArgumentError(f"Unknown dropout mode {mode!r}. Choose from {[*_SCALES_IN_TRAINING]}.")
    x, upscale = jnp.asarray(x), _SCALES_IN_TRAINING[mode]
    if not training or p == 0:
        return x if upscale else x * (1 - p)
    if p == 1:
        return jnp.zeros_like(x)
    if key is None:
        raise ArgumentError("Dropout needs a random key in training: pass key=jax.random.key(0).")
    axes = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    if not all(-x.ndim <= a < x.ndim for a in axes):
        raise ArgumentError(
            f"The dropout axis is {axis}, but the input has shape {x.shape}. Name axes that it "
            "has, or None for all."
        )
    varying = {a % x.ndim for a in axes}
    shape = [size if a in varying else 1 for a, size in enumerate(x.shape)]
    keep = jax.random.bernoulli(key, 1 - p, shape)
    return jnp.where(keep, x / (1 - p) if upscale else x, 0)
