"""Activation functions, with Fluid's defaults for what old files leave out, and dropout."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Tensor, layout, unary
from jaxfluid.paddle.ops._table import OpContext, op

_PLAIN: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "sigmoid": F.sigmoid,
    "logsigmoid": F.log_sigmoid,
    "silu": F.silu,
    "softsign": F.softsign,
    "tanh_shrink": lambda x: x - F.tanh(x),
}
for _name, _function in _PLAIN.items():
    unary(_name)(_function)


@unary("relu6")
def relu6(x: Tensor, *, threshold: float = 6.0) -> Tensor:
    return F.hardtanh(x, 0.0, threshold)


@unary("leaky_relu", rename={"negative_slope": "alpha"})
def leaky_relu(x: Tensor, *, ctx: OpContext, alpha: float = 0.02) -> Tensor:
    if ctx.release < (2, 0):  # whose gradient at zero is alpha
        return jnp.where(x > 0, x, alpha * x)
    return F.leaky_relu(x, alpha)


@op("prelu(X, Alpha) -> Out", pir="prelu(x, alpha)")
def prelu(x: Tensor, alpha: Tensor, *, mode: str = "all", data_format: str = "NCHW") -> Tensor:
    shape = (1, *x.shape[1:]) if mode == "element" else (-1,)
    return F.prelu(x, alpha.reshape(shape), layout(data_format))


@unary("elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@unary("celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jax.nn.celu(x, alpha)


@unary("selu")
def selu(x: Tensor, *, scale: float, alpha: float) -> Tensor:
    return F.selu(x, scale, alpha)


@unary("gelu")
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return F.gelu(x, approximate)


@unary("swish")
def swish(x: Tensor, *, beta: float = 1.0) -> Tensor:
    return F.swish(x) if beta == 1 else x * F.sigmoid(beta * x)


@unary("mish", rename={"lambda": "threshold"})
def mish(x: Tensor, *, threshold: float = 20.0) -> Tensor:
    return x * F.tanh(F.softplus(x, threshold=threshold))


@unary("softplus")
def softplus(x: Tensor, *, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return F.softplus(x, beta, threshold)


@unary("stanh")
def stanh(x: Tensor, *, scale_a: float, scale_b: float) -> Tensor:
    return scale_b * F.tanh(scale_a * x)


@unary("brelu", "hardtanh")
def hardtanh(x: Tensor, *, t_min: float = 0.0, t_max: float = 24.0) -> Tensor:
    return F.hardtanh(x, t_min, t_max)


@unary("hard_sigmoid", "hardsigmoid")
def hardsigmoid(x: Tensor, *, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    return F.hardsigmoid(x, slope, offset)


@unary("hard_swish", "hardswish")
def hardswish(
    x: Tensor, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Tensor:
    if (threshold, scale, offset) == (6, 6, 3):
        return F.hardswish(x)
    return x * F.hardtanh(x + offset, 0.0, threshold) / scale


@unary("hard_shrink", "hardshrink")
def hardshrink(x: Tensor, *, ctx: OpContext, threshold: float = 0.5) -> Tensor:
    return jnp.where(abs(x) <= threshold if ctx.release < (3, 1) else abs(x) < threshold, 0, x)


@unary("softshrink", rename={"lambda": "threshold"})
def softshrink(x: Tensor, *, threshold: float = 0.5) -> Tensor:
    return jnp.where(abs(x) <= threshold, 0, x - jnp.sign(x) * threshold)


@unary("thresholded_relu")
def thresholded_relu(x: Tensor, *, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    return jnp.where(x <= threshold, value, x)


@unary("softmax", ignore="data_format")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return F.softmax(x, axis).astype(x.dtype)


@unary("log_softmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return F.log_softmax(x, axis).astype(x.dtype)


# The caller's key takes the place of the seeds.
@op(
    "dropout(X) -> Out",
    pir="dropout(x, _, dropout_prob)",
    rename={"dropout_implementation": "mode"},
    ignore="Seed seed fix_seed",
)
def dropout(
    x: Tensor, *, ctx: OpContext, dropout_prob: float = 0.5, mode: str = "downgrade_in_infer"
) -> Tensor:
    key = ctx.next_key() if ctx.training and 0 < dropout_prob < 1 else None
    return F.dropout(x, dropout_prob, training=ctx.training, mode=mode, key=key)
