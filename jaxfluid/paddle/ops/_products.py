"""Matrix products."""

import math

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Ints, Tensor, bind
from jaxfluid.paddle.ops._table import OpContext, op

_ANY_AXIS = 9  # one more than Paddle allows
_UNFUSED: dict[str, list[Ints]] = {
    f"fused_{step}_{slot}": [[]] for step in ("reshape", "transpose") for slot in ("X", "Y", "Out")
}

bind(F.dot, "dot(X, Y) -> Out", "dot(x, y)")
bind(F.matmul, "mv(X, Vec) -> Out", "mv(x, y)")
op("kron(X, Y) -> Out", pir="kron(x, y)")(lambda x, y: jnp.kron(x, y))
op("multi_dot(X*) -> Out", pir="multi_dot(xs)")(lambda xs: jnp.linalg.multi_dot(xs))
bind(
    F.addmm,
    "addmm(Input, X, Y) -> Out",
    "addmm(input, x, y)",
    rename={"Alpha": "alpha", "Beta": "beta"},
)


@op(
    "matmul|matmul_v2|bmm(X, Y) -> Out",
    pir="matmul|bmm(x, y)",
    rename={f"transpose_{name}": f"trans_{name.lower()}" for name in "XYxy"},
    only={"head_number": [1], **_UNFUSED},
    ignore="Scale_x Scale_y Scale_out force_fp32_output",
)
def matmul(
    x: Tensor, y: Tensor, *, trans_x: bool = False, trans_y: bool = False, alpha: float = 1.0
) -> Tensor:
    product = F.matmul(x, y, trans_x, trans_y)
    return product if alpha == 1 else alpha * product


@op("mul(X, Y) -> Out", ignore="scale_x scale_y scale_out force_fp32_output")
def mul(x: Tensor, y: Tensor, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Tensor:
    rows, columns = x.shape[:x_num_col_dims], y.shape[y_num_col_dims:]
    product = F.linear(x.reshape(math.prod(rows), -1), y.reshape(-1, math.prod(columns)))
    return product.reshape(*rows, *columns)


@op("einsum(Operands*) -> Out", pir="einsum(xs)")
def einsum(xs: list[Tensor], *, equation: str) -> Tensor:
    return jnp.einsum(equation, *xs)


@op(pir="baddbmm(input, x, y)")
def baddbmm(
    input: Tensor, x: Tensor, y: Tensor, *, beta: float = 1.0, alpha: float = 1.0
) -> Tensor:
    return F.addmm(input, x, y, beta, alpha)


@op("cross(X, Y) -> Out", pir="cross(x, y)", rename={"dim": "axis"})
def cross(x: Tensor, y: Tensor, *, axis: int = _ANY_AXIS) -> Tensor:
    return F.cross(x, y, None if axis == _ANY_AXIS else axis)


@op("trace(Input) -> Out", pir="trace(x)", rename={"dim1": "axis1", "dim2": "axis2"})
def trace(x: Tensor, *, ctx: OpContext, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    if ctx.release < (3, 1):  # which takes the rows from the earlier axis
        axis1, axis2 = sorted([F.axis_of(x, axis1), F.axis_of(x, axis2)])
    return jnp.diagonal(x, offset, axis1, axis2).sum(-1)
