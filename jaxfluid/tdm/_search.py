"""Beam search with the TDM network."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxfluid import nn
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._embedding import take_rows
from jaxfluid.sharding import is_row_sharded, unpad
from jaxfluid.sharding._pace import keep_pace
from jaxfluid.sharding._traced import mesh_of, settle, share_batch
from jaxfluid.tdm._beam import best_leaves, descend
from jaxfluid.tdm._model import TDM

# Many queries are searched in blocks, which bounds the memory and keeps it in the cache.
_BLOCK = 128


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
    found = _search(model, params, buffers, queries, int(k), int(beam))
    keep_pace(found)
    return found


@partial(jax.jit, static_argnums=(0, 4, 5))
def _search(model: TDM, params: Any, buffers: Any, queries: Any, k: int, beam: int) -> Any:
    mesh, queries = mesh_of(params), unpad(queries)

    def search_block(block: jax.Array) -> Any:
        block = share_batch(block, mesh)
        return settle(nn.apply(model, params, buffers, block, k, beam, method=beam_search)[0], mesh)

    if queries.ndim != 2 or is_symbolic_dim(queries.shape[0]) or len(queries) <= 2 * _BLOCK:
        return search_block(queries)
    count, width = queries.shape
    blocks = jnp.pad(queries, ((0, -count % _BLOCK), (0, 0))).reshape(-1, _BLOCK, width)
    return tuple(part.reshape(-1, k)[:count] for part in jax.lax.map(search_block, blocks))


def beam_search(net: TDM, queries: jax.Array, k: int, beam: int) -> tuple[jax.Array, jax.Array]:
    """`search` on a bound model."""
    scorer = net.scorer(queries)
    table: Any = net.table if is_row_sharded(net.table) else jnp.asarray(net.table)

    def score(layer: int, nodes: jax.Array) -> jax.Array:
        terms = _node_terms(table, nodes, net.tree.layers[layer], scorer.node_weight(layer))
        return scorer.layer_logits(layer, terms)

    items, logits = best_leaves(descend(net.tables, score, beam), k)
    return items, jax.nn.sigmoid(logits)


def _node_terms(
    table: jax.Array, nodes: jax.Array, ids: np.ndarray, weight: jax.Array
) -> jax.Array:
    """`table[nodes] @ weight`, for nodes `[B, n]` of the layer that has `ids`."""
    low, high = int(ids.min()), int(ids.max()) + 1

    def by_row() -> jax.Array:  # the queries' beams overlap, so multiply each row only once
        # To slice a sharded table, XLA would move whole shards.
        whole = mesh_of(table) is None and not is_row_sharded(table)
        rows = table[low:high] if whole else take_rows(table, jnp.arange(low, high))
        return take_rows(rows @ weight, nodes - low)

    def by_node() -> jax.Array:
        return (take_rows(table, nodes.ravel()) @ weight).reshape(*nodes.shape, len(weight))

    if is_symbolic_dim(nodes.size):  # an export, in which XLA chooses once it knows the batch
        return jax.lax.cond(high - low < jnp.asarray(nodes.size), by_row, by_node)
    return by_row() if high - low < nodes.size else by_node()
