"""Pooling layers."""

from dataclasses import KW_ONLY
from typing import ClassVar

import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.functional import (
    OutputSize,
    Padding,
    Sizes,
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    max_pool,
)
from jaxfluid.nn._layer import Layer


class Pool2D(Layer):
    """Fluid's pool, from `[N, C, H, W]` to `[N, C, H', W']`; see `F.pool2d`.

    Its stride defaults to 1, where that of `MaxPool2D` and `AvgPool2D` is the window.
    """

    pool_size: Sizes = -1
    pool_type: str = "max"
    pool_stride: Sizes = 1
    pool_padding: Padding = 0
    global_pooling: bool = False
    use_cudnn: bool = True  # XLA picks the kernel
    ceil_mode: bool = False
    exclusive: bool = True
    data_format: str | None = None

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.pool2d(
            x,
            self.pool_size,
            self.pool_type,
            self.pool_stride,
            self.pool_padding,
            self.global_pooling,
            ceil_mode=self.ceil_mode,
            exclusive=self.exclusive,
            data_format=self.data_format,
        )


class _SlidingPool(Layer):
    rank: ClassVar[int]

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Padding = 0


class _MaxPool(_SlidingPool):
    return_mask: bool = False
    ceil_mode: bool = False
    data_format: str | None = None

    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]:
        window = self.kernel_size, self.stride, self.padding
        return max_pool(self.rank, x, *window, self.return_mask, self.ceil_mode, self.data_format)


class MaxPool1D(_MaxPool):
    """Window maxima, from `[N, C, L]` to `[N, C, L']`; see `F.max_pool1d`."""

    rank = 1


class MaxPool2D(_MaxPool):
    """Window maxima, from `[N, C, H, W]` to `[N, C, H', W']`; see `F.max_pool2d`."""

    rank = 2


class MaxPool3D(_MaxPool):
    """Window maxima, from `[N, C, D, H, W]` to `[N, C, D', H', W']`; see `F.max_pool3d`."""

    rank = 3


class _AvgPool(_SlidingPool):
    ceil_mode: bool = False
    exclusive: bool = True
    _: KW_ONLY
    divisor_override: float | None = None
    data_format: str | None = None

    def __call__(self, x: ArrayLike) -> jax.Array:
        return avg_pool(
            self.rank,
            x,
            self.kernel_size,
            self.stride,
            self.padding,
            ceil_mode=self.ceil_mode,
            exclusive=self.exclusive,
            divisor_override=self.divisor_override,
            data_format=self.data_format,
        )


class AvgPool1D(_AvgPool):
    """Window means, from `[N, C, L]` to `[N, C, L']`; see `F.avg_pool1d`."""

    rank = 1

    _: KW_ONLY  # in 1D, Paddle has these in the other order
    ceil_mode: bool = False
    exclusive: bool = True


class AvgPool2D(_AvgPool):
    """Window means, from `[N, C, H, W]` to `[N, C, H', W']`; see `F.avg_pool2d`."""

    rank = 2


class AvgPool3D(_AvgPool):
    """Window means, from `[N, C, D, H, W]` to `[N, C, D', H', W']`; see `F.avg_pool3d`."""

    rank = 3


class _AdaptiveAvgPool(Layer):
    rank: ClassVar[int]

    output_size: OutputSize
    data_format: str | None = None

    def __call__(self, x: ArrayLike) -> jax.Array:
        return adaptive_avg_pool(self.rank, x, self.output_size, self.data_format)


class AdaptiveAvgPool1D(_AdaptiveAvgPool):
    """Bin means, from `[N, C, L]` to `[N, C, *output_size]`; see `F.adaptive_avg_pool1d`."""

    rank = 1


class AdaptiveAvgPool2D(_AdaptiveAvgPool):
    """Bin means, from `[N, C, H, W]` to `[N, C, *output_size]`; see `F.adaptive_avg_pool2d`."""

    rank = 2


class AdaptiveAvgPool3D(_AdaptiveAvgPool):
    """Bin means, from `[N, C, D, H, W]` to `[N, C, *output_size]`; see `F.adaptive_avg_pool3d`."""

    rank = 3


class _AdaptiveMaxPool(Layer):
    rank: ClassVar[int]

    output_size: OutputSize
    return_mask: bool = False

    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]:
        return adaptive_max_pool(self.rank, x, self.output_size, self.return_mask)


class AdaptiveMaxPool1D(_AdaptiveMaxPool):
    """Bin maxima, from `[N, C, L]` to `[N, C, *output_size]`; see `F.adaptive_max_pool1d`."""

    rank = 1


class AdaptiveMaxPool2D(_AdaptiveMaxPool):
    """Bin maxima, from `[N, C, H, W]` to `[N, C, *output_size]`; see `F.adaptive_max_pool2d`."""

    rank = 2


class AdaptiveMaxPool3D(_AdaptiveMaxPool):
    """Bin maxima, from `[N, C, D, H, W]` to `[N, C, *output_size]`; see `F.adaptive_max_pool3d`."""

    rank = 3
