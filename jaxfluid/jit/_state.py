"""Everything that training changes, as one pytree."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax

from jaxfluid.sharding import Layout, MeshLike, as_layout, is_row_sharded, unpad
from jaxfluid.sharding._rows import pad_rows
from jaxfluid.utils import check_integers, check_key


class TrainState(flax.struct.PyTreeNode):
    """Parameters, buffers, optimizer state, random key and step count; change it with `replace`."""

    params: dict[str, Any]
    buffers: dict[str, Any]
    opt_state: Any
    key: jax.Array
    step: jax.Array

    @classmethod
    def create(
        cls,
        params: Mapping[str, Any],
        buffers: Mapping[str, Any],
        optimizer: optax.GradientTransformation,
        key: jax.Array,
        *,
        copy: bool = True,
        mesh: MeshLike = None,
        tables: Collection[str] = (),
    ) -> "TrainState":
        """The state at step 0.

        A training step donates its state, so the arrays are copied. With `copy=False`, for huge
        tables, the first step deletes the caller's JAX arrays instead.

        `mesh` chooses the devices: by default those that `jf.init` put `params` on, or else all.
        The moments of a sharded table are made shard by shard. `tables` are the keys of sparse
        tables that come from elsewhere, such as a file, and that `mesh` may shard.
        """
        check_integers(buffers, "buffers")
        layout = as_layout(mesh, like=params)
        leaves = jax.tree.leaves((params, buffers, key))
        if not (layout.is_trivial or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)):
            given = set(map(id, leaves)) if copy else set()
            split = layout.tables_to_split(params, tables)
            params = layout.place_split(dict(params), split)
            rest = layout.place_split((dict(buffers), check_key(key), jnp.int32(0)), {})
            moments = _placed_moments(optimizer, params, layout, split)
            return _unshare(cls(params, rest[0], moments, *rest[1:]), given | {id(key)})
        own = jnp.array if copy else jnp.asarray
        params, buffers = jax.tree.map(own, (dict(params), dict(buffers)))
        state = cls(
            params, buffers, optimizer.init(params), jnp.array(check_key(key)), jnp.int32(0)
        )
        return _unshare(state)


def _placed_moments(optimizer: Any, params: Any, layout: Layout, split: Any) -> Any:
    def init(params: Any) -> Any:
        return optimizer.init(unpad(params))

    template = layout.place_split(jax.eval_shape(init, params), split)

    def padded(like: Any, moment: Any) -> Any:
        if is_row_sharded(like):
            return dataclasses.replace(like, array=pad_rows(moment, like.array.shape[0]))
        return moment

    def create(params: Any) -> Any:
        return jax.tree.map(padded, template, init(params), is_leaf=is_row_sharded)

    return jax.jit(create, out_shardings=layout.shardings(template))(params)


def _unshare(state: TrainState, kept: Collection[int] = ()) -> TrainState:
    """Copy any array that appears twice, since XLA cannot take one buffer as two donations.

    The arrays with the ids `kept` are copied too.
    """
    seen = set(kept)

    def unique(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and id(leaf) in seen:
            return jnp.array(leaf)
        seen.add(id(leaf))
        return leaf

    return jax.tree.map(unique, state)
