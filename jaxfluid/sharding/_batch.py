"""Putting a batch of any size on the devices."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._inputs import check_integers
from jaxfluid.errors import ArgumentError
from jaxfluid.sharding._layout import Layout, MeshLike, as_layout
from jaxfluid.sharding._rows import (
    RowSharded,
    by_row,
    is_row_sharded,
    pad_rows,
    padded_height,
    shard_rows,
)


def place_batch(batch: Any, mesh: MeshLike = None) -> Any:
    """The pytree `batch`, the same on every process, with its arrays split along their first axis.

    An array that does not divide becomes a `RowSharded`. Steps and programs cut its padding off,
    so losses, batch norm and metrics never see it. Arrays that are placed already stay as they are.
    """
    layout = as_layout(mesh)
    if layout.size == 1:
        return batch
    check_integers(batch, "batch")

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | jax.Array) or isinstance(leaf, jax.core.Tracer):
            return leaf
        if getattr(getattr(leaf, "sharding", None), "mesh", None) == layout.mesh:
            return leaf
        if not (leaf.ndim and leaf.size) or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            return layout._place_split(leaf, {})
        return _plain_if_even(shard_rows(leaf, layout.mesh))

    return _pytrees.tree_map(place, batch, is_leaf=is_row_sharded)


def join_batch(rows: Any, counts: Sequence[int], mesh: MeshLike = None) -> Any:
    """`place_batch` of all processes' `rows`, joined in the order of the processes.

    Every process calls it, with a pytree of host arrays `[counts[jax.process_index()], ...]`.
    A count may be 0.
    """
    layout = as_layout(mesh)
    if layout.size == 1:
        return rows
    check_integers(rows, "batch")
    local = len(layout.mesh.local_devices)
    room = padded_height(max(counts), local)
    slots = np.concatenate([room * index + np.arange(n) for index, n in enumerate(counts)])

    def join(leaf: Any) -> Any:
        leaf = np.asarray(leaf)
        if leaf.shape[:1] != (own := counts[jax.process_index()],):
            raise ArgumentError(f"This process has {own} rows, but an array of shape {leaf.shape}.")
        spread = jax.make_array_from_process_local_data(by_row(layout.mesh), pad_rows(leaf, room))
        if len(slots) == len(spread):
            return spread
        return _plain_if_even(RowSharded(_close_up(spread, slots, layout), len(slots)))

    return _pytrees.tree_map(join, rows)


@functools.partial(jax.jit, static_argnums=2)
def _close_up(spread: jax.Array, slots: jax.Array, layout: Layout) -> jax.Array:
    rows = pad_rows(spread[slots], padded_height(len(slots), layout.size))
    return jax.lax.with_sharding_constraint(rows, by_row(layout.mesh))


def _plain_if_even(rows: RowSharded) -> Any:
    return rows.array if len(rows.array) == rows.height else rows
