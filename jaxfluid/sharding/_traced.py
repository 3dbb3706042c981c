"""Telling XLA, from inside jit, how to spread the work. On one device these do nothing."""

from typing import Any

import jax

from jaxfluid import _pytrees
from jaxfluid.sharding._rows import AXIS, by_row, is_row_sharded, replicated, unpad


def mesh_of(tree: Any) -> Any:
    """The abstract mesh on which a `Layout` has placed the traced arrays of `tree`, or None."""
    for leaf in _pytrees.leaves(tree):
        if isinstance(leaf, jax.core.Tracer):
            mesh = jax.typeof(leaf).sharding.mesh
            if mesh.auto_axes == (AXIS,) and mesh.size > 1:
                return mesh
    return None


def share_batch(batch: Any, mesh: Any) -> Any:
    """`batch` without padding, and with each device working on its own rows."""
    if mesh is None:
        return unpad(batch)

    def share(leaf: Any) -> Any:
        if is_row_sharded(leaf):
            leaf = unpad(leaf)
        elif not (isinstance(leaf, jax.core.Tracer) and leaf.ndim):
            return leaf
        elif leaf.shape[0] % mesh.size:
            # Otherwise XLA asks for a host array on a part of the axis, which JAX cannot express.
            leaf = constrain_sharding(leaf, mesh)
        return jax.lax.with_sharding_constraint(leaf, by_row(mesh))

    return _pytrees.tree_map(share, batch, is_leaf=is_row_sharded)


def constrain_sharding(tree: Any, mesh: Any) -> Any:
    """`tree` with each `RowSharded` split by row, and all its other arrays on every device."""
    if mesh is None:
        return tree

    def constrain(leaf: Any) -> Any:
        if is_row_sharded(leaf):
            return jax.lax.with_sharding_constraint(leaf, by_row(mesh))
        if isinstance(leaf, jax.core.Tracer):
            return jax.lax.with_sharding_constraint(leaf, replicated(mesh))
        return leaf

    return _pytrees.tree_map(constrain, tree, is_leaf=is_row_sharded)
