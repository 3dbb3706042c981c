"""Reading and writing at positions that a tensor gives."""

import jax
import numpy as np

from jaxfluid import functional as F
from jaxfluid.errors import CaptureError
from jaxfluid.paddle.ops._common import DType, Tensor, bind, selecting
from jaxfluid.paddle.ops._table import op

_FOR_SERVERS = """
    is_sparse sparse is_distributed remote_prefetch trainer_id height_sections epmap table_names
    grad_inplace slot entry entry_config table_class
"""

bind(
    F.gather,
    "index_select(X, Index) -> Out",
    pir="index_select(x, index)",
    rename={"dim": "axis"},
    selects=True,
    host=True,
)
bind(
    F.gather,
    "gather(X, Index, axis=Axis) -> Out",
    pir="gather(x, index, axis)",
    ignore="overwrite",
    selects=True,
    host=True,
)
bind(F.gather_nd, "gather_nd(X, Index) -> Out", pir="gather_nd(x, index)", selects=True)
bind(F.scatter, "scatter(X, Ids, Updates) -> Out", pir="scatter(x, index, updates)")
bind(
    F.scatter_nd_add,
    "scatter_nd_add(X, Index, Updates) -> Out",
    pir="scatter_nd_add(x, index, updates)",
)
bind(F.index_put, "index_put(x, indices*, value) -> out", pir="index_put(x, indices, value)")
bind(
    F.put_along_axis,
    "put_along_axis(Input, Index, Value) -> Result",
    pir="put_along_axis(arr, indices, values)",
    rename={"Axis": "axis", "Reduce": "reduce", "Include_self": "include_self"},
    defaults={"broadcast": False},
    only={"reduce": F.REDUCTIONS, "include_self": [True]},
)


@selecting("lookup_table_v2(Ids, W) -> Out", pir="embedding(ids, weight)", ignore=_FOR_SERVERS)
def embedding(ids: Tensor, weight: Tensor, *, padding_idx: int = -1) -> Tensor:
    return F.embedding(ids, weight, None if padding_idx == -1 else padding_idx)


@selecting("lookup_table(Ids, W) -> Out", ignore=_FOR_SERVERS)
def lookup_table(ids: Tensor, weight: Tensor, *, padding_idx: int = -1) -> Tensor:
    return embedding(ids.squeeze(-1), weight, padding_idx=padding_idx)


@op("one_hot_v2(X, depth=depth_tensor) -> Out", pir="one_hot(x, depth)")
def one_hot(
    x: Tensor, *, depth: int, dtype: DType = None, allow_out_of_range: bool = False
) -> Tensor:
    y = (jax.nn.one_hot if allow_out_of_range else F.one_hot)(x, depth)
    return y.astype(dtype or np.float32)


@op("one_hot(X, depth=depth_tensor) -> Out")
def fluid_one_hot(
    x: Tensor, *, depth: int, dtype: DType = None, allow_out_of_range: bool = False
) -> Tensor:
    return one_hot(x.squeeze(-1), depth=depth, dtype=dtype, allow_out_of_range=allow_out_of_range)


@selecting("index_sample(X, Index) -> Out", pir="index_sample(x, index)")
@selecting(
    "take_along_axis(Input, Index) -> Result",
    pir="take_along_axis(x, index)",
    rename={"Axis": "axis"},
)
def take_along_axis(x: Tensor, index: Tensor, *, axis: int = 1) -> Tensor:
    return F.take_along_axis(x, index, axis, broadcast=False)


@op("index_add(X, Index, AddValue) -> Out", pir="index_add(x, index, value)")
def index_add(x: Tensor, index: Tensor, value: Tensor, *, axis: int = 0) -> Tensor:
    return F.index_add(x, index, axis, value)


@op(
    "sequence_mask(X, maxlen=MaxLenTensor) -> Y",
    pir="sequence_mask(x, maxlen)",
    check=lambda known: "its length depends on the data" if known.get("maxlen") == -1 else None,
)
def sequence_mask(x: Tensor, *, maxlen: int, out_dtype: DType) -> Tensor:
    if maxlen == -1:  # PIR gives it as a tensor, which `check` does not see
        raise CaptureError("its length depends on the data; export it with a maxlen")
    return F.sequence_mask(x, maxlen, out_dtype or np.int64)
