"""Table lookups that never wrap or clamp an id."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid._jaxprs import SPARSE_LOOKUP_SCOPE
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.sharding import is_row_sharded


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
    x: ArrayLike, weight: ArrayLike, padding_idx: int | None = None, sparse: bool = False
) -> jax.Array:
    """Rows `x` (integer `[...]`) of `weight` (`[height, width]`), as `[..., width]`.

    Row `padding_idx` (negative counts from the end) reads as zeros and gets no gradient. With
    `sparse`, `jf.value_and_grad` gives `weight` a `SelectedRows` gradient. An id out of range is
    an error.
    """
    check_padding_idx(padding_idx)
    table: Any = weight if is_row_sharded(weight) else jnp.asarray(weight)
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
    table: jax.Array, ids: jax.Array, *, sparse: bool = False, fill: float = np.nan
) -> jax.Array:
    """Rows `ids` of `table`; an id out of range reads as `fill` and gets no gradient."""
    if is_row_sharded(table):  # its padding rows are out of range too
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
