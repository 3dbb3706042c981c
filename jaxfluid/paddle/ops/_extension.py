"""Ops of single families of models, and the first versions of those that reshape."""

import math
from typing import Any

from jaxfluid import functional as F
from jaxfluid.paddle.ops import _shape  # noqa: F401  (for its entries)
from jaxfluid.paddle.ops._common import Tensor, bind, selecting
from jaxfluid.paddle.ops._table import TABLE, op

# The second versions add only an output for the backward pass.
for _name in ("reshape", "transpose", "squeeze", "unsqueeze", "flatten"):
    TABLE[False, _name] = TABLE[False, _name + "2"]

bind(F.temporal_shift, "temporal_shift")
bind(F.gather_tree, "gather_tree(Ids, Parents) -> Out", "gather_tree(ids, parents)", selects=True)
bind(
    F.bilinear,
    "bilinear_tensor_product(X, Y, Weight, Bias) -> Out",
    "bilinear(x1, x2, weight, bias)",
)


@selecting("npu_identity(x) -> out", pir="npu_identity(x)", ignore="format")
def npu_identity(x: Tensor, *, xp: Any) -> Tensor:
    return x


@selecting(pir="embedding_with_scaled_gradient(ids, weight)")
def embedding_by_frequency(ids: Tensor, weight: Tensor, *, padding_idx: int = -1) -> Tensor:
    return F.embedding_by_frequency(ids, weight, None if padding_idx == -1 else padding_idx)


@selecting("space_to_depth(X) -> Out")
def space_to_depth(x: Tensor, *, blocksize: int = 2) -> Tensor:
    return F.reorg(x, blocksize)


# Paddle passes CVM back as the counts' gradient, for a parameter server to add up.
@op("cvm(X) -> Y", pir="cvm(x, _)", ignore="CVM")
def continuous_value(x: Tensor, *, use_cvm: bool = True) -> Tensor:
    return F.continuous_value(x, use_cvm)


@op(
    "fc(Input, W, Bias) -> Out",
    only={"activation_type": ["", "relu"], "padding_weights": [False]},
    ignore="Scale_in Scale_weights Scale_out force_fp32_output"
    " @ALL_KERNELS_MUST_COMPUTE_RUNTIME_SHAPE@",
)
def fc(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: str = "",
) -> Tensor:
    rows = x.reshape(*x.shape[:in_num_col_dims], math.prod(x.shape[in_num_col_dims:]))
    y = F.linear(rows, weight, None if bias is None else bias.ravel())
    return F.relu(y) if activation_type else y
