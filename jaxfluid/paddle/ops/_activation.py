"""Activation functions, with Fluid's defaults for what old files leave out, and dropout."""

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Tensor, bind, layout, unary
from jaxfluid.paddle.ops._table import OpContext, op

for _name in ("relu", "sigmoid", "silu", "softsign", "elu", "celu", "selu", "gelu", "softplus"):
    bind(getattr(F, _name), _name)
bind(F.log_sigmoid, "logsigmoid")
unary("tanh_shrink")(lambda x: x - F.tanh(x))
bind(F.thresholded_relu, "thresholded_relu")
bind(F.softshrink, "softshrink", rename={"lambda": "threshold"})
bind(F.hardsigmoid, "hard_sigmoid", "hardsigmoid", defaults={"slope": 0.2})
bind(F.hardtanh, "relu6", rename={"threshold": "max"}, defaults={"min": 0.0, "max": 6.0})
bind(
    F.hardtanh,
    "brelu",
    "hardtanh",
    rename={"t_min": "min", "t_max": "max"},
    defaults={"min": 0.0, "max": 24.0},
)
bind(F.maxout, "maxout")
op(pir="swiglu(x, y)")(lambda x, y=None: F.swiglu(x, y))


@unary("rrelu")
def rrelu(x: Tensor, *, ctx: OpContext, lower: float, upper: float) -> Tensor:
    return F.rrelu(x, lower, upper, ctx.training, key=ctx.next_key() if ctx.training else None)


@op("soft_relu(X) -> Out")
def soft_relu(x: Tensor, *, threshold: float = 40.0) -> Tensor:
    return F.softplus(F.hardtanh(x, -threshold, threshold))


@unary("leaky_relu", rename={"negative_slope": "alpha"})
def leaky_relu(x: Tensor, *, ctx: OpContext, alpha: float = 0.02) -> Tensor:
    if ctx.release < (2, 0):  # whose gradient at zero is alpha
        return jnp.where(x > 0, x, alpha * x)
    return F.leaky_relu(x, alpha)


@op("prelu(X, Alpha) -> Out", pir="prelu(x, alpha)")
def prelu(x: Tensor, alpha: Tensor, *, mode: str = "all", data_format: str = "NCHW") -> Tensor:
    shape = (1, *x.shape[1:]) if mode == "element" else (-1,)
    return F.prelu(x, alpha.reshape(shape), layout(data_format))


@unary("swish")
def swish(x: Tensor, *, beta: float = 1.0) -> Tensor:
    return F.swish(x) if beta == 1 else x * F.sigmoid(beta * x)


@unary("mish", rename={"lambda": "threshold"})
def mish(x: Tensor, *, threshold: float = 20.0) -> Tensor:
    return x * F.tanh(F.softplus(x, threshold=threshold))


@unary("stanh")
def stanh(x: Tensor, *, scale_a: float, scale_b: float) -> Tensor:
    return scale_b * F.tanh(scale_a * x)


@unary("hard_swish", "hardswish")
def hardswish(
    x: Tensor, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Tensor:
    if (threshold, scale, offset) == (6, 6, 3):
        return F.hardswish(x)
    return x * F.hardtanh(x + offset, 0.0, threshold) / scale


@unary("hard_shrink", "hardshrink")
def hardshrink(x: Tensor, *, ctx: OpContext, threshold: float = 0.5) -> Tensor:
    y = F.hardshrink(x, threshold)
    return jnp.where(abs(x) == threshold, 0, y) if ctx.release < (3, 1) else y


@unary("softmax", ignore="data_format")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return F.softmax(jnp.atleast_1d(x), axis).astype(x.dtype).reshape(x.shape)


@unary("log_softmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return F.log_softmax(jnp.atleast_1d(x), axis).astype(x.dtype).reshape(x.shape)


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
