"""`SelectedRows`, and adding it to a table."""

import dataclasses
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp

from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.utils import check_integers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SelectedRows:
    """A table of `height` rows that is zero except for `values[i]` at row `rows[i]`.

    Repeated rows add up. jit needs fixed shapes, so unused slots stay in place with a row number
    outside `0 <= row < height`; their values count for nothing.

    Attributes:
        rows: integer `[n]`.
        values: `[n, ...]`.
        height: the number of rows in the whole table.
        merged: whether it is known that no row repeats.
    """

    rows: Any
    values: Any
    height: int = dataclasses.field(metadata={"static": True})
    merged: bool = dataclasses.field(default=False, kw_only=True, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole table."""
        return (self.height, *self.values.shape[1:])

    @property
    def dtype(self) -> Any:
        """The dtype of the values."""
        return self.values.dtype

    def to_dense(self) -> jax.Array:
        """The whole table, `[height, ...]`."""
        return _add_rows(jnp.zeros(self.shape, self.dtype), self)

    def merge(self) -> "SelectedRows":
        """The same table with each row in one slot, in ascending order, and zeros in the rest."""
        rows, values = _checked_rows(self), jnp.asarray(self.values)
        if self.merged or rows.size == 0:
            return dataclasses.replace(self, merged=True)
        count = rows.size
        rows = jnp.where((rows >= 0) & (rows < self.height), rows, self.height)
        unique, slots = jnp.unique(rows, return_inverse=True, size=count, fill_value=self.height)
        slots = jnp.where(rows < self.height, slots, count)
        sums = jnp.zeros_like(values).at[slots].add(values, mode="drop")
        return SelectedRows(unique, sums, self.height, merged=True)


def is_selected_rows(value: Any) -> TypeGuard[SelectedRows]:
    """Whether `value` is a `SelectedRows`; made for `is_leaf=` in `jax.tree` functions."""
    return isinstance(value, SelectedRows)


def densify(tree: Any) -> Any:
    """`tree` with each `SelectedRows` replaced by its whole table."""
    return jax.tree.map(
        lambda leaf: leaf.to_dense() if is_selected_rows(leaf) else leaf,
        tree,
        is_leaf=is_selected_rows,
    )


def apply_updates(params: Any, updates: Any) -> Any:
    """Add `updates` to `params`, like `optax.apply_updates`; an update may be a `SelectedRows`.

    Rows that an update does not name stay bit-identical. Under jit with `params` donated, the
    table is changed in place.
    """

    def add(path: Any, param: Any, update: Any) -> Any:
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

    return jax.tree.map_with_path(add, params, updates, is_leaf=lambda leaf: leaf is None)


def _add_rows(table: jax.Array, update: SelectedRows) -> jax.Array:
    values = jnp.asarray(update.values, table.dtype)
    return table.at[_checked_rows(update)].add(values, mode="drop", wrap_negative_indices=False)


def _checked_rows(selected: SelectedRows) -> jax.Array:
    check_integers(selected.rows, "SelectedRows.rows")
    rows = jnp.asarray(selected.rows)
    if not jnp.issubdtype(rows.dtype, jnp.integer):
        raise ArgumentTypeError(
            f"SelectedRows.rows must be integers, not {rows.dtype}. A stock optax transform scales "
            "row numbers as if they were gradients: use an optimizer of jf.optimizer, or wrap "
            "the transform in jf.optimizer.lazy."
        )
    if rows.shape != jnp.shape(selected.values)[:1]:
        raise ArgumentError(
            f"SelectedRows needs rows [n] and values [n, ...], got {rows.shape} and "
            f"{jnp.shape(selected.values)}."
        )
    return rows if rows.dtype.itemsize >= 4 else rows.astype(jnp.int32)
