"""Rules that rearrange or make arrays. The other rules use the functions here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import max_dim

from jaxfluid.export.onnx._graph import Graph, Value
from jaxfluid.export.onnx._lower import Out, rule
from jaxfluid.export.onnx._sizes import Size, is_fixed

_BEFORE_START = np.iinfo(np.int64).min


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """`x` with `shape`. Unless that is `()`, the present shape need not be known."""
    g, shape = x.graph, tuple(shape)
    if shape == x.shape:
        return x
    if sum(not is_fixed(size) for size in shape) == 1 and 0 not in shape:
        # A constant shape lets a runtime infer the other sizes, and fuse more.
        return g.op("Reshape", x, g.vector([n if is_fixed(n) else -1 for n in shape])).shaped(shape)
    return g.op("Reshape", x, g.vector(shape), allowzero=1).shaped(shape)


def transpose(x: Value, order: Sequence[int]) -> Value:
    if (order := list(map(int, order))) == sorted(order):
        return x
    return x.graph.op("Transpose", x, perm=order).shaped([x.shape[axis] for axis in order])


def untranspose(x: Value, order: Sequence[int]) -> Value:
    """The inverse of `transpose`: axis `i` of `x` goes to `order[i]`."""
    return transpose(x, np.argsort(order).tolist())


def spread(x: Value, axes: Sequence[int], rank: int) -> Value:
    """`x` with its axes at the rising `axes` of `rank`, and sizes of 1 between."""
    if not (new := [axis for axis in range(rank) if axis not in axes]):
        return x
    sizes = dict(zip(axes, x.shape, strict=True))
    y = x.graph.op("Unsqueeze", x, x.graph.vector(new))
    return y.shaped([sizes.get(axis, 1) for axis in range(rank)])


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """`x` broadcast to `shape`."""
    if tuple(shape) == x.shape:
        return x
    if 0 in shape:  # onnxruntime's optimiser takes an Expand to 0 for one that changes nothing.
        zeros = x.graph.op("ConstantOfShape", x.graph.vector(shape), dtype=np.float32)
        return zeros.cast(x.dtype).shaped(shape)
    sizes = shape
    if x.ndim == len(shape):
        sizes = [1 if old == new else new for old, new in zip(x.shape, shape, strict=True)]
    return x.graph.op("Expand", x, x.graph.vector(sizes)).shaped(shape)


def sliced(
    x: Value, starts: Sequence[Any], stops: Sequence[Any], steps: Sequence[Size] | None = None
) -> Value:
    """A slice of every axis. The bounds are sizes or scalar values."""
    g, steps = x.graph, steps or [1] * x.ndim
    axes = [a for a in range(x.ndim) if (starts[a], stops[a], steps[a]) != (0, x.shape[a], 1)]
    if not axes:
        return x
    start, stop, step = (g.vector([part[a] for a in axes]) for part in (starts, stops, steps))
    return g.op("Slice", x, start, stop, g.vector(axes), step)


def flip(x: Value, axes: Sequence[int]) -> Value:
    if not (count := len(axes)):
        return x
    parts = [-1] * count, [_BEFORE_START] * count, axes, [-1] * count
    return x.graph.op("Slice", x, *map(x.graph.vector, parts)).shaped(x.shape)


def pad(x: Value, fill: Value | float, edges: Sequence[Sequence[Size]]) -> Value:
    """`x` with `(before, after)` more elements on each axis, or fewer where those are negative."""
    g, shape = x.graph, [n + sum(pair) for n, pair in zip(x.shape, edges, strict=True)]
    before, after = ([max_dim(pair[side], 0) for pair in edges] for side in (0, 1))
    if any(size != 0 for size in before + after):
        own, (wide, filler) = g.widened(x, fill)
        grown = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
        x = g.op("Pad", wide, g.vector(before + after), filler).cast(own).shaped(grown)
    starts = [added - pair[0] for added, pair in zip(before, edges, strict=True)]
    stops = [start + size for start, size in zip(starts, shape, strict=True)]
    return sliced(x, starts, stops).shaped(shape)


def dilate(x: Value, fill: Value | float, steps: Sequence[int]) -> Value:
    """`x` with `step - 1` elements between its own, on each axis."""
    for axis, step in enumerate(steps):
        if step != 1:
            rank, size = x.ndim, x.shape[axis] * step
            shape = [*x.shape[:axis], size, *x.shape[axis + 1 :]]
            x = spread(x, [a + (a > axis) for a in range(rank)], rank + 1)
            x = pad(x, fill, [(0, (step - 1) * (a == axis + 1)) for a in range(rank + 1)])
            stops = [*shape[:axis], max_dim(size - step + 1, 0), *shape[axis + 1 :]]
            x = sliced(reshape(x, shape), [0] * rank, stops).shaped(stops)
    return x


def positions(g: Graph, size: Size, axis: int, rank: int) -> Value:
    """The int64 numbers below `size`, along `axis` of `rank`."""
    return spread(g.op("Range", g.size(0), g.size(size), g.size(1)).shaped([size]), [axis], rank)


@rule("reshape", "squeeze")
def _reshape(g: Graph, out: Out, x: Value, **params: Any) -> Value:
    if "new_sizes" in params and params["dimensions"] is not None:
        x = transpose(x, params["dimensions"])
    return reshape(x, out.shape)


@rule("transpose")
def _transpose(g: Graph, out: Out, x: Value, *, permutation: Sequence[int]) -> Value:
    return transpose(x, permutation)


@rule("broadcast_in_dim")
def _broadcast(
    g: Graph, out: Out, x: Value, *, broadcast_dimensions: Sequence[int], **_: Any
) -> Value:
    x = transpose(x, np.argsort(broadcast_dimensions).tolist())
    return expand(spread(x, sorted(broadcast_dimensions), out.ndim), out.shape)


@rule("slice")
def _slice(g: Graph, out: Out, x: Value, **params: Any) -> Value:
    return sliced(x, params["start_indices"], params["limit_indices"], params["strides"])


@rule("rev")
def _rev(g: Graph, out: Out, x: Value, *, dimensions: Sequence[int]) -> Value:
    return flip(x, dimensions)


@rule("pad")
def _pad(g: Graph, out: Out, x: Value, fill: Value, *, padding_config: Sequence[Any]) -> Value:
    x = dilate(x, fill, [between + 1 for _, _, between in padding_config])
    return pad(x, fill, [edges[:2] for edges in padding_config])


@rule("concatenate")
def _concatenate(g: Graph, out: Out, *xs: Value, dimension: int) -> Value:
    return g.op("Concat", *xs, axis=int(dimension))


@rule("stack")
def _stack(g: Graph, out: Out, *xs: Value, axis: int) -> Value:
    return g.op("Concat", *(g.op("Unsqueeze", x, g.vector([axis])) for x in xs), axis=int(axis))


@rule("split")
def _split(g: Graph, out: Out, x: Value, *, sizes: Sequence[Size], axis: int) -> list[Value]:
    return g.node("Split", [x, g.vector(sizes)], [x.dtype] * len(sizes), axis=int(axis))


@rule("unstack")
def _unstack(g: Graph, out: Out, x: Value, *, axis: int) -> list[Value]:
    return [g.op("Gather", x, g.size(i), axis=int(axis)) for i in range(x.shape[axis])]


@rule("tile")
def _tile(g: Graph, out: Out, x: Value, *, reps: Sequence[Size]) -> Value:
    return g.op("Tile", x, g.vector(reps))


@rule("iota")
def _iota(g: Graph, out: Out, *, dimension: int, **_: Any) -> Value:
    return expand(positions(g, out.shape[dimension], dimension, out.ndim), out.shape)


@rule("empty", "empty2")
def _empty(g: Graph, out: Out, **_: Any) -> Value:
    return expand(g.constant(np.zeros((), np.int32)), out.shape)


@rule("dim_as_value")
def _dim_as_value(g: Graph, out: Out, *, dim: Size) -> Value:
    return g.size(dim)
