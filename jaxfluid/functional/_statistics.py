"""Order statistics, running extremes, searching and histograms."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import (
    array,
    axis_of,
    cast,
    is_float,
    is_integer,
    operands,
    widened,
)
from jaxfluid.functional._math import truncated_divide
from jaxfluid.functional._reduction import Axes, reduced_axes
from jaxfluid.functional._spatial import is_static

Picked = tuple[jax.Array, jax.Array]


def _as_rows(x: jax.Array, axis: Axes, keepdim: bool) -> tuple[jax.Array, list[int]]:
    """`x` with the reduced axes merged into the last one, and the shape of the reduction."""
    axes = sorted(reduced_axes(x, axis) or range(x.ndim))
    rest = [n for a, n in enumerate(x.shape) if a not in axes]
    rows = jnp.moveaxis(x, axes, range(len(rest), x.ndim))
    if (length := math.prod(rows.shape[len(rest) :])) == 0:
        raise ArgumentError(f"There is nothing to choose from in an array of shape {x.shape}.")
    kept = [1 if a in axes else n for a, n in enumerate(x.shape)]
    return rows.reshape(*rest, length), kept if keepdim else rest


def _at(rows: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, places[..., None], -1)[..., 0]


def kthvalue(
    x: ArrayLike, k: int, axis: int | None = None, keepdim: bool = False, *, name: str | None = None
) -> Picked:
    """The `k`th smallest value along `axis`, the last by default, and its position."""
    rows, shape = _as_rows(array(x), -1 if axis is None else axis, keepdim)
    if k < 1 or (is_static(rows.shape[-1:]) and k > rows.shape[-1]):
        raise ArgumentError(f"k must be from 1 to the axis's size, {rows.shape[-1]}, not {k}.")
    places = jnp.argsort(rows)[..., k - 1]
    return _at(rows, places).reshape(shape), places.reshape(shape)


def mode(x: ArrayLike, axis: int = -1, keepdim: bool = False, *, name: str | None = None) -> Picked:
    """The commonest value along `axis`, the smallest of several, and its last position."""
    rows, shape = _as_rows(array(x), axis, keepdim)
    place = jax.lax.broadcasted_iota(np.int32, rows.shape, rows.ndim - 1)
    ordered, order = jax.lax.sort((jax.lax.stop_gradient(rows), place))
    before = jnp.concatenate([ordered[..., :1], ordered[..., :-1]], -1)
    run = place - jax.lax.cummax(jnp.where(ordered != before, place, 0), rows.ndim - 1)
    places = _at(order, run.argmax(-1))
    return _at(rows, places).reshape(shape), places.reshape(shape)


def _middle(rows: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """The mean of two values of each row. If they are equal, all like them share the gradient."""
    if is_integer(rows):
        return jnp.where(low == high, low, truncated_divide(low + high, 2))
    is_tied = (rows == low[..., None]) & jnp.isfinite(rows)
    tied = jnp.where(is_tied, rows, 0)
    zero = (tied - jax.lax.stop_gradient(tied)).sum(-1) / jnp.maximum(is_tied.sum(-1), 1)
    return jnp.where(low == high, jax.lax.stop_gradient(low) + zero, (low + high) / 2)


def median_and_place(
    x: ArrayLike, axis: Axes, keepdim: bool, mode: str, *, skip_nan: bool
) -> Picked:
    """The median, and the position of the lower middle value; with "avg", those of both."""
    if mode not in ("avg", "min"):
        raise ArgumentError(f"mode must be 'avg' or 'min', not {mode!r}.")
    rows, shape = _as_rows(array(x), axis, keepdim)
    is_nan, order = jnp.isnan(rows), jnp.argsort(rows)
    count = (~is_nan).sum(-1)
    low, high = (_at(order, jnp.maximum(n, 0) // 2) for n in (count - 1, count))
    if not skip_nan:
        low, high = (jnp.where(is_nan.any(-1), is_nan.argmax(-1), p) for p in (low, high))
    value = _at(rows, low)
    if mode == "avg":
        value = _middle(rows, value, _at(rows, high))
    if skip_nan and is_float(rows):
        value = jnp.where(count == 0, jnp.nan, value)
        low, high = (jnp.where(count == 0, -1, place) for place in (low, high))
    places = low.reshape(shape) if mode == "min" else jnp.stack([low, high], -1).reshape(*shape, 2)
    return value.reshape(shape), places


def median(
    x: ArrayLike,
    axis: int | None = None,
    keepdim: bool = False,
    mode: str = "avg",
    *,
    name: str | None = None,
) -> Any:
    """The median along `axis`, or of all elements. It is NaN if there is one.

    Of two middle values, `mode="avg"` takes the mean and "min" the lower. With "min" and an
    `axis`, the result is that value and its position.
    """
    x = widened(array(x)) if mode == "avg" else x
    found = median_and_place(x, axis, keepdim, mode, skip_nan=False)
    return found if mode == "min" and axis is not None else found[0]


def _running_maximum(x: ArrayLike, axis: int | None, dtype: DTypeLike, *, negate: bool) -> Picked:
    x = array(x)
    x = x.ravel() if axis is None else x
    rows = jnp.atleast_1d(x)
    axis, ranked = axis_of(rows, axis or 0), jax.lax.stop_gradient(rows)
    if negate:
        ranked = -ranked if is_float(x) else ~ranked
    is_nan = jnp.isnan(ranked)
    ranked = jnp.where(is_nan, jnp.inf, ranked) if is_float(x) else ranked
    leads = is_nan | ((ranked == jax.lax.cummax(ranked, axis)) & (is_nan.cumsum(axis) == 0))
    place = jax.lax.broadcasted_iota(np.int32, rows.shape, axis)
    places = jax.lax.cummax(jnp.where(leads, place, 0), axis)
    values = jnp.take_along_axis(rows, places, axis)
    return values.reshape(x.shape), cast(places.reshape(x.shape), dtype)


def cummax(
    x: ArrayLike, axis: int | None = None, dtype: DTypeLike = "int64", *, name: str | None = None
) -> Picked:
    """The running maximum along `axis`, or of the flattened `x`, and where it was last seen."""
    return _running_maximum(x, axis, dtype, negate=False)


def cummin(
    x: ArrayLike, axis: int | None = None, dtype: DTypeLike = "int64", *, name: str | None = None
) -> Picked:
    """The running minimum along `axis`, or of the flattened `x`, and where it was last seen."""
    return _running_maximum(x, axis, dtype, negate=True)


def logcumsumexp(
    x: ArrayLike,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    reverse: bool = False,
    name: str | None = None,
) -> jax.Array:
    """`log(cumsum(exp(x)))` along `axis`, or of the flattened `x`, without overflow."""
    x = x if dtype is None else cast(x, dtype)
    x = array(x).ravel() if axis is None else array(x)
    return jax.lax.cumlogsumexp(jnp.atleast_1d(x), axis_of(x, axis or 0), reverse).reshape(x.shape)


def searchsorted(
    sorted_sequence: ArrayLike,
    values: ArrayLike,
    out_int32: bool = False,
    right: bool = False,
    *,
    name: str | None = None,
) -> jax.Array:
    """How many of a sorted row lie below each value, or with `right` not above it.

    There is one row for all the values, or one for each row of them. As in Paddle, a value that
    is not finite, even `-inf`, goes after the whole row.
    """
    edges, values = array(sorted_sequence), array(values)
    if edges.ndim != 1 and (edges.ndim == 0 or edges.shape[:-1] != values.shape[:-1]):
        raise ArgumentError(
            f"The sorted rows {edges.shape} must be one vector, or differ from the values "
            f"{values.shape} only along the last axis."
        )

    def search(row: jax.Array, values: jax.Array) -> jax.Array:
        if is_static(row.shape):
            return jnp.searchsorted(row, values, "right" if right else "left")
        return (jnp.less_equal if right else jnp.less)(*operands(row, values[..., None])).sum(-1)

    for _ in edges.shape[:-1]:
        search = jax.vmap(search)
    places = jnp.where(jnp.isfinite(values), search(edges, values), edges.shape[-1])
    return cast(places, np.int32 if out_int32 else np.int64)


def histogram(
    input: ArrayLike,
    bins: int = 100,
    min: float = 0.0,
    max: float = 0.0,
    weight: ArrayLike | None = None,
    density: bool = False,
    *,
    name: str | None = None,
) -> jax.Array:
    """How many elements, or how much `weight`, each of `bins` equal steps holds.

    They run from `min` to `max`, or if those are equal over the range of `input`. With `density`,
    the result has the integral 1.
    """
    x = jax.lax.stop_gradient(array(input)).ravel()
    if bins < 1 or min > max:
        raise ArgumentError(f"Cannot lay {bins} bins from {min} to {max}.")
    low, high = (jnp.asarray(int(end) if is_integer(x) else end, x.dtype) for end in (min, max))
    if x.size != 0 and (int(min) == int(max) if is_integer(x) else min == max):
        _faults.check(~jnp.isfinite(x), "The range of a histogram must be finite. Give it one.")
        low, high = x.min(), x.max()
    low, high = low - (low == high), high + (low == high)
    if is_integer(x):
        failed = (high - low < 0) | (high - low > jnp.iinfo(x.dtype).max // bins)
        _faults.check(failed, "The range is too wide for integers. Cast them to floats.")
        place = (x - low) * bins // (high - low)
    else:
        # XLA would multiply by the reciprocal, which moves a value on an edge to the bin below.
        spans = jax.lax.optimization_barrier(jnp.broadcast_to(high - low, x.shape))
        place = (x - low) * bins / spans
    place = jnp.where((x >= low) & (x <= high), jnp.minimum(place, bins - 1), bins).astype(np.int32)
    amounts = jnp.ones_like(place) if weight is None else cast(weight, np.float32).ravel()
    totals = jnp.zeros(bins, amounts.dtype).at[place].add(amounts, mode="drop")
    return (totals * (bins / (high - low) / totals.sum())).astype(np.float32) if density else totals
