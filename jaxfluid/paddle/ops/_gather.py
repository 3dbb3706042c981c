"""Reading and writing at positions that a tensor gives.

As in Paddle, a position from `-size` to -1 counts from the end, but a negative id is out of range.
What is out of range is a fault.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults
from jaxfluid import functional as F
from jaxfluid.errors import CaptureError
from jaxfluid.functional import checked_ids, is_static
from jaxfluid.paddle._values import astype, checked_index
from jaxfluid.paddle.ops._common import DType, Tensor, selecting
from jaxfluid.paddle.ops._table import op

_FOR_SERVERS = """
    is_sparse sparse is_distributed remote_prefetch trainer_id height_sections epmap table_names
    grad_inplace slot entry entry_config table_class
"""
_REDUCTIONS = {"assign": "set", "add": "add", "mul": "multiply", "multiply": "multiply"}


def _places(x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Checked indices for the first axes of `x`."""
    if any(index.dtype == bool for index in indices):
        raise CaptureError(
            "a mask among its indices selects a number of rows that depends on the data"
        )
    return tuple(map(checked_index, indices, x.shape))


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
    ids = x if allow_out_of_range else checked_ids(x, depth)
    return jax.nn.one_hot(ids, depth, dtype=dtype or np.float32)


@op("one_hot(X, depth=depth_tensor) -> Out")
def fluid_one_hot(
    x: Tensor, *, depth: int, dtype: DType = None, allow_out_of_range: bool = False
) -> Tensor:
    return one_hot(x.squeeze(-1), depth=depth, dtype=dtype, allow_out_of_range=allow_out_of_range)


@selecting("index_select(X, Index) -> Out", pir="index_select(x, index)", rename={"dim": "axis"})
@selecting("gather(X, Index, axis=Axis) -> Out", pir="gather(x, index, axis)", ignore="overwrite")
def gather(x: Tensor, index: Tensor, *, xp: Any, axis: int = 0) -> Tensor:
    index = checked_index(index.ravel() if index.ndim else index, x.shape[axis])
    if xp is np:
        return x[(*[slice(None)] * (axis % x.ndim), index, ...)]
    return jnp.take(x, index, axis, mode="fill")


@selecting("gather_nd(X, Index) -> Out", pir="gather_nd(x, index)")
def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    return x.at[_places(x, jnp.unstack(index, axis=-1))].get(mode="fill")


@selecting("index_sample(X, Index) -> Out", pir="index_sample(x, index)")
@selecting(
    "take_along_axis(Input, Index) -> Result",
    pir="take_along_axis(x, index)",
    rename={"Axis": "axis"},
)
def take_along_axis(x: Tensor, index: Tensor, *, axis: int = 1) -> Tensor:
    return x.at[_along(x, index, axis)].get(mode="fill")


def _along(x: Tensor, index: Tensor, axis: int) -> tuple[Tensor, ...]:
    others = (a for a in range(x.ndim) if a != axis % x.ndim)
    if any(is_static([index.shape[a], x.shape[a]]) and index.shape[a] > x.shape[a] for a in others):
        raise ValueError(f"its index is larger than its input along another axis than {axis}")
    places = list(jnp.indices(index.shape, sparse=True))
    places[axis] = checked_index(index, x.shape[axis])
    return tuple(places)


@op(
    "put_along_axis(Input, Index, Value) -> Result",
    pir="put_along_axis(x, index, value)",
    rename={"Axis": "axis", "Reduce": "reduce", "Include_self": "include_self"},
    only={"reduce": _REDUCTIONS, "include_self": [True]},
)
def put_along_axis(
    x: Tensor, index: Tensor, value: Tensor, *, axis: int, reduce: str = "assign"
) -> Tensor:
    value = value[tuple(map(slice, index.shape))] if value.ndim == index.ndim else value
    return getattr(x.at[_along(x, index, axis)], _REDUCTIONS[reduce])(value)


@op("scatter(X, Ids, Updates) -> Out", pir="scatter(x, index, updates)")
def scatter(x: Tensor, index: Tensor, updates: Tensor, *, overwrite: bool = True) -> Tensor:
    index = checked_index(index.ravel(), x.shape[0])
    updates = updates.reshape(-1, *x.shape[1:])[: index.size]
    if overwrite:  # the last of equal positions wins, an order that XLA's scatter leaves open
        order = jnp.arange(index.size)
        last = jnp.zeros(x.shape[0], order.dtype).at[index].max(order)
        return x.at[jnp.where(last[index] == order, index, x.shape[0])].set(updates, mode="drop")
    return x.at[index].set(0).at[index].add(updates)


@op("scatter_nd_add(X, Index, Updates) -> Out", pir="scatter_nd_add(x, index, updates)")
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return index_put(x, list(jnp.unstack(index, axis=-1)), updates, accumulate=True)


@op("index_put(x, indices*, value) -> out", pir="index_put(x, indices, value)")
def index_put(
    x: Tensor, indices: list[Tensor], value: Tensor, *, accumulate: bool = False
) -> Tensor:
    if indices[0].dtype == bool and len(indices) == 1:
        return _put_by_mask(x, indices[0], value, accumulate)
    place = x.at[_places(x, indices)]
    return place.add(value) if accumulate else place.set(value)


def _put_by_mask(x: Tensor, mask: Tensor, value: Tensor, accumulate: bool) -> Tensor:
    """`x[mask] = value`, where `value` is for all the chosen rows or has one for each."""
    if value.ndim > x.ndim - mask.ndim and len(value) > 1:
        message = f"The mask chooses {{}} rows, but there are {len(value)} values."
        _faults.check(mask.sum() != len(value), message, mask.sum())
        value = value[mask.cumsum().reshape(mask.shape) - 1]
    chosen = jnp.expand_dims(mask, range(mask.ndim, x.ndim))
    y = jnp.where(chosen, x + value if accumulate else value, x)
    return y.astype(x.dtype).reshape(x.shape)


@op("index_add(X, Index, AddValue) -> Out", pir="index_add(x, index, value)")
def index_add(x: Tensor, index: Tensor, value: Tensor, *, axis: int = 0) -> Tensor:
    y = index_put(x.swapaxes(0, axis), [index], value.swapaxes(0, axis), accumulate=True)
    return y.swapaxes(0, axis)


@op(
    "sequence_mask(X, maxlen=MaxLenTensor) -> Y",
    pir="sequence_mask(x, maxlen)",
    check=lambda known: "its length depends on the data" if known.get("maxlen") == -1 else None,
)
def sequence_mask(x: Tensor, *, maxlen: int, out_dtype: DType) -> Tensor:
    if maxlen == -1:  # PIR gives it as a tensor, which `check` does not see
        raise CaptureError("its length depends on the data; export it with a maxlen")
    return astype(
        jax.lax.broadcasted_iota(x.dtype, (*x.shape, maxlen), x.ndim) < x[..., None], out_dtype
    )
