"""Reads a checkpoint so that its sharded tables are never whole in one place."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid import checkpoint
from jaxfluid.sharding import Layout, shard_rows


def split_template(
    path: Path, layout: Layout | None, tables: Collection[str], keys: Sequence[str] | None = None
) -> Any:
    """A `like=` that reads those of `tables` that `layout` splits, and their moments, by shard.

    All else goes to the host. None, which means no template, if there is nothing to split.
    """
    if layout is None or layout.size == 1 or not checkpoint.is_checkpoint(path):
        return None
    stored = checkpoint.read_shapes(path, keys=keys)

    def is_split(where: Any, leaf: Any) -> bool:
        names = [getattr(entry, "key", "") for entry in where]
        return np.ndim(leaf) == 2 and any(n in tables and layout._splits(n, leaf) for n in names)

    def template(where: Any, leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if is_split(where, leaf):
            return shard_rows(leaf, layout.mesh)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            return leaf
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    if not any(is_split(*pair) for pair in jax.tree.leaves_with_path(stored)):
        return None
    return jax.tree.map_with_path(template, stored)
