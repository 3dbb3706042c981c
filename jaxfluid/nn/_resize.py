"""Layers that change only the shape of their input."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.nn._layer import Layer


class Flatten(Layer):
    """Merge the axes from `start_axis` to `stop_axis`: by default `[N, ...]` to `[N, size]`."""

    start_axis: int = 1
    stop_axis: int = -1

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.flatten(x, self.start_axis, self.stop_axis)


class Upsample(Layer):
    """Resize `[N, C, *spatial]` to `[N, C, *size]`, or by `scale_factor`; see `F.interpolate`."""

    size: int | Sequence[int] | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool = False
    align_mode: int = 0
    data_format: str | None = None
    recompute_scale_factor: bool | None = None

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.interpolate(
            x,
            self.size,
            self.scale_factor,
            self.mode,
            self.align_corners,
            self.align_mode,
            self.data_format,
            self.recompute_scale_factor,
        )
