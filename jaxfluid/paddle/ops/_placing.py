"""Diagonals, crops, fills and series."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid import functional as F
from jaxfluid.paddle._values import astype, host_sizes, is_symbolic, on_device
from jaxfluid.paddle.ops._common import DType, Ints, Tensor, bind, selecting, unary
from jaxfluid.paddle.ops._constants import assign, full_like
from jaxfluid.paddle.ops._table import OpContext, op

bind(F.diag_embed, "diag_embed(Input) -> Out", "diag_embed(input)", selects=True)
bind(F.fill_diagonal, "fill_diagonal", defaults={"value": 0.0})
bind(
    F.fill_diagonal_tensor,
    "fill_diagonal_tensor(X, Y) -> Out",
    "fill_diagonal_tensor(x, y)",
    selects=True,
)
selecting("diag(Diagonal) -> Out")(lambda x: jnp.diag(x))
bind(F.multiplex, "multiplex(X*, Ids) -> Out", "multiplex(inputs, index)", selects=True)
bind(F.shard_index, "shard_index(X) -> Out", "shard_index(input)")
op("fill_any(X) -> Out", pir="fill(x, value)", traced="value")(full_like)
unary("memcpy|memcpy_d2h|memcpy_h2d", ignore="dst_place_type", selects=True)(assign)


@selecting("crop(X, Y, offsets=Offsets) -> Out", traced="offsets")
@selecting(
    "crop_tensor(X, shape=ShapeTensor|Shape, offsets=OffsetsTensor|Offsets) -> Out",
    pir="crop(x, shape, offsets)",
    traced="offsets",
)
def crop(
    x: Tensor, like: Tensor = None, *, shape: Ints | None = None, offsets: Ints | None = None
) -> Tensor:
    return F.crop(x, shape if like is None else like.shape, offsets)


@unary("is_empty")
def is_empty(x: Tensor, *, xp: Any) -> Tensor:
    size = host_sizes(math.prod(x.shape))
    return (on_device(size) if is_symbolic(size) else size) == 0


@op(
    "tril_indices|triu_indices() -> out",
    pir="tril_indices|triu_indices()",
    rename={"row": "rows", "col": "cols"},
)
def triangle_indices(
    *, ctx: OpContext, xp: Any, rows: int, cols: int, offset: int = 0, dtype: DType = None
) -> Tensor:
    return np.array(getattr(np, ctx.type)(rows, offset, cols), dtype or np.int64)


@op("logspace(Start, Stop, count=Num, Base) -> Out", pir="logspace(start, stop, count, base)")
def logspace(
    start: Tensor, stop: Tensor, base: Tensor, *, xp: Any, count: int, dtype: np.dtype
) -> Tensor:
    start, stop, base = (astype(x, dtype).reshape(()) for x in (start, stop, base))
    return astype(base ** xp.linspace(start, stop, count), dtype)


@op(pir="range_v2(start, end, step)")
def closed_range(*, xp: Any, start: float, end: float, step: float, dtype: np.dtype) -> Tensor:
    """Unlike `arange`, it may end on `end`."""
    if not all(isinstance(value, int | float) for value in (start, end, step)):  # symbolic
        return astype(start + step * jnp.arange((end - start) // step + 1), dtype)
    first, last, stride = np.array([start, end, step], dtype if dtype.itemsize > 2 else "float32")
    if stride == 0 or (last - first) * np.sign(stride) < 0:
        raise ValueError(f"steps of {step} do not lead from {start} to {end}")
    span = last - first
    terms = np.full(int(span // stride if dtype.kind in "iu" else span / stride) + 1, stride)
    terms[0] = first
    return terms.cumsum().astype(dtype)
