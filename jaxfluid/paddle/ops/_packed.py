"""Fluid's ops on packed sequences (LoD)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults
from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError
from jaxfluid.paddle._padded import Padded, Unbounded
from jaxfluid.paddle.ops._common import Ints, Tensor
from jaxfluid.paddle.ops._table import op

_RUNTIME_SHAPE = "@ALL_KERNELS_MUST_COMPUTE_RUNTIME_SHAPE@"


def level(x: Padded, nested: bool = False) -> Padded:
    """The lengths of the sequences of `x`; if it may be `nested`, of the innermost ones."""
    if not x.lod:
        raise ArgumentError("it needs packed sequences, as a LoDTensor or a list of arrays")
    if len(x.lod) > 1 and not nested:
        raise ArgumentError(f"it takes one level of sequences, but got {len(x.lod)}")
    return x.lod[-1]


def matched(x: Padded, other: Padded, what: str, of: str = "sequences") -> jax.Array:
    """The data of `x`, which has a row for each of `other`, at the height of that."""
    if x.count is not other.count:
        message = f"The number of {what}, {{}}, is not that of the {of}."
        _faults.check(x.count != other.count, message, x.count)
    return F.with_rows(x.data, other.data.shape[0])


def like(x: Padded, data: jax.Array) -> Padded:
    """`data`, in the sequences of `x`."""
    return Padded.rows(data, x.count, x.lod)


def _resized(x: Padded, data: jax.Array, lengths: jax.Array) -> Padded:
    """As many sequences as `x` has, with new lengths."""
    inner = Padded.rows(lengths, x.lod[-1].count)
    return Padded.rows(data, lengths.sum(dtype=jnp.int32), (*x.lod[:-1], inner))


@op("lod_reset(X, Y) -> Out", padded="x y", selects=True)
def lod_reset(
    x: Padded, y: Padded | None = None, *, target_lod: Ints | None = None, append: bool = False
) -> Padded:
    """`y` gives its own sequences, or else holds their offsets, as `target_lod` does."""
    if y is not None and y.lod:
        matched(x, y, "rows", "rows whose sequences they take")
        return Padded(x.data, x.sizes, y.lod)
    if y is None:
        y = Padded.rows(jnp.asarray(target_lod or [], jnp.int32), len(target_lod or []))
    offsets = y.data.ravel().astype(jnp.int32)
    if offsets.shape[0] < 2:
        raise ArgumentError("it needs at least two offsets")
    count = (y.count if y.data.ndim == 1 else y.mask.sum(dtype=jnp.int32)) - 1
    lengths = jnp.where(jnp.arange(offsets.shape[0] - 1) < count, jnp.diff(offsets), 0)
    is_wrong = (offsets[0] != 0) | (lengths < 0).any() | (lengths.sum() != x.count)
    message = "The offsets must rise from 0 to the number of rows, {}."
    lengths = jnp.where(_faults.check(is_wrong, message, x.count), 0, lengths)
    return Padded(x.data, x.sizes, (*(x.lod if append else ()), Padded.rows(lengths, count)))


@op("sequence_expand(X, Y) -> Out", padded="x y", selects=True)
def sequence_expand(
    x: Padded, y: Padded, *, ref_level: int = -1, bound: int | None = None
) -> Padded:
    """Repeats each sequence of `x`, or else each row, by the lengths of a level of `y`."""
    level(y, nested=True)
    if not -1 <= ref_level < len(y.lod):
        raise ArgumentError(f"there is no level {ref_level} among {len(y.lod)}")
    repeats, copies = (*y.lod, y)[ref_level % len(y.lod) :][:2]
    room = copies.data.shape[0]
    if not x.lod:
        data = F.sequence_expand_as(matched(x, repeats, "rows"), repeats.data, room)
        return Padded.rows(data, copies.count)
    lengths = matched(level(x), repeats, "sequences to repeat", "repeats")
    total = (lengths * repeats.data).sum(dtype=jnp.int32)
    if bound is None:
        raise Unbounded(total, room * x.data.shape[0])
    data, lengths = F.sequence_expand(x.data, lengths, repeats.data, room, bound)
    return Padded.rows(data, total, (Padded.rows(lengths, copies.count),))


@op("sequence_expand_as(X, Y) -> Out", padded="x y", selects=True)
def sequence_expand_as(x: Padded, y: Padded) -> Padded:
    rows = matched(x, level(y), "rows")
    return like(y, F.sequence_expand_as(rows, level(y).data, y.data.shape[0]))


@op(
    "sequence_pool(X) -> Out",
    padded="x",
    only={"pooltype": ["AVERAGE", "SUM", "SQRT", "MAX", "LAST", "FIRST"]},
)
def sequence_pool(x: Padded, *, pooltype: str = "AVERAGE", pad_value: float = 0.0) -> Padded:
    lengths = level(x, nested=True)
    pooled = F.sequence_pool(x.data, lengths.data, pooltype, pad_value)
    return Padded(pooled, (lengths.count, *x.sizes[1:]), x.lod[:-1])


@op("sequence_softmax(X) -> Out", padded="x", ignore="data_format")
def sequence_softmax(x: Padded) -> Padded:
    return like(x, F.sequence_softmax(x.data, level(x, nested=True).data))


@op(
    "sequence_conv(X, Filter, PaddingData) -> Out",
    padded="x",
    rename={"contextStart": "start", "contextLength": "size", "paddingTrainable": "is_trained"},
    only={"contextStride": [1]},
)
def sequence_conv(
    x: Padded,
    weight: Tensor,
    padding: Tensor = None,
    *,
    size: int,
    start: int = 0,
    is_trained: bool = False,
) -> Padded:
    if x.data.shape[-1] * size != weight.shape[0]:
        raise ArgumentError(f"the filter does not fit a window of {size} rows")
    padding = padding if is_trained else None
    return like(x, F.sequence_conv(x.data, level(x).data, weight, start, padding))


@op("row_conv(X, Filter) -> Out", padded="x")
def row_conv(x: Padded, weight: Tensor) -> Padded:
    return Padded(F.row_conv(x.data, weight, level(x).data if x.lod else None), x.sizes, x.lod)


@op("sequence_reverse(X) -> Y", padded="x", selects=True)
def sequence_reverse(x: Padded) -> Padded:
    return Padded(F.sequence_reverse(x.data, level(x).data), x.sizes, x.lod)


@op("sequence_enumerate(X) -> Out", padded="x", selects=True, ignore=_RUNTIME_SHAPE)
def sequence_enumerate(x: Padded, *, win_size: int, pad_value: int = 0) -> Padded:
    return like(x, F.sequence_enumerate(x.data, level(x).data, win_size, pad_value))


@op("sequence_concat(X*) -> Out", padded="xs", selects=True)
def sequence_concat(xs: list[Padded]) -> Padded:
    lengths = [matched(level(x), level(xs[0]), "sequences", "first input's") for x in xs]
    return _resized(xs[0], *F.sequence_concat([x.data for x in xs], lengths))


@op("sequence_pad(X, PadValue) -> Out, Length", padded="x", selects=True)
def sequence_pad(
    x: Padded, value: Tensor, *, padded_length: int = -1, bound: int | None = None
) -> tuple[Padded, Padded]:
    lengths = level(x)
    steps: Any = padded_length
    if padded_length == -1:
        steps = lengths.data.max(initial=0)
        if bound is None:
            raise Unbounded(steps, x.data.shape[0])
    data = F.sequence_pad(x.data, lengths.data, value, bound if padded_length == -1 else steps)
    return Padded(data, (lengths.count, steps, *x.sizes[1:])), lengths


@op("sequence_unpad(X, Length) -> Out", padded="x length", selects=True)
def sequence_unpad(x: Padded, length: Padded) -> Padded:
    lengths, (batch, steps) = steps_of(x, length), x.data.shape[:2]
    rows = F.sequence_unpad(x.data, lengths, batch * steps)
    lod = (Padded.rows(lengths, x.count),)
    return Padded.rows(rows[:, None] if rows.ndim == 1 else rows, lengths.sum(dtype=jnp.int32), lod)


def steps_of(x: Padded, length: Padded) -> jax.Array:
    """The vector of lengths for `x`, which is `[batch, steps, ...]`."""
    lengths = matched(length, x, "lengths").ravel().astype(jnp.int32)
    message = "A sequence has the length {}, which is more than there are steps."
    return jnp.where(_faults.check(lengths > x.sizes[1], message, lengths), 0, lengths)


@op("sequence_reshape(X) -> Out", padded="x", selects=True)
def sequence_reshape(x: Padded, *, new_dim: int) -> Padded:
    return _resized(x, *F.sequence_reshape(x.data, level(x).data, new_dim))


@op("sequence_slice(X, Offset, Length) -> Out", padded="x offset length", selects=True)
def sequence_slice(x: Padded, offset: Padded, length: Padded) -> Padded:
    cuts = matched(offset, level(x), "offsets"), matched(length, level(x), "lengths")
    return _resized(x, *F.sequence_slice(x.data, level(x).data, *cuts))


@op("sequence_scatter(X, Ids, Updates) -> Out", padded="x ids updates")
def sequence_scatter(x: Padded, ids: Padded, updates: Padded) -> Padded:
    lengths = matched(level(ids), x, "sequences", "rows")
    added = matched(updates, ids, "updates", "ids")
    return Padded(F.sequence_scatter(x.data, ids.data, added, lengths), x.sizes)


@op("sequence_erase(X) -> Out", padded="x", selects=True)
def sequence_erase(x: Padded, *, tokens: Ints) -> Padded:
    return _resized(x, *F.sequence_erase(x.data, level(x, nested=True).data, tokens))


@op("ctc_align(Input, InputLength) -> Output, OutputLength", padded="x length", selects=True)
def ctc_align(
    x: Padded,
    length: Padded | None = None,
    *,
    blank: int = 0,
    merge_repeated: bool = True,
    padding_value: int = 0,
) -> tuple[Padded, Padded]:
    if x.lod or length is None:
        y = _resized(x, *F.ctc_align(x.data, level(x).data, blank, merge_repeated))
        # Where nothing is left of any sequence, Paddle gives one row with -1.
        ids = jnp.where(y.count == 0, -1, F.with_rows(y.data, max(y.data.shape[0], 1)))
        return Padded.rows(ids.reshape(-1, 1), jnp.maximum(y.count, 1), y.lod), y.lod[0]
    lengths, (batch, steps) = steps_of(x, length), x.data.shape[:2]
    ids = F.sequence_unpad(x.data, lengths, batch * steps)
    ids, lengths = F.ctc_align(ids, lengths, blank, merge_repeated)
    padded = F.sequence_pad(ids, lengths, padding_value, steps)
    return Padded(padded, x.sizes), Padded.rows(lengths[:, None], x.count)


@op("im2sequence(X, Y) -> Out", padded="")
def im2sequence(
    x: Tensor,
    sizes: Tensor = None,
    *,
    kernels: Ints,
    strides: Ints,
    paddings: Ints,
    out_stride: Ints | None = None,
) -> Padded:
    """`sizes` are those of the images before a network shrank them by `out_stride`."""
    if sizes is not None:
        sizes = -(-sizes.astype(jnp.int32) // np.array([out_stride or [1, 1]], np.int32))
    is_cut = sizes is not None and x.shape[0] > 1  # Paddle takes a single image whole
    rows, lengths = F.im2sequence(x, kernels, strides, paddings, sizes if is_cut else None)
    count = lengths.sum(dtype=jnp.int32) if is_cut else rows.shape[0]
    return Padded.rows(rows, count, (Padded.rows(lengths, x.shape[0]),))


@op("hash(X) -> Out", ignore=_RUNTIME_SHAPE)
def hash_ids(x: Tensor, *, num_hash: int = 1, mod_by: int = 100000) -> Tensor:
    with jax.enable_x64():
        return F.hash_rows(x, mod_by, num_hash)
