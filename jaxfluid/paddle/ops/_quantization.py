"""Quantised programs. Their integers are computed in floats, with Paddle's rounding.

A scale that is a moving average follows the data in train mode, if the program kept its sums.
"""

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import DType, Ints, Tensor
from jaxfluid.paddle.ops._table import OpContext, op

Four = tuple[Tensor, Tensor, Tensor, Tensor]

_ROUNDING = {"round_type": [0, 1]}
_STATE = {"scale": "OutScale", "count": "OutState", "total": "OutAccum"}
_WEIGHT_ONLY = ["weight_only_int8", "weight_only_int4"]
_ARCHITECTURES = [70, 75, 80, 86, 89, 90, 100]


def _qmax(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def _fake(
    ctx: OpContext, x: Tensor, scale: Tensor, bits: int, axis: int | None, rounding: int
) -> Tensor:
    function = F.fake_quantize if "dequantize" in ctx.type else F.quantize_linear
    return function(x, scale, _qmax(bits), axis, rounding)


def _observed(
    x: Tensor, scale: Tensor, total: Tensor, count: Tensor, rate: float, training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    if not training or total is None or count is None:
        return scale, total, count
    average, total, count = F.moving_abs_max(x, total, count, rate)
    return average.reshape(scale.shape).astype(scale.dtype), total, count


# Paddle's kernels never read the zero point.
@op(
    "quantize_linear|dequantize_linear(X, Scale, InAccum, InState)"
    " -> Y, OutState, OutAccum, OutScale",
    pir="quantize_linear|dequantize_linear(x, scale, _, total, count)",
    only=_ROUNDING,
    ignore="ZeroPoint qmin",
    updates=_STATE,
)
def linear(
    x: Tensor,
    scale: Tensor,
    total: Tensor = None,
    count: Tensor = None,
    *,
    ctx: OpContext,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmax: int | None = None,
    round_type: int = 0,
    moving_rate: float = 0.9,
    is_test: bool = True,
    only_observer: bool = False,
) -> Four:
    qmax, axis = qmax or _qmax(bit_length), None if quant_axis < 0 else quant_axis
    if ctx.type.startswith("dequantize"):
        y = x.astype(scale.dtype) if only_observer else F.dequantize_linear(x, scale, qmax, axis)
        return y, count, total, scale
    if ctx.training and not is_test and axis is not None:
        scale = F.abs_max(x, axis)
    else:
        scale, total, count = _observed(
            x, scale, total, count, moving_rate, ctx.training and not is_test
        )
    y = x if only_observer else F.quantize_linear(x, scale, qmax, axis, round_type)
    return y, count, total, scale


@op(
    "fake_quantize_abs_max|fake_quantize_dequantize_abs_max(X) -> Out, OutScale",
    pir="fake_quantize_abs_max|fake_quantize_dequantize_abs_max(x)",
    only=_ROUNDING,
)
@op(
    "fake_channel_wise_quantize_abs_max|fake_channel_wise_quantize_dequantize_abs_max(X)"
    " -> Out, OutScale",
    pir="fake_channel_wise_quantize_abs_max|fake_channel_wise_quantize_dequantize_abs_max(x)",
    defaults={"quant_axis": 0},
    only=_ROUNDING,
)
def by_abs_max(
    x: Tensor,
    *,
    ctx: OpContext,
    bit_length: int = 8,
    round_type: int = 1,
    quant_axis: int | None = None,
) -> tuple[Tensor, Tensor]:
    scale = F.abs_max(x, quant_axis)
    return _fake(ctx, x, scale, bit_length, quant_axis, round_type), scale


@op(
    "fake_quantize_moving_average_abs_max|fake_quantize_dequantize_moving_average_abs_max"
    "(X, InScale, InAccum, InState) -> Out, OutScale, OutState, OutAccum",
    pir="fake_quantize_moving_average_abs_max|fake_quantize_dequantize_moving_average_abs_max"
    "(x, scale, total, count)",
    only=_ROUNDING,
    updates=_STATE,
)
def by_moving_average(
    x: Tensor,
    scale: Tensor,
    total: Tensor = None,
    count: Tensor = None,
    *,
    ctx: OpContext,
    moving_rate: float = 0.9,
    bit_length: int = 8,
    round_type: int = 1,
) -> Four:
    scale, total, count = _observed(x, scale, total, count, moving_rate, ctx.training)
    return _fake(ctx, x, scale, bit_length, None, round_type), scale, count, total


@op(
    "fake_quantize_range_abs_max(X, InScale) -> Out, OutScale, OutScales",
    pir="fake_quantize_range_abs_max(x, scale, _)",
    only=_ROUNDING,
    ignore="Iter",
    updates={"scale": "OutScale"},
)
def by_window(
    x: Tensor,
    scale: Tensor,
    *,
    ctx: OpContext,
    window_size: int = 10000,
    bit_length: int = 8,
    round_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The window of past scales is no input, so the scale stays as it is in both modes."""
    y = _fake(ctx, x, scale, bit_length, None, round_type)
    return y, scale, jnp.broadcast_to(scale.ravel(), window_size)


@op(
    "moving_average_abs_max_scale(X, InAccum, InState) -> Out, OutScale, OutState, OutAccum",
    pir="moving_average_abs_max_scale(x, total, count)",
    updates={"count": "OutState", "total": "OutAccum"},
)
def observe(
    x: Tensor,
    total: Tensor = None,
    count: Tensor = None,
    *,
    ctx: OpContext,
    moving_rate: float = 0.9,
) -> Four:
    if total is None or count is None:
        return x, F.abs_max(x), count, total
    scale, total, count = _observed(x, total / count, total, count, moving_rate, ctx.training)
    return x, scale, count, total


@op(
    "fake_dequantize_max_abs|dequantize_abs_max(X, Scale) -> Out",
    pir="fake_dequantize_max_abs|dequantize_abs_max(x, scale)",
)
def dequantize(x: Tensor, scale: Tensor, *, max_range: float) -> Tensor:
    return F.dequantize_linear(x, scale, max_range)


@op(
    "fake_channel_wise_dequantize_max_abs(X, Scales*) -> Out",
    pir="fake_channel_wise_dequantize_max_abs(x, scales)",
)
def dequantize_channels(
    x: Tensor,
    scales: list[Tensor],
    *,
    quant_bits: Ints,
    quant_axis: int = 0,
    x_num_col_dims: int = 1,
) -> Tensor:
    """With two scales, `x` is a product: of weights by channel, and of activations."""
    axes = [quant_axis] if len(scales) == 1 else [max(x_num_col_dims, 1), None]
    for scale, bits, axis in zip(scales, quant_bits, axes, strict=False):
        x = F.dequantize_linear(x, scale, _qmax(bits), axis)
    return x


@op("dequantize_log(X, Dict) -> Out", pir="dequantize_log(x, table)")
def dequantize_log(x: Tensor, table: Tensor) -> Tensor:
    return jnp.where(x < 0, -1, 1) * table[x.astype(jnp.int32) % 128]


@op(
    "weight_quantize(x) -> out, scale",
    pir="weight_quantize(x)",
    only={"algo": [*_WEIGHT_ONLY, "llm.int8"], "arch": _ARCHITECTURES},
)
def weight_quantize(
    x: Tensor, *, ctx: OpContext, algo: str, arch: int = 80, group_size: int = -1
) -> tuple[Tensor, Tensor]:
    dtype = jnp.float32 if algo == "llm.int8" and ctx.release >= (3, 0) else x.dtype
    return F.weight_quantize(x, algo, arch, group_size, dtype)


@op(
    "weight_dequantize(x, scale) -> out",
    pir="weight_dequantize(x, scale)",
    only={"algo": _WEIGHT_ONLY},
)
def weight_dequantize(
    x: Tensor, scale: Tensor, *, algo: str, group_size: int = -1, out_dtype: DType = None
) -> Tensor:
    y = F.weight_dequantize(x, scale, int(algo[-1]), group_size=group_size)
    return y.astype(out_dtype or y.dtype)


@op(
    "weight_only_linear(x, weight, bias, weight_scale) -> out",
    pir="weight_only_linear(x, weight, bias, scale)",
    only={"weight_dtype": ["int8", "int4"], "arch": _ARCHITECTURES},
)
def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    scale: Tensor = None,
    *,
    weight_dtype: str,
    arch: int = 80,
    group_size: int = -1,
) -> Tensor:
    matrix = F.weight_dequantize(weight, scale, int(weight_dtype[-1]), arch, group_size)
    return F.linear(x, matrix.astype(x.dtype), bias)


@op(
    "llm_int8_linear(x, weight, bias, weight_scale) -> out",
    pir="llm_int8_linear(x, weight, bias, scale)",
)
def llm_int8_linear(
    x: Tensor, weight: Tensor, bias: Tensor = None, scale: Tensor = None, *, threshold: float = 6.0
) -> Tensor:
    y = F.llm_int8_linear(x, weight, scale, threshold)
    return y if bias is None else y + bias


@op(pir="apply_per_channel_scale(x, scales)")
def apply_per_channel_scale(x: Tensor, scales: Tensor) -> Tensor:
    return x * scales
