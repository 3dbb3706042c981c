"""Folding, unpooling, the rarer pools, and the CUDA build's depthwise convolutions."""

import numpy as np

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Ints, Tensor, bind, layout
from jaxfluid.paddle.ops._conv import conv
from jaxfluid.paddle.ops._table import OpContext, op

bind(F.fold, "fold(X) -> Y", "fold(x)")


@op(
    "unpool|unpool3d(X, Indices) -> Out",
    pir=["unpool(x, indices, output_size)", "unpool3d(x, indices)"],
    rename={"padding": "paddings"},
    only={"unpooling_type": ["max"], "data_format": ["NCHW", "NCDHW"]},
    selects=True,
)
def unpool(
    x: Tensor,
    indices: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    paddings: Ints,
    output_size: Ints | None = None,
) -> Tensor:
    is_given = output_size and 0 not in output_size
    size = output_size if is_given else None
    return F.max_unpool(x.ndim - 2, x, indices, ksize, strides, paddings, output_size=size)


@op(
    pir="lp_pool2d(x)",
    only={"pooling_type": ["lp"], "global_pooling": [False], "adaptive": [False]},
    ignore="exclusive",
)
def lp_pool(
    x: Tensor,
    *,
    norm_type: float,
    kernel_size: Ints,
    strides: Ints,
    paddings: Ints,
    ceil_mode: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    padding = paddings if padding_algorithm == "EXPLICIT" else padding_algorithm
    return F.lp_pool2d(x, norm_type, kernel_size, strides, padding, ceil_mode, layout(data_format))


@op(pir="fractional_max_pool2d|fractional_max_pool3d(x) -> Out, Mask", ignore="return_mask")
def fractional_max_pool(
    x: Tensor, *, ctx: OpContext, output_size: Ints, kernel_size: Ints, random_u: float
) -> tuple[Tensor, Tensor]:
    key = None if random_u else ctx.next_key()
    windows = output_size, kernel_size, random_u or None
    return F.fractional_max_pool(x.ndim - 2, x, *windows, return_mask=True, key=key)


@op(pir="depthwise_conv2d_bias|depthwise_conv3d_bias(x, weight, bias)")
def conv_with_bias(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    groups: int,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    y = conv(
        x,
        weight,
        strides=strides,
        paddings=paddings,
        dilations=dilations,
        groups=groups,
        padding_algorithm=padding_algorithm,
        data_format=data_format,
    )
    shape = [-1] + [1] * (x.ndim - 2) * (layout(data_format) == "NCHW")
    return y if bias is None else y + bias.reshape(shape)


@op(
    pir="interp_antialias(x, size, sizes, scale)",
    only={"interp_method": ["bilinear", "bicubic"]},
    ignore="out_d align_mode",
)
def resize_antialiased(
    x: Tensor,
    *,
    interp_method: str,
    out_h: int,
    out_w: int,
    align_corners: bool,
    size: Ints | None = None,
    sizes: Ints | None = None,
    scale: list[float] | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    if x.dtype == np.uint8:
        raise TypeError("Paddle's fixed-point rounding of uint8 is not supported; cast to float32")
    size = sizes or size or (None if scale else [out_h, out_w])
    factor = None if size or not scale else scale * (2 // len(scale))
    return F.resize_antialiased(x, size, factor, interp_method, align_corners, layout(data_format))
