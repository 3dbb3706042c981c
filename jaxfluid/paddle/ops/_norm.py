"""Normalisation."""

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Tensor, bind, layout
from jaxfluid.paddle.ops._table import OpContext, op

_LAYOUT = {"data_layout": "data_format"}

bind(
    F.group_norm,
    "group_norm(X, Scale, Bias) -> Y",
    "group_norm(x, weight, bias)",
    rename={"groups": "num_groups", **_LAYOUT},
)
bind(
    F.instance_norm,
    "instance_norm(X, Scale, Bias) -> Y",
    "instance_norm(x, weight, bias)",
    rename={"epsilon": "eps"},
)


@op(
    "batch_norm(X, Mean, Variance, Scale, Bias, momentum=MomentumTensor)"
    " -> Y, MeanOut, VarianceOut",
    pir="batch_norm(x, mean, variance, scale, bias)",
    rename=_LAYOUT,
    only={"fuse_with_relu": [False]},
    updates={"mean": "MeanOut", "variance": "VarianceOut"},
)
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor = None,
    bias: Tensor = None,
    *,
    ctx: OpContext,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    # Exporting sets use_global_stats on every batch norm, so it cannot hold in train mode.
    running = not ctx.training and (use_global_stats or not trainable_statistics)
    options = ctx.training, momentum, epsilon, layout(data_format), running
    return F.batch_norm(x, mean, variance, scale, bias, *options)


@op("layer_norm(X, Scale, Bias) -> Y", pir="layer_norm(x, scale, bias)")
def layer_norm(
    x: Tensor,
    scale: Tensor = None,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Tensor:
    return F.layer_norm(x, x.shape[begin_norm_axis:], scale, bias, epsilon)


@op("norm(X) -> Out, Norm")
def l2_normalize(x: Tensor, *, axis: int = 1, epsilon: float = 1e-10) -> tuple[Tensor, Tensor]:
    norm = jnp.sqrt(jnp.square(x).sum(axis, keepdims=True) + epsilon)
    return x / norm, norm


@op("affine_channel(X, Scale, Bias) -> Out", rename=_LAYOUT)
def affine_channel(x: Tensor, scale: Tensor, bias: Tensor, *, data_format: str = "NCHW") -> Tensor:
    shape = [-1] + [1] * (x.ndim - 2) * (layout(data_format) == "NCHW")
    return x * scale.reshape(shape) + bias.reshape(shape)


@op("lrn(X) -> Out")
def local_response_norm(
    x: Tensor, *, n: int, k: float, alpha: float, beta: float, data_format: str = "NCHW"
) -> Tensor:
    return F.local_response_norm(x, n, alpha * n, beta, k, layout(data_format))
