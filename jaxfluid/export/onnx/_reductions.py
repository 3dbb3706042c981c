"""Rules that work along an axis: reductions, running totals and sorting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfluid.export.onnx._graph import Graph, Unsupported, Value
from jaxfluid.export.onnx._lower import Out, lower_function, rule
from jaxfluid.export.onnx._shapes import pad, reshape, transpose
from jaxfluid.export.onnx._sizes import Size


def reduce(kind: str, x: Value, axes: Sequence[int]) -> Value:
    """The ONNX reduction `kind` of `x`. Of booleans, `ReduceMax` is any and `ReduceMin` all."""
    g = x.graph
    if not axes:
        return x
    y = g.math(kind, x, then=[g.vector(axes)], keepdims=0)
    if x.is_float and kind in ("ReduceMax", "ReduceMin"):  # which may pass over a NaN
        return g.where(reduce("ReduceMax", x.is_nan(), axes), math.nan, y)
    return y


def _reduce(kind: str, g: Graph, out: Out, x: Value, *, axes: Sequence[int], **_: Any) -> Value:
    if x.is_float or kind in ("ReduceMax", "ReduceMin"):
        return reduce(kind, x, axes)
    # onnxruntime sums and multiplies integers as float64, which neither keeps 64 bits nor wraps.
    count, kept = math.prod(x.shape[a] for a in axes), [a for a in range(x.ndim) if a not in axes]
    rows = reshape(transpose(x, [*axes, *kept]), [count, *out.shape])
    if kind == "ReduceSum":
        rows = pad(rows, 0, [(1, 0), *[(0, 0)] * out.ndim])  # in case there is none
        return g.op("Gather", g.math("CumSum", rows, then=[g.size(0)]), g.size(-1))

    def product(rows: jax.Array) -> jax.Array:
        ones = jnp.ones(rows.shape[1:], rows.dtype)
        return lax.scan(lambda total, row: (total * row, None), ones, rows)[0]

    return lower_function(g, product, rows)[0]


for _name in ("sum", "prod", "max", "min"):
    rule(f"reduce_{_name}")(functools.partial(_reduce, f"Reduce{_name.title()}"))


def _logical(is_all: bool, g: Graph, out: Out, x: Value, *, axes: Sequence[int], **_: Any) -> Value:
    if x.dtype != bool:
        raise Unsupported(f"of {x.dtype}")
    # Counting is right for an empty axis too.
    count = reduce("ReduceSum", (~x if is_all else x).cast(np.int32), axes)
    return count.equals(0) if is_all else count > 0


rule("reduce_and")(functools.partial(_logical, True))
rule("reduce_or")(functools.partial(_logical, False))


def _position(kind: str, g: Graph, out: Out, x: Value, *, axes: Sequence[int], **_: Any) -> Value:
    find = functools.partial(g.math, dtype=np.int64, axis=int(axes[0]), keepdims=0)
    if not x.is_float:
        return find(kind, x)
    nans = x.is_nan()  # The first of these wins.
    return g.where(reduce("ReduceMax", nans, axes), find("ArgMax", nans), find(kind, x))


rule("argmax")(functools.partial(_position, "ArgMax"))
rule("argmin")(functools.partial(_position, "ArgMin"))


@rule("cumsum")
def _cumsum(g: Graph, out: Out, x: Value, *, axis: int, reverse: bool) -> Value:
    return g.math("CumSum", x, then=[g.size(axis)], reverse=int(reverse))


def _running(
    combine: Callable[..., jax.Array], g: Graph, out: Out, x: Value, *, axis: int, reverse: bool
) -> list[Value]:
    def step(carry: Any, row: jax.Array) -> Any:
        is_first, total = carry
        total = jnp.where(is_first, row, combine(total, row))
        return (False, total), total

    def totals(x: jax.Array) -> jax.Array:
        rows = jnp.moveaxis(x, axis, 0)
        start = True, jnp.zeros(rows.shape[1:], x.dtype)
        return jnp.moveaxis(lax.scan(step, start, rows, reverse=reverse)[1], 0, axis)

    return lower_function(g, totals, x)


rule("cumprod")(functools.partial(_running, lax.mul))
rule("cummax")(functools.partial(_running, lax.max))
rule("cummin")(functools.partial(_running, lax.min))
rule("cumlogsumexp")(functools.partial(_running, jnp.logaddexp))


def _ranking(x: Value, count: Size, axis: int, *, largest: bool) -> Value:
    """The positions of the first `count` in order, with ties in their own and NaN the largest."""
    g = x.graph
    if x.is_float:  # TopK has no place for NaN. Above float32's range there is room for it.
        top = float(np.finfo(np.float64).max)
        x = g.where(x.is_nan(), math.inf, g.minimum(x.cast(np.float64), top))
    _, (x,) = g.widened(x)
    inputs, dtypes = [x, g.vector([count])], [x.dtype, np.dtype(np.int64)]
    return g.node("TopK", inputs, dtypes, axis=axis, largest=int(largest))[1]


@rule("top_k")
def _top_k(g: Graph, out: Out, x: Value, *, k: Size, axis: int = -1, **_: Any) -> list[Value]:
    order = _ranking(x, k, axis, largest=True)
    return [g.op("GatherElements", x, order, axis=axis), order]


@rule("sort")
def _sort(g: Graph, out: Out, *xs: Value, dimension: int, num_keys: int, **_: Any) -> list[Value]:
    arrays, axis = list(xs), int(dimension)
    for key in reversed(range(num_keys)):
        order = _ranking(arrays[key], out.shape[axis], axis, largest=False)
        arrays = [g.op("GatherElements", x, order, axis=axis) for x in arrays]
    return arrays
