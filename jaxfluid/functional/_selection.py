"""Selections whose size depends on the data.

Compiled code needs fixed shapes. So with `size=`, a result has that many rows, the real ones first
and then zeros, and comes with their count. Without it, the result has Paddle's shape.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError, ArgumentTypeError, CaptureError
from jaxfluid.functional._arrays import array, axis_of, cast, is_integer, operands


class Groups(NamedTuple):
    """The groups of equal rows. Each array has a place for every row, with zeros in those spare.

    Attributes:
        values: a row of each group.
        first: the position of each group's first row.
        inverse: the group of each row.
        counts: how many rows each group has.
        total: the number of groups.
    """

    values: jax.Array
    first: jax.Array
    inverse: jax.Array
    counts: jax.Array
    total: jax.Array


def _size(name: str, count: jax.Array, size: int | None) -> int:
    """The number of rows to give. It is a fault if `count` do not fit in them."""
    if size is None:
        if isinstance(count, jax.core.Tracer):
            raise CaptureError(
                f"The shape of {name}'s result depends on the data. Give it size=, the most "
                "that it may find, to get a padded result and its count."
            )
        return int(count)
    if isinstance(size, int) and size < 0:
        raise ArgumentError(f"size cannot be negative, but it is {size}.")
    _faults.check(count > size, f"{name} finds {{}}, but size is {size}. Raise size.", count)
    return size


def _rows(x: jax.Array, places: jax.Array) -> jax.Array:
    """The rows `places` of `x`, and zeros for a place past the end."""
    if x.shape[0] == 0:
        return jnp.zeros((*places.shape, *x.shape[1:]), x.dtype)
    return jnp.take(x, places, 0, mode="fill", fill_value=x.dtype.type(0).item())


def true_places(mask: jax.Array, size: int) -> jax.Array:
    """The first `size` flat positions at which `mask` is true, and after those `mask.size`."""
    mask = mask.ravel()
    rank = jnp.where(mask, mask.cumsum(dtype=np.int32) - 1, size)
    spare = jnp.full(size, mask.size, np.int32)
    return spare.at[rank].set(jnp.arange(mask.size, dtype=np.int32), mode="drop")


def nonzero(x: ArrayLike, as_tuple: bool = False, *, size: int | None = None) -> Any:
    """The positions of the elements that are not zero, as `[count, x.ndim]`.

    Args:
        as_tuple: whether to give a vector for each axis instead.
        size: the most that there may be, which compiled code needs. The result is then the
            positions, padded with zeros to `size`, and their count. More is an error.

    Example:
        >>> places, count = F.nonzero(np.array([0, 5, 0, 2]), size=3)
        >>> places.tolist(), int(count)
        ([[1], [3], [0]], 2)
    """
    mask = array(x) != 0
    count = mask.sum(dtype=np.int32)
    flat = true_places(mask, length := _size("nonzero", count, size))
    flat, columns = jnp.where(flat < mask.size, flat, 0), list[jax.Array]()
    for extent in reversed(mask.shape):
        columns.insert(0, flat % extent)
        flat //= extent
    table = jnp.stack(columns, 1) if columns else jnp.zeros((length, 0), np.int32)
    found = tuple(columns) if as_tuple else table
    return found if size is None else (found, count)


def masked_select(
    x: ArrayLike, mask: ArrayLike, *, size: int | None = None, name: str | None = None
) -> Any:
    """The vector of the elements of `x` where `mask` is true. The two broadcast.

    Args:
        size: the most that there may be, which compiled code needs. The result is then the
            elements, padded with zeros to `size`, and their count. More is an error.
    """
    x, mask = jnp.broadcast_arrays(*operands(x, mask))
    if mask.dtype != bool:
        raise ArgumentTypeError(f"The mask must hold booleans, but the dtype is {mask.dtype}.")
    count = mask.sum(dtype=np.int32)
    values = _rows(x.ravel(), true_places(mask, _size("masked_select", count, size)))
    return values if size is None else (values, count)


def _sorted_order(table: jax.Array, is_spare: jax.Array) -> jax.Array:
    """The stable order of the rows of a matrix, by one column after another; spare rows last."""
    order = jnp.arange(table.shape[0], dtype=np.int32)
    if table.shape[1] == 1:
        return jax.lax.sort((is_spare, table[:, 0], order), num_keys=2)[2]

    # A loop, because a sort with a key for each column of a wide table takes long to compile.
    def by_column(order: jax.Array, column: jax.Array) -> tuple[jax.Array, None]:
        return jax.lax.sort((is_spare[order], column[order], order), num_keys=2)[2], None

    return jax.lax.scan(by_column, order, table.T, reverse=True)[0]


def equal_rows(rows: jax.Array, count: Any, order: str = "sorted") -> Groups:
    """The groups among the first `count` of `rows`.

    Args:
        order: "sorted" by value, "seen" by first row, or "consecutive" to group only neighbours.
    """
    size = rows.shape[0]
    place = jnp.arange(size, dtype=np.int32)
    if size == 0:
        return Groups(rows, place, place, place, jnp.zeros((), np.int32))
    table, is_real = jax.lax.stop_gradient(rows).reshape(size, -1), place < count
    turn = place if order == "consecutive" else _sorted_order(table, ~is_real)
    table = table[turn]
    starts = ((table != jnp.roll(table, 1, 0)).any(1) | (place == 0)) & is_real
    total, group = starts.sum(dtype=np.int32), starts.cumsum(dtype=np.int32) - 1
    first = jnp.take(turn, true_places(starts, size), mode="fill", fill_value=size)
    if order == "seen":
        first, group = jnp.sort(first), jnp.argsort(jnp.argsort(first))[group].astype(np.int32)
    inverse = jnp.zeros_like(place).at[turn].set(jnp.where(is_real, group, 0))
    counts = jnp.zeros_like(place).at[group].add(is_real.astype(np.int32))
    return Groups(_rows(rows, first), jnp.where(place < total, first, 0), inverse, counts, total)


def unique(
    x: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    dtype: DTypeLike = "int64",
    *,
    size: int | None = None,
    name: str | None = None,
) -> Any:
    """The distinct elements of `x`, or its distinct slices along `axis`, sorted.

    Args:
        return_index: whether to add the position of each one's first appearance.
        return_inverse: whether to add the position in the result of each element or slice.
        return_counts: whether to add how often each appears.
        dtype: that of those three.
        size: the most that there may be, which compiled code needs. The results are then padded
            with zeros to `size`, and the count comes last. More is an error.

    Example:
        >>> values, count = F.unique(np.array([7, 2, 7]), size=3)
        >>> values.tolist(), int(count)
        ([2, 7, 0], 2)
    """
    x = array(x)
    x, axis = (x.ravel(), 0) if axis is None or not x.ndim else (x, axis_of(x, axis))
    found = equal_rows(jnp.moveaxis(x, axis, 0), x.shape[axis])
    kept = jnp.arange(_size("unique", found.total, size))
    results = [jnp.moveaxis(_rows(found.values, kept), 0, axis)]
    results += [cast(_rows(found.first, kept), dtype)] * return_index
    results += [cast(found.inverse, dtype)] * return_inverse
    results += [cast(_rows(found.counts, kept), dtype)] * return_counts
    results += [found.total] * (size is not None)
    return results[0] if len(results) == 1 else tuple(results)


def _check_counts(x: jax.Array, name: str) -> None:
    if x.ndim != 1 or not is_integer(x):
        raise ArgumentError(f"The {name}s must be a vector of integers, not {x.dtype}{x.shape}.")
    _faults.check(x < 0, f"A {name} cannot be negative, but one is {{}}.", x)


def bin_totals(x: jax.Array, weights: jax.Array, size: int) -> jax.Array:
    """For each number below `size`, the sum of the `weights` at the places where `x` has it."""
    _check_counts(x, "bin")
    return jnp.zeros(size, weights.dtype).at[x].add(weights, mode="drop")


def repeat_slices(x: jax.Array, repeats: jax.Array, axis: int, size: int) -> jax.Array:
    """Each slice along `axis` as often as `repeats` says, and then zeros up to `size`."""
    _check_counts(repeats, "repeat")
    ends = jnp.zeros(size, np.int32).at[repeats.cumsum()].add(1, mode="drop")
    return jnp.moveaxis(_rows(jnp.moveaxis(x, axis, 0), ends.cumsum()), 0, axis)
