"""Resizing images with a filter that widens as they shrink, as Pillow does."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.functional import _spatial
from jaxfluid.functional._arrays import is_float, widened
from jaxfluid.functional._vision import _step, _targets

_CUBIC = -0.5


def resize_antialiased(
    x: jax.Array,
    size: list[int] | None,
    scale_factor: float | list[float] | None,
    mode: str,
    align_corners: bool,
    data_format: str,
) -> jax.Array:
    """`interpolate` of an image with the mode "bilinear" or "bicubic", without aliasing."""
    y = widened(_spatial.to_channels_first(x, data_format, 2, f"{mode} interpolation"))
    sizes, scales = _targets(y.shape[2:], size, scale_factor, np.float64)
    if sizes == y.shape[2:]:
        return x
    for axis, (out, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        step = _step(y.shape[axis], out, scale, align_corners)
        centres = (jnp.arange(out, dtype=y.dtype) + 0.5) * step
        pixels = jnp.arange(y.shape[axis], dtype=y.dtype) + 0.5
        weights = _filter(jnp.abs(pixels[:, None] - centres[None]) / jnp.maximum(step, 1), mode)
        total = weights.sum(0, keepdims=True)
        weights /= jnp.where(total == 0, 1, total)
        y = jnp.moveaxis(jnp.tensordot(y, weights, (axis, 0), precision="highest"), -1, axis)
    y = _spatial.from_channels_first(y, data_format)
    return y.astype(x.dtype) if is_float(x) else y


def _filter(distance: jax.Array, mode: str) -> jax.Array:
    if mode == "bilinear":
        return jnp.maximum(1 - distance, 0)
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
    far = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    return jnp.where(distance < 1, near, jnp.where(distance < 2, far, 0))
