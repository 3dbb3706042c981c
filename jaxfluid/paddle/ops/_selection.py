"""Selections whose size depends on the data."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults
from jaxfluid import functional as F
from jaxfluid.paddle._padded import Padded, Unbounded, resized
from jaxfluid.paddle.ops._common import DType, Ints, selecting
from jaxfluid.paddle.ops._shape import repeat_interleave
from jaxfluid.paddle.ops._table import op

_ALL_MADE = "return_index return_inverse return_counts"  # XLA drops the results that are unused


def _is_fixed(size: Any) -> bool:
    return isinstance(size, int | np.integer)


def _replaced(sizes: tuple[Any, ...], axis: int, size: Any) -> tuple[Any, ...]:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _check_equal(size: Any, wanted: Any, message: str) -> None:
    if size is not wanted:
        _faults.check(size != wanted, message, size)


def _common_size(n: Any, m: Any) -> Any:
    if n is m:
        return n
    message = "An axis has the size {} in one input, which does not broadcast with the other."
    _faults.check((n != m) & (n != 1) & (m != 1), message, n)
    for size, other in ((n, m), (m, n)):
        if _is_fixed(size):
            return other if size == 1 else size
    return jnp.where(n == 1, m, n)


def _broadcast(*parts: Padded) -> list[Padded]:
    """Two arrays with the same sizes and bounds. Their padding may hold anything."""
    rank = max(part.data.ndim for part in parts)
    arrays = [jnp.expand_dims(part.data, range(rank - part.data.ndim)) for part in parts]
    own = [(1,) * (rank - part.data.ndim) + part.sizes for part in parts]
    sizes, widest = tuple(map(_common_size, *own)), map(max, *(x.shape for x in arrays))
    bounds = [n if _is_fixed(n) else most for n, most in zip(sizes, widest, strict=True)]

    def stretched(x: jax.Array, own: tuple[Any, ...]) -> Padded:
        x = resized(x, tuple(n if _is_fixed(n) else b for n, b in zip(own, bounds, strict=True)))
        for axis, size in enumerate(own):
            if not (_is_fixed(size) or size is sizes[axis]):  # it may turn out to be 1
                x = jnp.where(size == 1, jax.lax.slice_in_dim(x, 0, 1, axis=axis), x)
        return Padded(jnp.broadcast_to(x, bounds), sizes)

    return list(map(stretched, arrays, own))


@selecting("where_index(Condition) -> Out", pir="nonzero(x)", padded="x")
def nonzero(x: Padded) -> Padded:
    return Padded.rows(*F.nonzero(x.data, size=x.data.size))


@selecting("masked_select(X, Mask) -> Y", pir="masked_select(x, mask)", padded="x mask")
def masked_select(x: Padded, mask: Padded) -> Padded:
    x, mask = _broadcast(x, mask)
    return Padded.rows(*F.masked_select(x.data, mask.data & mask.mask, size=x.data.size))


def _flattened(x: Padded) -> Padded:
    if x.data.ndim == 1:
        return x
    if all(map(_is_fixed, x.sizes[1:])):
        return Padded.rows(x.data.ravel(), math.prod(x.sizes))
    return Padded.rows(*F.masked_select(x.data, x.mask, size=x.data.size))


def _groups(x: Padded, axes: Ints | None, order: str, dtype: DType) -> tuple[Padded, ...]:
    """The distinct slices, the first position of each, each slice's group, and the counts."""
    x, axis = (x, F.axis_of(x.data, axes[0])) if axes and x.data.ndim else (_flattened(x), 0)
    rows = jnp.moveaxis(jax.lax.stop_gradient(x.data), axis, 0)
    found = F.equal_rows(rows, x.sizes[axis], order)
    first, inverse, counts = (F.cast(part, dtype or np.int64) for part in found[1:4])
    return (
        Padded(jnp.moveaxis(found.values, 0, axis), _replaced(x.sizes, axis, found.total)),
        Padded.rows(first, found.total),
        Padded.rows(inverse, x.sizes[axis]),
        Padded.rows(counts, found.total),
    )


@selecting("unique_with_counts(X) -> Out, Indices, Index, Count", padded="x")
@selecting(
    "unique(X) -> Out, Indices, Index, Counts", pir="unique(x)", padded="x", ignore=_ALL_MADE
)
def unique(
    x: Padded, *, axis: Ints | None = None, dtype: DType = None, is_sorted: bool = False
) -> tuple[Padded, ...]:
    return _groups(x, axis, "sorted" if is_sorted else "seen", dtype)


@selecting(
    "unique_consecutive(X) -> Out, Index, Counts",
    pir="unique_consecutive(x)",
    padded="x",
    ignore=_ALL_MADE,
)
def unique_consecutive(
    x: Padded, *, axis: Ints | None = None, dtype: DType = None
) -> tuple[Padded, ...]:
    values, _, inverse, counts = _groups(x, axis, "consecutive", dtype)
    return values, inverse, counts


@op(
    "bincount(X, Weights) -> Out",
    pir="bincount(x, weights, minlength)",
    padded="x weights",
    traced="minlength",
)
def bincount(
    x: Padded,
    weights: Padded | None = None,
    *,
    minlength: int = 0,
    bound: int | None = None,
) -> Padded:
    largest = jnp.where(x.mask, x.data, -1).max(initial=-1)
    _faults.check(largest >= np.iinfo(np.int32).max, "A bin is too large to count up to.")
    size = jnp.maximum(largest + 1, minlength).astype(np.int32)
    if bound is None:
        raise Unbounded(size)
    if weights is None:
        amounts = x.mask.astype(np.int32)
    else:
        _check_equal(weights.count, x.count, "There are {} weights, not one for each element.")
        amounts = resized(jax.lax.stop_gradient(weights.data), x.data.shape)
        amounts = amounts if amounts.dtype == np.float32 else F.cast(amounts, np.float64)
    return Padded.rows(F.bin_totals(x.data, amounts, bound), size)


@selecting(
    "repeat_interleave(X, RepeatsTensor) -> Out",
    pir="repeat_interleave_with_tensor_index(x, repeats)",
    rename={"Repeats": "times", "dim": "axis"},
    padded="x repeats",
)
def repeat_each(
    x: Padded,
    repeats: Padded | None = None,
    *,
    times: int = 0,
    axis: int = 0,
    output_size: int = -1,
    bound: int | None = None,
) -> Padded | jax.Array:
    axis = F.axis_of(x.data, axis)
    if repeats is None:  # protobuf has one op for a number and for a tensor
        data = repeat_interleave(x.data, repeats=times, axis=axis)
        if not any(isinstance(size, jax.Array) for size in x.sizes):
            return data
        return Padded(data, _replaced(x.sizes, axis, x.sizes[axis] * times))
    _check_equal(repeats.count, x.sizes[axis], "There are {} repeats, not one for each slice.")
    size: Any = jnp.maximum(repeats.data, 0).sum().astype(np.int32)
    if output_size > 0:
        _check_equal(size, output_size, f"The repeats add up to {{}}, not to {output_size}.")
        size = bound = output_size
    if bound is None:
        raise Unbounded(size)
    return Padded(
        F.repeat_slices(x.data, repeats.data, axis, bound), _replaced(x.sizes, axis, size)
    )
