"""Reading and writing at positions that a tensor gives."""

import jax
import numpy as np

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import DType, Tensor, bind, bind_move, selecting
from jaxfluid.paddle.ops._table import OpContext, op

_FOR_SERVERS = """
    is_sparse sparse is_distributed remote_prefetch trainer_id height_sections epmap table_names
    grad_inplace slot entry entry_config table_class
"""

bind_move(
    F.gather, "gather(X, Index, axis=Axis) -> Out", "gather(x, index, axis)", ignore="overwrite"
)
bind_move(
    F.gather, "index_select(X, Index) -> Out", "index_select(x, index)", rename={"dim": "axis"}
)
bind(F.gather_nd, "gather_nd(X, Index) -> Out", "gather_nd(x, index)", selects=True)
bind(F.scatter, "scatter(X, Ids, Updates) -> Out", "scatter(x, index, updates)")
bind(
    F.scatter_nd_add,
    "scatter_nd_add(X, Index, Updates) -> Out",
    "scatter_nd_add(x, index, updates)",
)
bind(F.index_put, "index_put(x, indices*, value) -> out", "index_put(x, indices, value)")
bind(
    F.index_add,
    "index_add(X, Index, AddValue) -> Out",
    "index_add(x, index, value)",
    defaults={"axis": 0},
)
bind(
    F.put_along_axis,
    "put_along_axis(Input, Index, Value) -> Result",
    "put_along_axis(arr, indices, values)",
    rename={"Axis": "axis", "Reduce": "reduce", "Include_self": "include_self"},
    defaults={"broadcast": False},
    only={"reduce": F.REDUCTIONS},
)


def _ids(x: Tensor, ctx: OpContext) -> Tensor:
    """Before their second versions, ops took ids with a last axis of size 1."""
    return x if ctx.pir or ctx.type.endswith("_v2") else x.squeeze(-1)


@selecting(
    "lookup_table|lookup_table_v2(Ids, W) -> Out", pir="embedding(ids, weight)", ignore=_FOR_SERVERS
)
def embedding(
    ids: Tensor, weight: Tensor, *, ctx: OpContext, padding_idx: int = -1, sparse: bool = False
) -> Tensor:
    padding = None if padding_idx == -1 else padding_idx
    return F.embedding(_ids(ids, ctx), weight, padding, sparse and ctx.is_traced)


@op("one_hot|one_hot_v2(X, depth=depth_tensor) -> Out", pir="one_hot(x, depth)")
def one_hot(
    x: Tensor, *, ctx: OpContext, depth: int, dtype: DType = None, allow_out_of_range: bool = False
) -> Tensor:
    y = (jax.nn.one_hot if allow_out_of_range else F.one_hot)(_ids(x, ctx), depth)
    return y.astype(dtype or np.float32)


@selecting("index_sample(X, Index) -> Out", pir="index_sample(x, index)")
@selecting(
    "take_along_axis(Input, Index) -> Result",
    pir="take_along_axis(x, index)",
    rename={"Axis": "axis"},
)
def take_along_axis(x: Tensor, index: Tensor, *, axis: int = 1) -> Tensor:
    return F.take_along_axis(x, index, axis, broadcast=False)
