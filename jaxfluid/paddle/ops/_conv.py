"""Convolution, pooling and the fused linear layer. The rank comes from the input."""

from typing import Any

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Ints, Tensor, bind, layout
from jaxfluid.paddle.ops._table import OpContext, op

_UNFUSED: dict[str, list[Any]] = {
    "fuse_activation": [""],
    "fuse_relu": [False],
    "fuse_brelu": [False],
    "fuse_relu_before_depthwise_conv": [False],
    "fuse_residual_connection": [False],
}
_FOR_KERNELS = """
    workspace_size_MB exhaustive_search use_addto force_fp32_output fuse_alpha fuse_beta
    fuse_brelu_threshold Scale_in Scale_out Scale_in_eltwise Scale_weights
"""
_KERNEL_SIZE = {"kernel_size": "ksize"}


def _padding(paddings: Ints, algorithm: str) -> Ints | str:
    return paddings if algorithm == "EXPLICIT" else algorithm


@op(
    "conv2d|depthwise_conv2d|conv3d(Input, Filter) -> Output",
    pir="conv2d|depthwise_conv2d|conv3d(x, weight)",
    only=_UNFUSED,
    ignore=_FOR_KERNELS,
)
def conv(
    x: Tensor,
    weight: Tensor,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    padding = _padding(paddings, padding_algorithm)
    dilation = 1 if padding == "SAME" else dilations
    return F.conv(
        x.ndim - 2, x, weight, None, strides, padding, dilation, groups, layout(data_format)
    )


@op(
    "conv2d_transpose|depthwise_conv2d_transpose|conv3d_transpose(Input, Filter) -> Output",
    pir=[
        "conv2d_transpose|depthwise_conv2d_transpose(x, weight, output_size)",
        "conv3d_transpose(x, weight)",
    ],
    only=_UNFUSED,
    ignore=_FOR_KERNELS,
)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    groups: int = 1,
    output_padding: Ints | None = None,
    output_size: Ints | None = None,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    padding = _padding(paddings, padding_algorithm)
    return F.conv_transpose(
        x.ndim - 2,
        x,
        weight,
        stride=strides,
        padding=padding,
        output_padding=0 if output_size else output_padding or 0,
        dilation=1 if padding == "SAME" else dilations,
        groups=groups,
        output_size=output_size or None,
        data_format=layout(data_format),
    )


@op(
    "pool2d|pool3d(X) -> Out",
    pir=["pool2d(x, ksize)", "pool3d(x)"],
    rename=_KERNEL_SIZE,
    only={"pooling_type": ["max", "avg"]},
)
def pool(
    x: Tensor,
    *,
    ctx: OpContext,
    pooling_type: str,
    ksize: Ints,
    strides: Ints,
    paddings: Ints,
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
    exclusive: bool = True,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    channels = -1 if layout(data_format) == "NHWC" else 1
    x, rank = jnp.moveaxis(x, channels, 1), x.ndim - 2
    if global_pooling or adaptive:
        y = getattr(F, f"adaptive_{pooling_type}_pool")(rank, x, 1 if global_pooling else ksize)
    else:
        counting = {"exclusive": exclusive, "count_overhang": ctx.release < (2, 0)}
        divisor = counting if pooling_type == "avg" else {}
        window = ksize, strides, _padding(paddings, padding_algorithm)
        y = getattr(F, f"{pooling_type}_pool")(rank, x, *window, ceil_mode=ceil_mode, **divisor)
    return jnp.moveaxis(y, 1, channels)


@op(
    "max_pool2d_with_index|max_pool3d_with_index(X) -> Out, Mask",
    pir="max_pool2d_with_index|max_pool3d_with_index(x)",
    rename=_KERNEL_SIZE,
)
def max_pool_with_index(
    x: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    paddings: Ints,
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    if global_pooling or adaptive:
        return F.adaptive_max_pool(x.ndim - 2, x, 1 if global_pooling else ksize, True)
    return F.max_pool(x.ndim - 2, x, ksize, strides, paddings, True, ceil_mode)


@op(pir="linear_v2(x, weight, bias)")
def linear(x: Tensor, weight: Tensor, bias: Tensor, *, transpose_weight: bool = False) -> Tensor:
    return F.linear(x, weight.T if transpose_weight else weight, bias)


bind(
    F.deform_conv2d,
    "deformable_conv|deformable_conv_v1(Input, Offset, Filter, Mask) -> Output",
    "deformable_conv(x, offset, weight, mask)",
    rename={"strides": "stride", "paddings": "padding", "dilations": "dilation"},
    ignore="im2col_step",
)
