"""`SelectedRows`, and adding it to a table."""

import dataclasses
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree, tree_map
from jaxfluid._repr import brief, is_readable
from jaxfluid.errors import ArgumentError, ArgumentTypeError

_MOST_ROWS_SHOWN = 16
_GOLDEN = np.uint32(2654435761)  # 2**32 / the golden ratio, which spreads neighbours far apart


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SelectedRows:
    """A table of `height` rows that is zero except for `values[i]` at row `rows[i]`.

    Repeated rows add up. jit needs fixed shapes, so unused entries stay in place with a row number
    outside `0 <= row < height`; their values count for nothing.

    Attributes:
        rows: integer `[n]`.
        values: `[n, ...]`.
        height: the number of rows in the whole table.
        merged: whether it is known that no row repeats.

    Example:
        >>> grad = jf.SelectedRows(jnp.array([2, 0, 2]), jnp.array([1.0, 5.0, 3.0]), height=4)
        >>> grad.to_dense().tolist()
        [5.0, 0.0, 4.0, 0.0]
    """

    rows: Any
    values: Any
    height: int = dataclasses.field(metadata={"static": True})
    merged: bool = dataclasses.field(default=False, kw_only=True, metadata={"static": True})

    def __repr__(self) -> str:
        listed = is_readable(self.rows) and self.rows.size <= _MOST_ROWS_SHOWN
        rows, values = self.rows.tolist() if listed else brief(self.rows), brief(self.values)
        merged = ", merged=True" if self.merged else ""
        return f"SelectedRows(rows={rows}, values={values}, height={self.height}{merged})"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole table."""
        return (self.height, *self.values.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return jnp.result_type(self.values)

    def to_dense(self) -> jax.Array:
        """The whole table, `[height, ...]`."""
        return _add_rows(jnp.zeros(self.shape, self.dtype), self)

    def merge(self) -> "SelectedRows":
        """The same table with each row summed into its first entry, and zeros in the others."""
        rows, values = _checked_rows(self), jnp.asarray(self.values)
        if self.merged or rows.size == 0:
            return dataclasses.replace(self, merged=True)
        first = _first_occurrences(rows, (rows >= 0) & (rows < self.height))
        is_first = first == jnp.arange(rows.size)
        sums = jnp.where(jnp.expand_dims(is_first, range(1, values.ndim)), values, 0)
        sums = sums.at[jnp.where(is_first, rows.size, first)].add(values, mode="drop")
        return SelectedRows(jnp.where(is_first, rows, self.height), sums, self.height, merged=True)


def is_selected_rows(value: object) -> TypeGuard[SelectedRows]:
    """Whether `value` is a `SelectedRows`; made for `is_leaf=` in `jax.tree` functions."""
    return isinstance(value, SelectedRows)


def densify(tree: PyTree) -> PyTree:
    """`tree` with each `SelectedRows` replaced by its whole table, `[height, ...]`."""
    return tree_map(
        lambda x: x.to_dense() if is_selected_rows(x) else x, tree, is_leaf=is_selected_rows
    )


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Add `updates` to `params`, like `optax.apply_updates`; an update may be a `SelectedRows`.

    Each update has its parameter's shape, and the result has the shapes and dtypes of `params`.
    Rows that an update does not name stay bit-identical. Under jit with `params` donated, the
    table is changed in place.
    """

    def add(path: KeyPath, param: PyTree, update: PyTree) -> jax.Array | None:
        if param is None or update is None:
            return param
        param = jnp.asarray(param)
        if not is_selected_rows(update):
            return (param + update).astype(param.dtype)
        if update.shape != param.shape:
            raise ArgumentError(
                f"The update of params{jax.tree_util.keystr(path)} is for a table of shape "
                f"{update.shape}, but the parameter has shape {param.shape}."
            )
        return _add_rows(param, update)

    sums = jax.tree.map_with_path(add, params, updates, is_leaf=lambda leaf: leaf is None)
    return tree_map(lambda _, new: new, params, sums)  # whose dicts keep their order


def set_rows(table: jax.Array, update: SelectedRows) -> jax.Array:
    """`table` with its rows replaced by those of `update`, which is merged."""
    return _scatter("set", table, update)


def _add_rows(table: jax.Array, update: SelectedRows) -> jax.Array:
    return _scatter("add", table, update)


def _scatter(method: str, table: jax.Array, update: SelectedRows) -> jax.Array:
    rows = _checked_rows(update)
    if update.merged:
        # With no repeats, even among unused entries, an accelerator needs no atomic writes.
        used = (rows >= 0) & (rows < update.height)
        rows = jnp.where(used, rows.astype(int), ~jnp.arange(rows.size))
    return getattr(table.at[rows], method)(
        jnp.asarray(update.values, table.dtype),
        mode="drop",
        unique_indices=update.merged,
        wrap_negative_indices=False,
    )


def _checked_rows(selected: SelectedRows) -> jax.Array:
    check_integers(selected.rows, "SelectedRows.rows")
    rows = jnp.asarray(selected.rows)
    if not jnp.issubdtype(rows.dtype, jnp.integer):
        raise ArgumentTypeError(
            f"SelectedRows.rows must be integers, not {rows.dtype}. A stock optax transform scales "
            "row numbers as if they were gradients: use an optimizer of jf.optimizer, give it "
            "jf.sparse.densify(grads), or wrap an element-wise one in jf.optimizer.lazy."
        )
    if rows.shape != jnp.shape(selected.values)[:1]:
        raise ArgumentError(
            f"SelectedRows needs rows [n] and values [n, ...], got {rows.shape} and "
            f"{jnp.shape(selected.values)}."
        )
    return rows if rows.dtype.itemsize >= 4 else rows.astype(jnp.int32)


@jax.jit
def _first_occurrences(rows: jax.Array, used: jax.Array) -> jax.Array:
    """For each used entry the index of the first with its row, and `len(rows)` for the others."""
    # XLA sorts slowly on CPU, while a GPU must ask the host before each round of a loop.
    return jax.lax.platform_dependent(rows, used, cpu=_first_by_hashing, default=_first_by_sorting)


def _first_by_sorting(rows: jax.Array, used: jax.Array) -> jax.Array:
    entries = jnp.arange(rows.size, dtype=jnp.int32)
    ordered, order = jax.lax.sort_key_val(rows, entries)
    starts = jax.lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), entries, 0))
    return jnp.where(used, entries.at[order].set(order[starts], unique_indices=True), rows.size)


def _first_by_hashing(rows: jax.Array, used: jax.Array) -> jax.Array:
    """In each round the pending entries claim a bucket, and those with the winner's row are done.

    The first claimant wins.
    """
    count = rows.size
    bits = min((4 * count).bit_length(), 30)
    entries = jnp.arange(count, dtype=jnp.int32)

    def probe(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        first, pending, multiplier = carry
        buckets = ((rows.astype(jnp.uint32) * multiplier) >> (32 - bits)).astype(jnp.int32)
        claims = jnp.full(1 << bits, count, jnp.int32)
        winners = claims.at[buckets].min(jnp.where(pending, entries, count))[buckets]
        done = pending & (rows.at[winners].get(mode="clip") == rows)
        return jnp.where(done, winners, first), pending & ~done, multiplier * _GOLDEN

    start: PyTree = (jnp.full_like(entries, count), used, _GOLDEN)
    return jax.lax.while_loop(lambda carry: carry[1].any(), probe, start)[0]
