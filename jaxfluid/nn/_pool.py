"""Pooling layers."""

from dataclasses import KW_ONLY

import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.nn._layer import Layer, Spatial, options_of


class Pool2D(Layer):
    """Fluid's pool, from `[N, C, H, W]` to `[N, C, H', W']`; see `F.pool2d`.

    Its stride defaults to 1, where that of `MaxPool2D` and `AvgPool2D` is the window.
    """

    pool_size: F.Sizes = -1
    pool_type: str = "max"
    pool_stride: F.Sizes = 1
    pool_padding: F.Padding = 0
    global_pooling: bool = False
    use_cudnn: bool = True  # XLA picks the kernel
    ceil_mode: bool = False
    exclusive: bool = True
    data_format: str | None = None

    def __call__(self, x: ArrayLike) -> jax.Array:
        options = options_of(self, Pool2D)
        del options["use_cudnn"]
        return F.pool2d(x, **options)


class _SlidingPool(Spatial):
    kernel_size: F.Sizes
    stride: F.Sizes | None = None
    padding: F.Padding = 0


class _MaxPool(_SlidingPool):
    return_mask: bool = False
    ceil_mode: bool = False
    data_format: str | None = None

    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]:
        return F.max_pool(self.rank, x, **options_of(self, _MaxPool))


class MaxPool1D(_MaxPool, rank=1):
    """Window maxima, from `[N, C, L]` to `[N, C, L']`; see `F.max_pool1d`."""


class MaxPool2D(_MaxPool, rank=2):
    """Window maxima, from `[N, C, H, W]` to `[N, C, H', W']`; see `F.max_pool2d`."""


class MaxPool3D(_MaxPool, rank=3):
    """Window maxima, from `[N, C, D, H, W]` to `[N, C, D', H', W']`; see `F.max_pool3d`."""


class _AvgPool(_SlidingPool):
    ceil_mode: bool = False
    exclusive: bool = True
    _: KW_ONLY
    divisor_override: float | None = None
    data_format: str | None = None

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.avg_pool(self.rank, x, **options_of(self, _AvgPool))


class AvgPool1D(_AvgPool, rank=1):
    """Window means, from `[N, C, L]` to `[N, C, L']`; see `F.avg_pool1d`."""

    _: KW_ONLY  # in 1D, Paddle has these in the other order
    ceil_mode: bool = False
    exclusive: bool = True


class AvgPool2D(_AvgPool, rank=2):
    """Window means, from `[N, C, H, W]` to `[N, C, H', W']`; see `F.avg_pool2d`."""


class AvgPool3D(_AvgPool, rank=3):
    """Window means, from `[N, C, D, H, W]` to `[N, C, D', H', W']`; see `F.avg_pool3d`."""


class _AdaptiveAvgPool(Spatial):
    output_size: F.OutputSize
    data_format: str | None = None

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.adaptive_avg_pool(self.rank, x, self.output_size, self.data_format)


class AdaptiveAvgPool1D(_AdaptiveAvgPool, rank=1):
    """Bin means, from `[N, C, L]` to `[N, C, *output_size]`; see `F.adaptive_avg_pool1d`."""


class AdaptiveAvgPool2D(_AdaptiveAvgPool, rank=2):
    """Bin means, from `[N, C, H, W]` to `[N, C, *output_size]`; see `F.adaptive_avg_pool2d`."""


class AdaptiveAvgPool3D(_AdaptiveAvgPool, rank=3):
    """Bin means, from `[N, C, D, H, W]` to `[N, C, *output_size]`; see `F.adaptive_avg_pool3d`."""


class _AdaptiveMaxPool(Spatial):
    output_size: F.OutputSize
    return_mask: bool = False

    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]:
        return F.adaptive_max_pool(self.rank, x, self.output_size, self.return_mask)


class AdaptiveMaxPool1D(_AdaptiveMaxPool, rank=1):
    """Bin maxima, from `[N, C, L]` to `[N, C, *output_size]`; see `F.adaptive_max_pool1d`."""


class AdaptiveMaxPool2D(_AdaptiveMaxPool, rank=2):
    """Bin maxima, from `[N, C, H, W]` to `[N, C, *output_size]`; see `F.adaptive_max_pool2d`."""


class AdaptiveMaxPool3D(_AdaptiveMaxPool, rank=3):
    """Bin maxima, from `[N, C, D, H, W]` to `[N, C, *output_size]`; see `F.adaptive_max_pool3d`."""
