"""Matrix products."""

import math

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Ints, Tensor
from jaxfluid.paddle.ops._table import op

_UNFUSED: dict[str, list[Ints]] = {
    f"fused_{step}_{slot}": [[]] for step in ("reshape", "transpose") for slot in ("X", "Y", "Out")
}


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
    x, y = x.mT if trans_x and x.ndim > 1 else x, y.mT if trans_y and y.ndim > 1 else y
    product = F.linear(x, y) if y.ndim == 2 else x @ y
    return product if alpha == 1 else alpha * product


@op("mul(X, Y) -> Out", ignore="scale_x scale_y scale_out force_fp32_output")
def mul(x: Tensor, y: Tensor, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Tensor:
    rows, columns = x.shape[:x_num_col_dims], y.shape[y_num_col_dims:]
    product = F.linear(x.reshape(math.prod(rows), -1), y.reshape(-1, math.prod(columns)))
    return product.reshape(*rows, *columns)


@op(
    "addmm(Input, X, Y) -> Out", pir="addmm(start, x, y)", rename={"Alpha": "alpha", "Beta": "beta"}
)
def addmm(start: Tensor, x: Tensor, y: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return beta * start + alpha * F.linear(x, y)


@op("dot(X, Y) -> Out", pir="dot(x, y)")
def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1)


@op("einsum(Operands*) -> Out", pir="einsum(xs)")
def einsum(xs: list[Tensor], *, equation: str) -> Tensor:
    return jnp.einsum(equation, *xs)
