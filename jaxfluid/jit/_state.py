"""Everything that training changes, as one pytree."""

from collections.abc import Mapping
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax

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
    ) -> "TrainState":
        """The state at step 0.

        A training step donates its state, so the arrays are copied. With `copy=False`, for huge
        tables, the first step deletes the caller's JAX arrays instead.
        """
        check_integers(buffers, "buffers")
        own = jnp.array if copy else jnp.asarray
        params, buffers = jax.tree.map(own, (dict(params), dict(buffers)))
        state = cls(
            params, buffers, optimizer.init(params), jnp.array(check_key(key)), jnp.int32(0)
        )
        return _unshare(state)


def _unshare(state: TrainState) -> TrainState:
    """Copy any array that appears twice, since XLA cannot take one buffer as two donations."""
    seen: set[int] = set()

    def unique(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and id(leaf) in seen:
            return jnp.array(leaf)
        seen.add(id(leaf))
        return leaf

    return jax.tree.map(unique, state)
