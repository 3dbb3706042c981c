"""Rules for matrix products, convolutions and pools."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfluid.export.onnx._graph import Graph, Unsupported, Value, held
from jaxfluid.export.onnx._lower import Out, rule
from jaxfluid.export.onnx._shapes import dilate, flip, pad, reshape, sliced, transpose, untranspose
from jaxfluid.export.onnx._sizes import Size, is_fixed

_Edges = Sequence[Sequence[Size]]
_MOST_TAPS = 1024


@rule("dot_general")
def _dot(g: Graph, out: Out, x: Value, y: Value, *, dimension_numbers: Any, **_: Any) -> Value:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_kept = [a for a in range(x.ndim) if a not in (*x_summed, *x_batch)]
    y_kept = [a for a in range(y.ndim) if a not in (*y_summed, *y_batch)]
    batch, rows = [x.shape[a] for a in x_batch], [x.shape[a] for a in x_kept]
    if batch or not rows:  # Otherwise MatMul takes the axes of the rows as they are.
        rows = [math.prod(rows)]
    inner, columns = math.prod(x.shape[a] for a in x_summed), math.prod(y.shape[a] for a in y_kept)
    x = reshape(transpose(x, [*x_batch, *x_kept, *x_summed]), [*batch, *rows, inner])
    y = reshape(transpose(y, [*y_batch, *y_summed, *y_kept]), [*batch, inner, columns])
    product = g.math("MatMul", x.cast(held(out.dtype)), y.cast(held(out.dtype)))
    return reshape(product.shaped([*batch, *rows, columns]), out.shape)


def _with_pads(
    x: Value, fill: float, edges: _Edges, below: Sequence[Size] | None = None
) -> tuple[Value, list[int]]:
    """`x` and the attribute `pads` for its spatial axes. What that cannot say is padded here."""
    pads = [pair[side] for side in (0, 1) for pair in edges]
    limits = [*below, *below] if below else [math.inf] * len(pads)
    if all(is_fixed(n) and 0 <= n < limit for n, limit in zip(pads, limits, strict=True)):
        return x, list(map(int, pads))
    return pad(x, fill, [(0, 0), (0, 0), *edges]), [0] * len(pads)


@rule("conv_general_dilated")
def _conv(g: Graph, out: Out, x: Value, kernel: Value, **params: Any) -> Value:
    if params["batch_group_count"] != 1:
        raise Unsupported("with groups in the batch")
    x_order, kernel_order, out_order = params["dimension_numbers"]
    x, kernel = transpose(x, x_order), transpose(kernel, kernel_order)
    groups, edges = params["feature_group_count"], params["padding"]
    strides, gaps, dilations = (
        params[name] for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    if not all(map(is_fixed, [groups, *strides, *gaps, *dilations])):
        raise Unsupported("with a free size as its stride or its number of groups")
    options: dict[str, Any] = {"group": int(groups), "dilations": list(map(int, dilations))}
    if max(gaps) == 1:
        x, pads = _with_pads(x, 0, edges)
        y = g.op("Conv", x, kernel, strides=list(map(int, strides)), pads=pads, **options)
    else:
        y = _conv_transpose(x, kernel, gaps, edges, options)
        y = sliced(y, [0] * y.ndim, y.shape, [1, 1, *strides])
    return untranspose(y.shaped([out.shape[axis] for axis in out_order]), out_order)


def _conv_transpose(
    x: Value, kernel: Value, gaps: Sequence[int], edges: _Edges, options: dict[str, Any]
) -> Value:
    """A convolution over a dilated input, with a stride of 1."""
    groups, (outputs, inputs, *window) = options["group"], kernel.shape
    kernel = reshape(flip(kernel, range(2, x.ndim)), [groups, outputs // groups, inputs, *window])
    kernel = transpose(kernel, [0, 2, 1, *range(3, kernel.ndim)])
    kernel = reshape(kernel, [groups * inputs, outputs // groups, *window])
    y = x.graph.op("ConvTranspose", x, kernel, strides=list(map(int, gaps)), **options)
    # That is the result with as much padding as the window reaches.
    reach = [(size - 1) * step for size, step in zip(window, options["dilations"], strict=True)]
    sizes = [(n - 1) * gap + 1 + r for n, gap, r in zip(x.shape[2:], gaps, reach, strict=True)]
    rest = [(before - r, after - r) for (before, after), r in zip(edges, reach, strict=True)]
    return pad(y.shaped([x.shape[0], outputs, *sizes]), 0, [(0, 0), (0, 0), *rest])


def _reduce_window(kind: str, g: Graph, out: Out, x: Value, **params: Any) -> Value:
    window, strides, edges = (
        params["window_dimensions"],
        params["window_strides"],
        params["padding"],
    )
    dilations = params["window_dilation"]
    if not all(map(is_fixed, [*window, *strides, *dilations])):
        raise Unsupported("with a free size as its window")
    if kind == "min" and x.is_float:
        return -_reduce_window("max", g, out, (-x).shaped(x.shape), **params)
    fill: Any = 0
    if kind != "sum":
        fill = (
            -math.inf
            if x.is_float
            else getattr(np.iinfo(x.dtype), "min" if kind == "max" else "max")
        )
    x = dilate(x, fill, params["base_dilation"])
    moving = [a for a in range(x.ndim) if (window[a], strides[a], *edges[a]) != (1, 1, 0, 0)]
    if x.dtype != np.float32 or not 1 <= len(moving) <= 3 or max(dilations) > 1:
        return _by_taps(kind, pad(x, fill, edges), out.shape, window, strides, dilations)
    if 3 <= x.ndim <= 5 and moving[0] >= 2:
        moving = list(range(2, x.ndim))
    order = [*(a for a in range(x.ndim) if a not in moving), *moving]
    x, count = transpose(x, order), x.ndim - len(moving)
    lead = x.shape[:2] if count == 2 else (math.prod(x.shape[:count]), 1)
    x = reshape(x, [*lead, *x.shape[count:]])
    window, strides = ([int(sizes[a]) for a in moving] for sizes in (window, strides))
    x, pads = _with_pads(x, fill, [edges[a] for a in moving], window)
    pool = functools.partial(g.op, kernel_shape=window, strides=strides, pads=pads)
    if kind == "sum":
        y = pool("AveragePool", x, count_include_pad=1) * math.prod(window)
    else:  # MaxPool may pass over a NaN.
        y = g.where(pool("MaxPool", x.is_nan().cast(x.dtype)) > 0, math.nan, pool("MaxPool", x))
    y = y.shaped([*lead, *(out.shape[a] for a in moving)])
    return untranspose(reshape(y, [out.shape[a] for a in order]), order)


def _by_taps(
    kind: str,
    x: Value,
    shape: Sequence[Size],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    """A pool that ONNX has no op for, from a slice for each place in the window."""
    if math.prod(window) > _MOST_TAPS:
        raise Unsupported(f"of {x.dtype} with a window of {list(window)}")
    taps = []
    for place in itertools.product(*map(range, window)):
        starts = [i * step for i, step in zip(place, dilations, strict=True)]
        stops = [start + n * step for start, n, step in zip(starts, shape, strides, strict=True)]
        taps.append(sliced(x, starts, stops, strides))
    combine = {"sum": Value.__add__, "max": x.graph.maximum, "min": x.graph.minimum}[kind]
    return functools.reduce(combine, taps)


for _kind in ("sum", "max", "min"):
    rule(f"reduce_window_{_kind}")(functools.partial(_reduce_window, _kind))
