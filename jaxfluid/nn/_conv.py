"""Convolution layers and their transposes."""

import math
from dataclasses import KW_ONLY

import jax
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import Padding, Sizes, activation, conv, conv_transpose, per_axis
from jaxfluid.nn._layer import Attr, Spatial
from jaxfluid.nn.initializer import Normal


class _Kernel(Spatial):
    """What convolutions and their transposes share."""

    aliases = {
        "num_channels": "in_channels",
        "num_filters": "out_channels",
        "filter_size": "kernel_size",
        "param_attr": "weight_attr",
    }

    in_channels: int
    out_channels: int
    kernel_size: Sizes
    stride: Sizes = 1
    padding: Padding = 0
    _: KW_ONLY
    weight_attr: Attr = None
    bias_attr: Attr = None
    data_format: str | None = None
    act: str | None = None
    use_cudnn: bool = True  # Fluid's; XLA picks the kernel

    def _weight_shape(self, first: int, second: int, groups: int | None) -> tuple[int, ...]:
        (groups,) = per_axis(1 if groups is None else groups, 1, "groups")
        per_axis([first, second], 2, "Each number of channels")
        if first % groups or second % groups:
            raise ArgumentError(
                f"{type(self).__name__} has {self.in_channels} input and {self.out_channels} "
                f"output channels. groups must divide both, but is {groups}."
            )
        return first, second // groups, *per_axis(self.kernel_size, self.rank, "kernel_size")


class _Conv(_Kernel):
    dilation: Sizes = 1
    groups: int | None = 1
    padding_mode: str = "zeros"

    def setup(self) -> None:
        shape = self._weight_shape(self.out_channels, self.in_channels, self.groups)
        default = Normal(0.0, (2 / (self.in_channels * math.prod(shape[2:]))) ** 0.5)
        self.weight = self.create_weight("weight", shape, self.weight_attr, default)
        self.bias = self.create_optional("bias", [self.out_channels], self.bias_attr)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x, weight, bias = self.cast(x, self.weight, self.bias)
        window = self.stride, self.padding, self.dilation, self.groups or 1
        y = conv(
            self.rank, x, weight, bias, *window, self.data_format, padding_mode=self.padding_mode
        )
        return activation(self.act)(y)


class Conv1D(_Conv, rank=1):
    """`[N, in_channels, L]` to `[N, out_channels, L']`; see `F.conv1d`."""


class Conv2D(_Conv, rank=2):
    """`[N, in_channels, H, W]` to `[N, out_channels, H', W']`; see `F.conv2d`.

    `weight` is `[out_channels, in_channels / groups, *kernel_size]`, by default normal with
    deviation `sqrt(2 / (in_channels * prod(kernel_size)))`. `bias_attr=False` leaves the bias out.

    Example:
        >>> conv = nn.Conv2D(3, 8, kernel_size=3, stride=2, padding=1)
        >>> params, buffers = jf.init(conv, jax.random.key(0))
        >>> jf.apply(conv, params, buffers, jnp.ones((1, 3, 16, 16)))[0].shape
        (1, 8, 8, 8)
    """


class Conv3D(_Conv, rank=3):
    """`[N, in_channels, D, H, W]` to `[N, out_channels, D', H', W']`; see `F.conv3d`."""


class _ConvTranspose(_Kernel):
    output_padding: Sizes = 0
    dilation: Sizes = 1
    groups: int | None = 1
    _: KW_ONLY
    output_size: Sizes | None = None

    def setup(self) -> None:
        shape = self._weight_shape(self.in_channels, self.out_channels, self.groups)
        self.weight = self.create_weight("weight", shape, self.weight_attr)
        self.bias = self.create_optional("bias", [self.out_channels], self.bias_attr)

    def __call__(self, x: ArrayLike, output_size: Sizes | None = None) -> jax.Array:
        x, weight, bias = self.cast(x, self.weight, self.bias)
        y = conv_transpose(
            self.rank,
            x,
            weight,
            bias,
            self.stride,
            self.padding,
            self.output_padding if output_size is None else 0,
            dilation=self.dilation,
            groups=self.groups or 1,
            output_size=self.output_size if output_size is None else output_size,
            data_format=self.data_format,
        )
        return activation(self.act)(y)


class Conv1DTranspose(_ConvTranspose, rank=1):
    """`[N, in_channels, L]` to `[N, out_channels, L']`; see `F.conv1d_transpose`."""

    _: KW_ONLY  # in 1D, Paddle has these in the other order
    dilation: Sizes = 1
    groups: int | None = 1


class Conv2DTranspose(_ConvTranspose, rank=2):
    """`[N, in_channels, H, W]` to `[N, out_channels, H', W']`; see `F.conv2d_transpose`.

    `weight` is `[in_channels, out_channels / groups, *kernel_size]`, by default Xavier uniform.
    """


class Conv3DTranspose(_ConvTranspose, rank=3):
    """`[N, in_channels, D, H, W]` to `[N, out_channels, D', H', W']`; see `F.conv3d_transpose`."""
