"""Normalisation."""

import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Ints, Tensor, bind, layout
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
bind(F.spectral_norm, "spectral_norm(Weight, U, V) -> Out", "spectral_norm(weight, u, v)")


@op(
    "batch_norm|sync_batch_norm(X, Mean, Variance, Scale, Bias, momentum=MomentumTensor)"
    " -> Y, MeanOut, VarianceOut",
    pir="batch_norm|sync_batch_norm(x, mean, variance, scale, bias)",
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


@op(pir="rms_norm(x, scale) -> Y, InvVar")
def rms_norm(
    x: Tensor, scale: Tensor = None, *, normalized_shape: Ints, epsilon: float
) -> tuple[Tensor, Tensor]:
    rank = len(normalized_shape) or 1
    inverse = F.inverse_rms(stop_gradient(x), rank, epsilon).reshape(x.shape[:-rank])
    return F.rms_norm(x, x.shape[-rank:], scale, epsilon), inverse


@op(
    "rms_norm(x, bias, residual, norm_weight, norm_bias) -> out, residual_out",
    ignore="quant_round_type quant_max_bound quant_min_bound",
    check=lambda known: "its output is quantised" if known["quant_scale"] > 0 else None,
)
def fused_rms_norm(
    x: Tensor,
    bias: Tensor = None,
    residual: Tensor = None,
    weight: Tensor = None,
    shift: Tensor = None,
    *,
    epsilon: float,
    begin_norm_axis: int,
    quant_scale: float = -1.0,
) -> tuple[Tensor, Tensor]:
    shape = x.shape[begin_norm_axis:]
    if residual is not None:  # without which Paddle does not read the bias
        x = x + residual if bias is None else x + residual + bias.reshape(shape)
    y = F.rms_norm(x, shape, weight, epsilon)
    return y if shift is None else y + shift.reshape(shape), x


# Fluid trains these sums through a parameter server. Here they are buffers that keep their values.
@op(
    "data_norm(X, BatchSize, BatchSum, BatchSquareSum, scale_w, bias) -> Y, Size, Sum, Squares",
    ignore="epsilon summary_decay_rate data_layout sync_stats",
    updates={"count": "Size", "total": "Sum", "squares": "Squares"},
)
def data_norm(
    x: Tensor,
    count: Tensor,
    total: Tensor,
    squares: Tensor,
    scale: Tensor = None,
    bias: Tensor = None,
    *,
    slot_dim: int = -1,
    enable_scale_and_shift: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not enable_scale_and_shift:
        scale = bias = None
    return F.data_norm(x, count, total, squares, scale, bias, slot_dim), count, total, squares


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
