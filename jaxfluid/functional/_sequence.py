"""Fluid's operations on packed sequences: rows end to end, with each sequence's length.

Rows after the last sequence are spare. They are ignored, and are zeros in a result.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError, CaptureError
from jaxfluid.functional._arrays import array, is_float, widened
from jaxfluid.functional._indexing import checked_ids
from jaxfluid.functional._linalg import linear
from jaxfluid.functional._packed import (
    Segments,
    checked_lengths,
    end_to_end,
    padded_segments,
    rows_at,
    segments,
    where_rows,
    with_rows,
)

Packed = tuple[jax.Array, jax.Array]  # rows and lengths
POOL_TYPES = ("average", "sum", "sqrt", "max", "last", "first")


def sequence_pool(
    input: ArrayLike, lengths: ArrayLike, pool_type: str, pad_value: float = 0.0
) -> jax.Array:
    """One row for each sequence: `[rows, ...]` gives `[sequences, ...]`.

    Args:
        lengths: `[sequences]`. Rows after the last sequence are ignored.
        pool_type: `"average"`, `"sum"`, `"max"`, `"first"`, `"last"`, or `"sqrt"` for the sum
            divided by the root of the length.
        pad_value: the result for an empty sequence.

    >>> F.sequence_pool(jnp.array([1.0, 2.0, 5.0]), jnp.array([2, 0, 1]), "average").tolist()
    [1.5, 0.0, 5.0]
    """
    x, parts = _packed(input, lengths)
    kind, lengths = pool_type.lower(), parts.lengths
    if kind not in POOL_TYPES:
        raise ArgumentError(f"pool_type must be one of {POOL_TYPES}, not {pool_type!r}.")
    if kind in ("first", "last"):
        y = rows_at(x, parts.starts if kind == "first" else parts.starts + lengths - 1)
    elif kind == "max":
        y = _maxima(x, parts)
    elif kind == "sum":
        y = _sums(x, parts).astype(x.dtype)
    else:
        y = _sums(x, parts)
        counts = widened(jnp.maximum(lengths, 1)).reshape(-1, *[1] * (x.ndim - 1))
        y = y / (jnp.sqrt(counts) if kind == "sqrt" else counts)
        y = y.astype(x.dtype) if is_float(x) else y
    return where_rows(lengths > 0, y, pad_value)


def sequence_softmax(input: ArrayLike, lengths: ArrayLike) -> jax.Array:
    """The softmax over the rows of each sequence, in the shape of `input`, `[rows, ...]`."""
    given, parts = _packed(input, lengths)
    x = widened(given)
    highest = rows_at(_maxima(jax.lax.stop_gradient(x), parts), parts.sequence)
    powers = jnp.exp(where_rows(parts.real, x - highest))
    sums = where_rows(parts.real, rows_at(_sums(powers, parts), parts.sequence), 1)
    return where_rows(parts.real, powers / sums).astype(given.dtype if is_float(given) else x.dtype)


def sequence_conv(
    input: ArrayLike,
    lengths: ArrayLike,
    weight: ArrayLike,
    padding_start: int | None = None,
    padding: ArrayLike | None = None,
) -> jax.Array:
    """Convolve each sequence: `[rows, in]` with `[size * in, out]` gives `[rows, out]`.

    Args:
        padding_start: where the window starts, counted from its row; `-(size // 2)` by default.
        padding: the rows that a window sees before a sequence, and then those after it. By default
            they are zeros.
    """
    (x, parts), weight = _packed(input, lengths), jnp.asarray(weight)
    if x.ndim != 2 or weight.ndim != 2 or weight.shape[0] % x.shape[1]:
        raise ArgumentError(
            f"input must be (rows, in) and weight (size * in, out), not {x.shape} and "
            f"{weight.shape}."
        )
    size = weight.shape[0] // x.shape[1]
    start = -(size // 2) if padding_start is None else padding_start
    outside: jax.Array | int = 0
    if padding is not None:
        shifts = jnp.arange(start, start + size)[None]
        early, late = parts.position[:, None] + shifts, shifts - parts.remaining[:, None] - 1
        place = max(-start, 0) + jnp.where(early < 0, early, late)
        outside = rows_at(jnp.asarray(padding), place)
    windows = _windows(x, parts, start, size, outside).reshape(x.shape[0], weight.shape[0])
    return where_rows(parts.real, linear(windows, weight))


def row_conv(input: ArrayLike, weight: ArrayLike, lengths: ArrayLike | None = None) -> jax.Array:
    """Deep Speech 2's lookahead: each step plus those after it, weighted by `[size, width]`.

    `input` is `[batch, steps, width]`, or with `lengths` it is packed as `[rows, width]`.
    """
    x, weight = jnp.asarray(input), jnp.asarray(weight)
    if x.ndim != (3 if lengths is None else 2) or weight.shape[1:] != x.shape[-1:]:
        raise ArgumentError(
            "row_conv takes (batch, steps, width), or (rows, width) with lengths, and a weight of "
            f"(size, width), not {x.shape} and {weight.shape}."
        )
    if lengths is None:
        rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2])
        return row_conv(rows, weight, jnp.full(x.shape[0], x.shape[1])).reshape(x.shape)
    return (_windows(x, segments(lengths, x.shape[0]), 0, weight.shape[0]) * weight[None]).sum(1)


def sequence_enumerate(
    input: ArrayLike, lengths: ArrayLike, win_size: int, pad_value: int = 0
) -> jax.Array:
    """Each id of `[rows]` or `[rows, 1]` with those after it, as `[rows, win_size]`."""
    x, parts = _packed(input, lengths)
    return where_rows(parts.real, _windows(x.reshape(x.shape[0]), parts, 0, win_size, pad_value))


def sequence_reverse(x: ArrayLike, lengths: ArrayLike) -> jax.Array:
    """`x`, with the rows of each sequence in the opposite order."""
    x, parts = _packed(x, lengths)
    return rows_at(x, rows_at(parts.starts, parts.sequence) + parts.remaining, parts.real)


def sequence_expand_as(x: ArrayLike, lengths: ArrayLike, rows: int | None = None) -> jax.Array:
    """Row `i` of `x`, `lengths[i]` times over.

    `rows` is the height of the result. It is the sum of `lengths` by default, which then must not
    be traced.
    """
    x, lengths = array(x), checked_lengths(given := lengths)
    _one_each(x, lengths, "rows")
    parts = segments(lengths, _known(given, "rows").sum() if rows is None else rows)
    return rows_at(x, parts.sequence, parts.real)


def sequence_expand(
    x: ArrayLike, lengths: ArrayLike, repeats: ArrayLike, sequences: int, rows: int
) -> Packed:
    """Sequence `i`, `repeats[i]` times over, in room for so many `sequences` and `rows`."""
    x, parts = _packed(x, lengths)
    starts, lengths = (sequence_expand_as(v, repeats, sequences) for v in parts[1::-1])
    return _ranges(x, starts, segments(lengths, rows)), lengths


def sequence_pad(
    x: ArrayLike, lengths: ArrayLike, pad_value: ArrayLike = 0, maxlen: int | None = None
) -> jax.Array:
    """Packed `[rows, ...]` as `[sequences, maxlen, ...]`.

    Args:
        pad_value: what follows each sequence, as a number or as one row.
        maxlen: the longest length by default, for which `lengths` must not be traced.
    """
    x, parts = _packed(x, lengths)
    steps = _known(lengths, "maxlen").max(initial=0) if maxlen is None else maxlen
    message = f"A sequence of length {{}} does not fit in {steps} steps."
    failed = _faults.check(parts.lengths > steps, message, parts.lengths)
    position = jnp.arange(steps)[None]
    real = position < jnp.where(failed, 0, parts.lengths)[:, None]
    filler = jnp.asarray(pad_value)
    filler = filler.reshape(() if filler.size == 1 else x.shape[1:])
    return where_rows(real, rows_at(x, parts.starts[:, None] + position), filler)


def sequence_unpad(x: ArrayLike, lengths: ArrayLike, rows: int | None = None) -> jax.Array:
    """The first `lengths[i]` steps of each `x[i]`, packed: `[batch, steps, ...]` to `[rows, ...]`.

    `rows` is the sum of `lengths` by default, which then must not be traced.
    """
    x = array(x)
    if x.ndim < 2:
        raise ArgumentError(f"x must have the axes batch and steps, but its shape is {x.shape}.")
    parts = padded_segments(lengths, *x.shape[:2])
    packed = segments(parts.lengths, _known(lengths, "rows").sum() if rows is None else rows)
    return _ranges(x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), parts.starts, packed)


def sequence_slice(
    input: ArrayLike, lengths: ArrayLike, offset: ArrayLike, length: ArrayLike
) -> Packed:
    """`length[i]` rows of sequence `i`, from `offset[i]`. The array keeps its height."""
    x, parts = _packed(input, lengths)
    offset, length = checked_lengths(offset, "offset"), checked_lengths(length, "length")
    _one_each(offset, parts.lengths, "offsets")
    _one_each(length, parts.lengths, "slices")
    message = "A slice ends at {}, past the end of its sequence."
    failed = _faults.check(offset + length > parts.lengths, message, offset + length)
    length = jnp.where(failed, 0, length)
    return _ranges(x, parts.starts + offset, end_to_end(length, x.shape[0])), length


def sequence_concat(input: Sequence[ArrayLike], lengths: Sequence[ArrayLike]) -> Packed:
    """Sequence `i` of the result is sequence `i` of each input in turn."""
    arrays, each = zip(*map(_packed, input, lengths), strict=True)
    heights = [x.shape[0] for x in arrays]
    starts = jnp.stack([parts.starts + sum(heights[:i]) for i, parts in enumerate(each)], 1)
    pieces = jnp.stack([parts.lengths for parts in each], 1)
    joined = end_to_end(pieces.ravel(), sum(heights))
    return _ranges(jnp.concatenate(arrays), starts.ravel(), joined), pieces.sum(1, jnp.int32)


def sequence_reshape(input: ArrayLike, lengths: ArrayLike, new_dim: int) -> Packed:
    """The same numbers in rows of `new_dim`, which each sequence must fill."""
    x, parts = _packed(input, lengths)
    sizes, rows = parts.lengths * math.prod(x.shape[1:]), -(-x.size // new_dim)
    message = f"A sequence of {{}} numbers does not fill rows of {new_dim}."
    sizes = jnp.where(_faults.check(sizes % new_dim != 0, message, sizes), 0, sizes)
    flat = with_rows(where_rows(parts.real, x).ravel(), rows * new_dim)
    return flat.reshape(rows, new_dim), sizes // new_dim


def sequence_scatter(
    input: ArrayLike, index: ArrayLike, updates: ArrayLike, lengths: ArrayLike
) -> jax.Array:
    """Adds sequence `i` of `updates` to row `i` of `input`, at the columns in `index`."""
    x, (index, parts) = jnp.asarray(input), _packed(index, lengths)
    _one_each(x, parts.lengths, "rows")
    flat = x.reshape(x.shape[0], math.prod(x.shape[1:]))
    columns = checked_ids(where_rows(parts.real, index.ravel()), flat.shape[1], "index")
    return flat.at[parts.ids, columns].add(jnp.ravel(updates), mode="drop").reshape(x.shape)


def sequence_erase(input: ArrayLike, lengths: ArrayLike, tokens: Sequence[int]) -> Packed:
    """The sequences of ids without `tokens`. The array keeps its height."""
    x, parts = _packed(input, lengths)
    erased = (x.reshape(x.shape[0], 1) == jnp.asarray(tokens, x.dtype)[None]).any(1)
    return _kept(x, parts, ~erased)


def ctc_align(
    input: ArrayLike, lengths: ArrayLike, blank: int = 0, merge_repeated: bool = True
) -> Packed:
    """The sequences of ids with runs merged, and then without `blank`, at the same height."""
    x, parts = _packed(input, lengths)
    ids = x.reshape(x.shape[0])
    repeated = (ids == jnp.roll(ids, 1)) & (parts.position > 0) & merge_repeated
    return _kept(x, parts, (ids != blank) & ~repeated)


def im2sequence(
    input: ArrayLike,
    filter_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    sizes: ArrayLike | None = None,
) -> Packed:
    """Each image of `[batch, channels, height, width]` as a sequence of its flattened patches.

    Args:
        padding: top, left, bottom and right.
        sizes: `[batch, 2]`, the height and width of the part of each image that counts.
    """
    x = jnp.asarray(input)
    x = jnp.pad(x, [(0, 0), (0, 0), *((padding[a], padding[a + 2]) for a in (0, 1))])
    down, across = ((x.shape[2 + a] - filter_size[a]) // stride[a] + 1 for a in (0, 1))
    taps = [
        x[:, :, i :: stride[0], j :: stride[1]][:, :, :down, :across]
        for i in range(filter_size[0])
        for j in range(filter_size[1])
    ]
    rows = jnp.moveaxis(jnp.stack(taps, -1), 1, 3)
    rows = rows.reshape(x.shape[0] * down * across, x.shape[1] * len(taps))
    if sizes is None:
        return rows, jnp.full(x.shape[0], down * across, jnp.int32)
    real = jnp.asarray(sizes, jnp.int32).T
    high, wide = (
        jnp.maximum((real[a] + padding[a] + padding[a + 2] - filter_size[a]) // stride[a] + 1, 0)
        for a in (0, 1)
    )
    failed = _faults.check((high > down) | (wide > across), "An image's size exceeds the array's.")
    parts = end_to_end(jnp.where(failed, 0, high * wide), rows.shape[0])
    line, column = jnp.divmod(parts.position, rows_at(jnp.maximum(wide, 1), parts.sequence))
    return rows_at(
        rows, (parts.sequence * down + line) * across + column, parts.real
    ), parts.lengths


def _packed(x: ArrayLike, lengths: ArrayLike) -> tuple[jax.Array, Segments]:
    x = array(x)
    if x.ndim == 0:
        raise ArgumentError("Packed sequences need an axis of rows, but this is a scalar.")
    return x, segments(lengths, x.shape[0])


def _known(lengths: ArrayLike, argument: str) -> np.ndarray:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(lengths)):
        raise CaptureError(f"The shape of the result depends on traced lengths. Give {argument}=.")
    return np.asarray(lengths, np.int64)


def _one_each(x: jax.Array, lengths: jax.Array, what: str) -> None:
    if x.shape[:1] != lengths.shape:
        raise ArgumentError(f"{lengths.shape[0]} sequences need as many {what}, not {x.shape}.")


def _sums(x: jax.Array, parts: Segments) -> jax.Array:
    x = widened(x) if is_float(x) else x
    return jax.ops.segment_sum(x, parts.ids, parts.lengths.shape[0])


@jax.custom_jvp
def _maxima(x: jax.Array, parts: Segments) -> jax.Array:
    return jax.ops.segment_max(x, parts.ids, parts.lengths.shape[0])


@_maxima.defjvp
def _maxima_jvp(
    primals: tuple[jax.Array, Segments], tangents: tuple[jax.Array, Segments]
) -> Packed:
    """Of equal rows the first gets the whole gradient, as in Paddle."""
    x, parts = primals
    y, rows = _maxima(x, parts), x.shape[0]
    if rows == 0 or not is_float(x):
        return y, jnp.zeros_like(tangents[0], shape=y.shape)
    index = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0)
    index = jnp.where(x == rows_at(y, parts.sequence), index, rows)
    first = jax.ops.segment_min(index, parts.ids, y.shape[0])
    return y, jnp.take_along_axis(tangents[0], first, 0, mode="fill", fill_value=0)


def _windows(
    x: jax.Array, parts: Segments, start: int, size: int, outside: ArrayLike = 0
) -> jax.Array:
    """`[rows, size, ...]`, with `outside` where a window leaves its sequence."""
    shifts = jnp.arange(start, start + size)[None]
    inside = (shifts >= -parts.position[:, None]) & (shifts <= parts.remaining[:, None])
    windows = rows_at(x, jnp.arange(x.shape[0])[:, None] + shifts)
    return where_rows(inside & parts.real[:, None], windows, outside)


def _ranges(x: jax.Array, starts: jax.Array, result: Segments) -> jax.Array:
    """The sequences of `result`, each read from its place in `starts`."""
    return rows_at(x, rows_at(starts, result.sequence) + result.position, result.real)


def _kept(x: jax.Array, parts: Segments, keep: jax.Array) -> Packed:
    keep &= parts.real
    places = jnp.where(keep, jnp.cumsum(keep) - 1, x.shape[0])
    return jnp.zeros_like(x).at[places].set(x, mode="drop"), _sums(keep.astype(jnp.int32), parts)
