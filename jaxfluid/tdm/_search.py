"""Beam search down the tree."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid import nn
from jaxfluid.errors import ArgumentError
from jaxfluid.tdm._model import TDM
from jaxfluid.tdm._tree_checks import CHILDREN, ITEM


def search(
    model: TDM,
    params: Mapping[str, Any],
    buffers: Mapping[str, Any],
    queries: ArrayLike,
    k: int = 50,
    beam: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The best `k` items for each of `queries` (`[B, I]`): `(items, scores)`, both `[B, k]`.

    Each layer keeps its best `beam` nodes (by default `k`) and passes their children on. The leaves
    kept on any layer compete for the answer, best first. Empty slots have item -1 and score 0.
    A beam as wide as the widest layer scores every item.
    """
    beam = k if beam is None else beam
    if not (hasattr(k, "__index__") and hasattr(beam, "__index__") and 1 <= k <= beam):
        raise ArgumentError(f"k and beam must be whole numbers, 1 <= k <= beam; got {k}, {beam}.")
    if isinstance(queries, list):
        queries = jnp.asarray(queries)
    return _search(model, params, buffers, queries, int(k), int(beam))


@partial(jax.jit, static_argnums=(0, 4, 5))
def _search(model: TDM, params: Any, buffers: Any, queries: Any, k: int, beam: int) -> Any:
    return nn.apply(model, params, buffers, queries, k, beam, method=beam_search)[0]


def beam_search(net: TDM, queries: jax.Array, k: int, beam: int) -> tuple[jax.Array, jax.Array]:
    """`search` on a bound model."""
    scorer, tables, table = net.scorer(queries), net.tables, jnp.asarray(net.table)
    batch, sizes, branching = scorer.batch_size, tables.layer_sizes, net.tree.branching
    pool_items, pool_logits = [jnp.full((batch, k), -1)], [jnp.full((batch, k), -jnp.inf)]
    kept = None  # the beam's rows of `info`, or None while it holds whole layers
    for layer, size in enumerate(sizes):
        is_last = layer == len(sizes) - 1
        may_have_leaves = is_last or sizes[layer + 1] <= (size - 1) * branching
        prunes = not is_last and (kept is not None or size > beam)
        if not (prunes or may_have_leaves):
            continue
        nodes = (
            tables.layer(layer)[None]
            if kept is None
            else kept.reshape(batch, kept.shape[1] * branching)
        )
        logits = jnp.where(nodes > 0, scorer.layer_logits(layer, table[nodes]), -jnp.inf)
        nodes = jnp.broadcast_to(nodes, logits.shape)
        if prunes:
            logits, best = jax.lax.top_k(logits, beam)
            nodes = jnp.take_along_axis(nodes, best, axis=1)
        info = tables.info[nodes]
        if prunes:
            kept = jnp.where(nodes[..., None] > 0, info[..., CHILDREN:], 0)
        if may_have_leaves:
            is_leaf = (nodes > 0) & (info[..., CHILDREN] == 0)
            pool_items.append(jnp.where(is_leaf, info[..., ITEM], -1))
            pool_logits.append(jnp.where(is_leaf, logits, -jnp.inf))
    logits, best = jax.lax.top_k(jnp.concatenate(pool_logits, axis=1), k)
    return jnp.take_along_axis(jnp.concatenate(pool_items, axis=1), best, axis=1), jax.nn.sigmoid(
        logits
    )
