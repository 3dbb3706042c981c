"""Rules that read or write at computed positions.

An index out of range is an error in ONNX, and a negative one counts from the end. XLA clamps, fills
or drops instead, so every index is brought into range here first.

Gather and scatter both see their operand as a table. The axes that an index addresses are merged
into its rows, and those that are taken whole follow.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxfluid.export.onnx._graph import Graph, Unsupported, Value
from jaxfluid.export.onnx._lower import Out, rule
from jaxfluid.export.onnx._shapes import (
    expand,
    pad,
    positions,
    reshape,
    sliced,
    spread,
    transpose,
    untranspose,
)
from jaxfluid.export.onnx._sizes import Size


@dataclasses.dataclass(frozen=True)
class _Rows:
    """The rows of an operand that some windows cover.

    Attributes:
        table: The operand, as `[rows, *whole axes]`.
        order: The operand's axes, as the table has them.
        rows: int64 `[*batch, *the windows' addressed axes]`, in range.
        inside: Whether each window was in range. It broadcasts to `rows`.
        axes: The operand's axis for each one of `table[rows]` after the batch.
    """

    table: Value
    order: list[int]
    rows: Value
    inside: Value
    axes: list[int]

    @property
    def shape(self) -> tuple[Size, ...]:
        return (*self.rows.shape, *self.table.shape[1:])

    def layout(self, window_axes: Sequence[int]) -> list[int]:
        """Where each axis of `table[rows]` is in an array that has its windows at `window_axes`."""
        places = dict(zip(sorted(self.axes), window_axes, strict=True))
        batch = [axis for axis in range(len(self.shape)) if axis not in window_axes]
        return [*batch, *(places[axis] for axis in self.axes)]


def _clamped(start: Value, last: Size) -> Value:
    g = start.graph
    return g.minimum(g.maximum(start.cast(np.int64), 0), g.size(last))


def _find_rows(
    x: Value, batch: Sequence[Size], starts: Mapping[int, Value], window: Mapping[int, Size]
) -> _Rows:
    """The windows of `x` at `starts`, which have the rank of `batch` and broadcast to it.

    Both mappings are by axis. An axis has no start if it is 0, and no window if it is collapsed.
    """
    g = x.graph
    if not x.ndim:
        raise Unsupported("of a scalar")
    whole = [a for a in window if a not in starts and window[a] == x.shape[a]]
    whole = whole[len(whole) == x.ndim :]
    addressed = [a for a in range(x.ndim) if a not in whole]
    partial = [a for a in addressed if a in window]
    rank, rows, inside = len(batch) + len(partial), None, None
    for axis in addressed:
        place = g.size(0)
        if axis in starts:
            start = spread(starts[axis].cast(np.int64), range(len(batch)), rank)
            place = _clamped(start, x.shape[axis] - window.get(axis, 1))
            inside = place.equals(start) if inside is None else inside & place.equals(start)
        if axis in partial:
            place += positions(g, window[axis], len(batch) + partial.index(axis), rank)
        rows = place if rows is None else rows * g.size(x.shape[axis]) + place
    assert rows is not None
    order, shape = [*addressed, *whole], [*batch, *(window[a] for a in partial)]
    height = math.prod(x.shape[a] for a in addressed)
    table = reshape(transpose(x, order), [height, *(x.shape[a] for a in whole)])
    inside = g.constant(True) if inside is None else inside
    return _Rows(table, order, expand(rows.shaped(()), shape), inside, [*partial, *whole])


def _starts(
    indices: Value, axes: Sequence[int], batch_axes: Sequence[int], paired: Sequence[int]
) -> dict[int, Value]:
    """The start on each of `axes`, and on the `batch_axes` that go with `paired` of the indices."""
    g, batch = indices.graph, indices.shape[:-1]
    starts = {
        axis: g.op("Gather", indices, g.size(i), axis=len(batch)).shaped(batch)
        for i, axis in enumerate(axes)
    }
    for axis, other in zip(batch_axes, paired, strict=True):
        starts[axis] = positions(g, batch[other], other, len(batch))
    return starts


@rule("gather")
def _gather(g: Graph, out: Out, x: Value, indices: Value, **params: Any) -> Value:
    numbers = params["dimension_numbers"]
    batched = numbers.operand_batching_dims
    starts = _starts(indices, numbers.start_index_map, batched, numbers.start_indices_batching_dims)
    dropped = (*numbers.collapsed_slice_dims, *batched)
    window = {a: size for a, size in enumerate(params["slice_sizes"]) if a not in dropped}
    found = _find_rows(x, indices.shape[:-1], starts, window)
    y = g.op("Gather", found.table, found.rows)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        inside = expand(found.inside, found.rows.shape)
        inside = spread(inside, range(inside.ndim), out.ndim)
        y = g.where(inside, y, params["fill_value"])
    return untranspose(y.shaped(found.shape), found.layout(numbers.offset_dims))


def _write(x: Value, found: _Rows, updates: Value, reduction: str, *, drops: bool) -> Value:
    """`x` with `updates`, which are laid out as `table[rows]`."""
    g, (height, *whole) = x.graph, found.table.shape
    count, width = math.prod(found.rows.shape), math.prod(whole)
    table, rows = reshape(found.table, [height, width]), found.rows
    if drops:  # into a spare row
        table = pad(table, 0, [(0, 1), (0, 0)])
        rows = g.where(found.inside, rows, g.size(height))
    rows = expand(reshape(rows, [count, 1]), [count, width])
    own, (wide, updates) = g.widened(table, reshape(updates, [count, width]))
    # Not ScatterND, whose threads race in onnxruntime where an index repeats.
    y = g.op("ScatterElements", wide, rows, updates, reduction=reduction).cast(own)
    y = sliced(y.shaped(table.shape), [0, 0], [height, width]).shaped([height, width])
    return untranspose(reshape(y, [x.shape[axis] for axis in found.order]), found.order)


def _scatter(
    reduction: str, g: Graph, out: Out, x: Value, indices: Value, updates: Value, **params: Any
) -> Value:
    if reduction == "none" and params["update_jaxpr"] is not None:
        raise Unsupported("with a function to apply")
    numbers = params["dimension_numbers"]
    batched, paired = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    starts = _starts(indices, numbers.scatter_dims_to_operand_dims, batched, paired)
    kept = [a for a in range(x.ndim) if a not in (*numbers.inserted_window_dims, *batched)]
    window = dict(zip(kept, (updates.shape[a] for a in numbers.update_window_dims), strict=True))
    found = _find_rows(x, indices.shape[:-1], starts, window)
    updates = transpose(updates, found.layout(numbers.update_window_dims))
    if reduction == "sub":
        reduction, updates = "add", (-updates).shaped(updates.shape)
    drops = params["mode"] != lax.GatherScatterMode.CLIP
    y = _write(x, found, updates, reduction, drops=drops)
    if x.is_float and reduction in ("max", "min"):  # which may pass over a NaN
        marks, new = (v.is_nan().shaped(v.shape) for v in (found.table, updates))
        nans = _write(x, dataclasses.replace(found, table=marks), new, "max", drops=drops)
        return g.where(nans, math.nan, y)
    return y


rule("scatter")(functools.partial(_scatter, "none"))
for _name in ("add", "sub", "mul", "max", "min"):
    rule(f"scatter-{_name}", f"scatter_{_name}")(functools.partial(_scatter, _name))


@rule("dynamic_slice")
def _dynamic_slice(g: Graph, out: Out, x: Value, *indices: Value, **_: Any) -> Value:
    starts, stops = list[Any](), list[Any]()
    for index, size, length in zip(indices, x.shape, out.shape, strict=True):
        starts.append(0 if size == length else _clamped(index, size - length))
        stops.append(size if size == length else starts[-1] + g.size(length))
    return sliced(x, starts, stops)


@rule("dynamic_update_slice")
def _dynamic_update_slice(g: Graph, out: Out, x: Value, update: Value, *indices: Value) -> Value:
    starts = {a: index for a, index in enumerate(indices) if update.shape[a] != x.shape[a]}
    if not starts:
        return update
    found = _find_rows(x, (), starts, dict(enumerate(update.shape)))
    return _write(x, found, transpose(update, found.axes), "none", drops=False)
