"""Table lookups, and reading and writing at positions that an array gives.

As in Paddle, a position from `-size` to -1 counts from the end, but a negative id is out of range.
What is out of range is an error, where JAX would wrap or clamp it.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfluid import _faults
from jaxfluid._jaxprs import SPARSE_LOOKUP_SCOPE
from jaxfluid.errors import ArgumentError, ArgumentTypeError, CaptureError
from jaxfluid.functional._arrays import array, axis_of, cast, is_integer, namespace, operands
from jaxfluid.functional._spatial import is_static
from jaxfluid.sharding import RowSharded, is_row_sharded

REDUCTIONS = ("assign", "add", "mul", "multiply", "mean", "amax", "amin")


def checked_ids(ids: Any, count: int, name: str = "id", *, allow: int | None = None) -> jax.Array:
    """`ids` as int32. One outside `0 <= id < count` is an error, unless it is `allow`.

    Those outside become `count`, so that no lookup wraps or clamps them.
    """
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(ids))
    ids = jnp.asarray(ids) if traced else np.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer) and ids.size != 0:
        raise ArgumentTypeError(f"Each {name} must be an integer, but the dtype is {ids.dtype}.")
    if ids.dtype.itemsize < 4:
        ids = ids.astype(np.int32)
    inside = (ids >= 0) & (ids < count)
    outside = ~inside if allow is None else ~inside & (ids != allow)
    failed = _faults.check(outside, f"The {name} {{}} is outside the range 0 to {count - 1}.", ids)
    if traced:
        return jnp.where(inside & jnp.logical_not(failed), ids, count).astype(jnp.int32)
    return jnp.asarray(np.where(inside, ids, count).astype(np.int32))


def check_padding_idx(padding_idx: Any) -> None:
    """Refuse a bool, which would pass for row 0 or 1."""
    if isinstance(padding_idx, bool | np.bool_):
        raise ArgumentTypeError(
            f"padding_idx, the third argument, is a row number or None, not {padding_idx}. For a "
            f"sparse or a dense gradient, write sparse={padding_idx}."
        )


def embedding(
    x: ArrayLike,
    weight: ArrayLike,
    padding_idx: int | None = None,
    sparse: bool = False,
    *,
    name: str | None = None,
) -> jax.Array:
    """Rows `x` (integer `[...]`) of `weight` (`[height, width]`), as `[..., width]`.

    Row `padding_idx` (negative counts from the end) reads as zeros and gets no gradient. With
    `sparse`, `jf.value_and_grad` gives `weight` a `SelectedRows` gradient. An id out of range is
    an error.
    """
    check_padding_idx(padding_idx)
    table = weight if is_row_sharded(weight) else jnp.asarray(weight)
    height = table.shape[0]
    ids = checked_ids(x, height)
    if padding_idx is None:
        return take_rows(table, ids, sparse=sparse)
    if not -height <= padding_idx < height:
        raise ArgumentError(f"padding_idx {padding_idx} is outside the table of {height} rows.")
    padding = ids == padding_idx % height
    # Sending padding out of range keeps its row out of the gradient, so lazy optimizers skip it.
    rows = take_rows(table, jnp.where(padding, height, ids), sparse=sparse)
    return jnp.where(padding[..., None], 0, rows)


def take_rows(
    table: jax.Array | RowSharded, ids: jax.Array, *, sparse: bool = False, fill: float = np.nan
) -> jax.Array:
    """Rows `ids` of `table`; an id out of range reads as `fill` and gets no gradient."""
    if isinstance(table, RowSharded):  # its padding rows are out of range too
        table, ids = table.array, jnp.where(ids < table.height, ids, len(table.array))
    numbers = jax.lax.GatherDimensionNumbers(
        offset_dims=tuple(range(ids.ndim, ids.ndim + table.ndim - 1)),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
    )
    # Not table[ids], which turns a scalar id into a slice, whose gradient is dense.
    with jax.named_scope(SPARSE_LOOKUP_SCOPE) if sparse else contextlib.nullcontext():
        sizes = (1, *table.shape[1:])
        rows = jax.lax.gather(table, ids[..., None], numbers, sizes, mode="fill", fill_value=fill)
    if jnp.issubdtype(table.dtype, jnp.floating) and (fill == 0 or np.isnan(fill)):
        # This changes no value. XLA:CPU copies bare rows one at a time, but with arithmetic in the
        # loop their cache misses overlap, which makes a lookup in a large table five times faster.
        inside = ((ids >= 0) & (ids < table.shape[0])).astype(table.dtype)
        rows *= jax.lax.broadcast_in_dim(inside, rows.shape, range(ids.ndim))
    return rows


def one_hot(x: ArrayLike, num_classes: int = -1, *, name: str | None = None) -> jax.Array:
    """Float32 `[..., num_classes]`, with a 1 at each id of `x`; by default up to the largest."""
    if num_classes == -1:
        if isinstance(x, jax.core.Tracer):
            raise CaptureError("The number of classes depends on the data. Give num_classes.")
        num_classes = int(np.max(np.asarray(x), initial=-1)) + 1
    return jax.nn.one_hot(checked_ids(x, num_classes), num_classes, dtype=np.float32)


def sequence_mask(
    x: ArrayLike, maxlen: int | None = None, dtype: DTypeLike = "int64", *, name: str | None = None
) -> jax.Array:
    """`[..., maxlen]`, with as many leading ones as each length in `x`; by default the longest."""
    if maxlen is None and isinstance(x, jax.core.Tracer):
        raise CaptureError("The length of a sequence mask depends on the data. Give a maxlen.")
    shape = (*np.shape(x), int(np.max(np.asarray(x), initial=0)) if maxlen is None else maxlen)
    x = array(x)
    return cast(
        jax.lax.broadcasted_iota(jnp.promote_types(x.dtype, np.int32), shape, x.ndim)
        < x[..., None],
        dtype,
    )


def checked_index(index: ArrayLike, size: int) -> jax.Array:
    """`index`, for an axis of `size`. A position outside that is a fault."""
    index, message = array(index), f"The index {{}} is outside an axis of size {size}."
    if not is_integer(index) and index.size:
        raise ArgumentTypeError(f"An index must hold integers, but the dtype is {index.dtype}.")
    if index.dtype.itemsize < 4 or not is_integer(index):
        index = index.astype(np.int32)
    end = jnp.asarray(size) if jax.export.is_symbolic_dim(size) else size
    start = 0 if index.dtype.kind == "u" else -end
    failed = _faults.check((index < start) | (index >= end), message, index)
    return index if failed is False else jnp.where(failed, end, index)


def _places(x: jax.Array, indices: Sequence[ArrayLike]) -> tuple[jax.Array, ...]:
    """Checked indices for the first axes of `x`."""
    if len(indices) > x.ndim:
        raise ArgumentError(f"There are {len(indices)} indices for an array of shape {x.shape}.")
    return tuple(map(checked_index, indices, x.shape))


def gather(
    x: ArrayLike, index: ArrayLike, axis: int | None = None, *, name: str | None = None
) -> jax.Array:
    """The slices `index` of `x` along `axis`, the first by default. A scalar drops that axis.

    Example:
        >>> F.gather(np.array([[1, 2], [3, 4], [5, 6]]), np.array([2, 0])).tolist()
        [[5, 6], [1, 2]]
    """
    index, axis = array(index), axis_of(x := array(x), 0 if axis is None else axis)
    if index.shape[1:] not in ((), (1,)):
        raise ArgumentError(
            f"gather takes an index of shape [n] or [n, 1], not {index.shape}. For one position "
            "in each row, use take_along_axis."
        )
    index = checked_index(index.ravel() if index.ndim else index, x.shape[axis])
    if namespace() is np:
        return x[(*[slice(None)] * axis, index, ...)]
    return jnp.take(x, index, axis, mode="fill")


def gather_nd(x: ArrayLike, index: ArrayLike, *, name: str | None = None) -> jax.Array:
    """For each row `[i, j, ...]` along the last axis of `index`, the slice `x[i, j, ...]`."""
    x, index = array(x), array(index)
    found = x.at[_places(x, jnp.unstack(index, axis=-1))].get(mode="fill")
    return jnp.broadcast_to(found, (*index.shape[:-1], *x.shape[index.shape[-1] :]))


def _along(x: jax.Array, index: jax.Array, axis: int) -> tuple[jax.Array, ...]:
    others = (a for a in range(x.ndim) if a != axis % x.ndim)
    if index.ndim != x.ndim or any(
        is_static([index.shape[a], x.shape[a]]) and index.shape[a] > x.shape[a] for a in others
    ):
        raise ArgumentError(
            f"The index {index.shape} must have the rank of the input {x.shape}, and be no larger "
            f"along another axis than {axis}."
        )
    places = list(jnp.ix_(*map(jnp.arange, index.shape)))
    places[axis] = checked_index(index, x.shape[axis])
    return tuple(places)


def _stretched(x: jax.Array, like: jax.Array, axis: int) -> jax.Array:
    """`x`, broadcast along each axis but `axis` to the size of `like`."""
    pairs = enumerate(zip(x.shape, like.shape, strict=False))
    shape = [m if n == 1 and a != axis % x.ndim else n for a, (n, m) in pairs]
    return jnp.broadcast_to(x, shape) if x.ndim == like.ndim else x


def take_along_axis(
    arr: ArrayLike, indices: ArrayLike, axis: int, broadcast: bool = True
) -> jax.Array:
    """The elements of `arr` at `indices` along `axis`, and at their own place along the others."""
    arr, indices = array(arr), array(indices)
    if broadcast:
        arr, indices = _stretched(arr, indices, axis), _stretched(indices, arr, axis)
    return arr.at[_along(arr, indices, axis)].get(mode="fill")


def put_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
    broadcast: bool = True,
) -> jax.Array:
    """`arr`, with `values` put where `take_along_axis` reads.

    `reduce` is "assign", or else combines the values for one place by "add", "mul", "mean", "amax"
    or "amin". The old value of that place takes part if `include_self`.
    """
    if reduce not in REDUCTIONS:
        raise ArgumentError(f"Unknown reduce {reduce!r}. Choose from {', '.join(REDUCTIONS)}.")
    arr, indices, values = array(arr), array(indices), array(values)
    if broadcast:
        indices = _stretched(indices, arr, axis)
    elif values.ndim == indices.ndim:
        values = values[tuple(map(slice, indices.shape))]
    places, values = _along(arr, indices, axis), values.astype(arr.dtype)
    values = jnp.broadcast_to(values, indices.shape)
    if reduce == "assign":
        return _assign(arr, places, values)
    if not include_self:
        arr = arr.at[places].set(_neutral(reduce, arr.dtype))
    if reduce in ("amax", "amin"):
        return getattr(arr.at[places], reduce[1:])(values)
    if reduce in ("mul", "multiply"):
        return _multiply_at(arr, places, values)
    total = arr.at[places].add(values)
    if reduce == "add":
        return total
    count = jnp.zeros_like(arr).at[places].add(1)
    count = jnp.maximum(count + int(include_self), 1)
    return total // count if is_integer(arr) else total / count


def _neutral(reduce: str, dtype: np.dtype) -> float:
    """The value that changes no result of `reduce`."""
    if reduce not in ("amax", "amin"):
        return int(reduce.startswith("mul"))
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if reduce == "amax" else jnp.iinfo(dtype).max
    return -np.inf if reduce == "amax" else np.inf


@jax.custom_jvp
def _multiply_at(x: jax.Array, places: tuple[jax.Array, ...], values: jax.Array) -> jax.Array:
    """JAX's own has no gradient where places may repeat."""
    return x.at[places].multiply(values)


@_multiply_at.defjvp
def _multiply_at_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    (x, places, values), (dx, _, dvalues) = primals, tangents
    is_zero, ones = values == 0, jnp.ones_like(x)
    factors = jnp.where(is_zero, 1, values)
    product = _multiply_at(ones, places, factors)
    zeros = jnp.zeros(x.shape, np.int32).at[places].add(is_zero.astype(np.int32))
    # A value has a slope only if no other one at its place is zero.
    slopes = jnp.where(zeros[places] == is_zero, dvalues / factors, 0)
    dy = jnp.where(zeros == 0, dx, 0) + x * jnp.zeros_like(x).at[places].add(slopes)
    return _multiply_at(x, places, values), product * dy


@jax.jit
def _assign(x: jax.Array, places: Sequence[jax.Array], values: jax.Array) -> jax.Array:
    """`x` after `x[places] = values`. Of equal places the last wins."""

    def in_order(x: jax.Array, values: jax.Array) -> jax.Array:
        return x.at[*places].set(values, mode="drop")

    def last_only(x: jax.Array, values: jax.Array) -> jax.Array:
        """An accelerator writes in no fixed order."""
        spread = jnp.broadcast_arrays(*places)
        keys = [jnp.where(p < 0, p + n, p).ravel() for p, n in zip(spread, x.shape, strict=False)]
        *keys, order = jax.lax.sort([*keys, jnp.arange(keys[0].size)], num_keys=len(keys))
        repeats = jnp.stack([key[:-1] == key[1:] for key in keys]).all(axis=0)
        lost = jnp.zeros(order.shape, bool).at[order[:-1]].set(repeats).reshape(spread[0].shape)
        return x.at[jnp.where(lost, x.shape[0], spread[0]), *spread[1:]].set(values, mode="drop")

    if not places:
        return in_order(x, values)
    return jax.lax.platform_dependent(x, values, cpu=in_order, default=last_only)


def scatter(
    x: ArrayLike,
    index: ArrayLike,
    updates: ArrayLike,
    overwrite: bool = True,
    *,
    name: str | None = None,
) -> jax.Array:
    """`x` with the rows `index` replaced by `updates`: the last for a row, or else their sum."""
    x, index, updates = array(x), array(index), array(updates)
    updates = updates[None] if not index.ndim and updates.ndim < x.ndim else updates
    index = checked_index(index.ravel(), x.shape[0])
    if updates.ndim != x.ndim or (updates := updates[: index.size]).shape != (
        index.size,
        *x.shape[1:],
    ):
        raise ArgumentError(
            f"The updates {updates.shape} are not a row of {x.shape} for each index."
        )
    return _assign(x, [index], updates) if overwrite else x.at[index].set(0).at[index].add(updates)


def scatter_nd_add(
    x: ArrayLike, index: ArrayLike, updates: ArrayLike, *, name: str | None = None
) -> jax.Array:
    """`x`, with `updates` added where `gather_nd` reads."""
    return index_put(x, jnp.unstack(array(index), axis=-1), updates, accumulate=True)


def index_put(
    x: ArrayLike,
    indices: Sequence[ArrayLike],
    value: ArrayLike,
    accumulate: bool = False,
    *,
    name: str | None = None,
) -> jax.Array:
    """`x` after `x[indices] = value`, or `+=`. A mask stands for the positions where it is true."""
    x, value, arrays = array(x), array(value), list(map(array, indices))
    masks, axis = [index for index in arrays if index.dtype == bool], 0
    for index in arrays:
        covered = x.shape[axis : axis + (index.ndim if index.dtype == bool else 1)]
        if index.dtype == bool and is_static([*covered, *index.shape]) and covered != index.shape:
            raise ArgumentError(f"A mask {index.shape} does not fit {x.shape} from axis {axis}.")
        axis += len(covered)
    value = value.reshape(()) if value.size == 1 else value
    if masks and 0 in x.shape:
        return x
    if len(arrays) == len(masks) == 1:
        return _put_by_mask(x, masks[0], value, accumulate)
    places = _masked_places(x, arrays, value) if masks else _places(x, arrays)
    return x.at[places].add(value, mode="drop") if accumulate else _assign(x, places, value)


def _put_by_mask(x: jax.Array, mask: jax.Array, value: jax.Array, accumulate: bool) -> jax.Array:
    if value.ndim > x.ndim - mask.ndim and value.shape[0] != 1:  # one for each chosen row
        count, rows = mask.sum(), jnp.asarray(value.shape[0])
        message = "The mask chooses {} rows, and there is neither one value nor one for each."
        _faults.check((count != rows) & (rows != 1) & (count != 0), message, count)
        if value.shape[0] == 0:
            return x
        value = value[jnp.clip(mask.cumsum().reshape(mask.shape), 1, rows) - 1]
    chosen, old, value = operands(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, value)
    y = jnp.where(chosen, old + value if accumulate else value, old)
    return y.astype(x.dtype).reshape(x.shape)


def _masked_places(
    x: jax.Array, indices: Sequence[jax.Array], value: jax.Array
) -> tuple[jax.Array, ...]:
    """Indices for masks among other indices. Those that are left over are out of range."""
    masks = [index for index in indices if index.dtype == bool]
    kept = x.ndim - len(indices) - sum(mask.ndim - 1 for mask in masks)
    # The masks' counts broadcast with the last axis of the others, so that may tell the length.
    shapes = [i.shape for i in indices if i.dtype != bool] + [
        value.shape[: max(value.ndim - kept, 0)]
    ]
    given = [shape[-1] for shape in shapes if shape and shape[-1] != 1]
    size = given[0] if given else functools.reduce(jax.core.max_dim, [m.size for m in masks])
    counts, slots = jnp.stack([mask.sum() for mask in masks]), jnp.arange(size)
    length = jnp.asarray(size) if given else counts.max()
    message = "A mask chooses {} places, which does not match the other indices and the value."
    _faults.check((counts > 1) & (counts != length) & counts.all(), message, counts)
    places: list[jax.Array] = []
    for index in indices:
        if index.dtype == bool:
            rank = jnp.where(index.sum() == 1, 0, slots) + 1
            flat = jnp.searchsorted(index.cumsum(), rank)
            places += jnp.unravel_index(flat, index.shape)
        else:
            places.append(index)
    first, *rest = operands(*_places(x, places))
    is_used, first = operands((slots < length) & counts.all(), first)
    return (jnp.where(is_used, first, x.shape[0]), *rest)


def index_add(
    x: ArrayLike, index: ArrayLike, axis: int, value: ArrayLike, *, name: str | None = None
) -> jax.Array:
    """`x`, with `value` added to its slices `index` along `axis`."""
    x, value = array(x).swapaxes(0, axis), array(value).swapaxes(0, axis)
    return index_put(x, [index], value, accumulate=True).swapaxes(0, axis)
