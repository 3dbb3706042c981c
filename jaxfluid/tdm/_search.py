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
from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError
from jaxfluid.functional import take_rows
from jaxfluid.sharding import (
    block_on_cpu_devices,
    constrain_sharding,
    is_row_sharded,
    mesh_of,
    share_batch,
    unpad,
)
from jaxfluid.tdm._beam import Score, best_leaves, descend, kept_nodes
from jaxfluid.tdm._model import TDM, scorer_for

# Many queries are searched in blocks, which bounds the memory and keeps it in the cache.
_BLOCK = 128


def search(
    model: TDM,
    params: Mapping[str, Any],
    buffers: Mapping[str, Any],
    queries: ArrayLike,
    k: int = 50,
    *,
    beam: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The best `k` items for each of `queries` (`[B, I]`): `(items, scores)`, both `[B, k]`.

    Each layer keeps its best `beam` nodes (by default `k`) and passes their children on. The leaves
    kept on any layer compete for the answer, best first. Empty slots have item -1 and score 0.
    A beam as wide as the widest layer scores every item.
    """
    k = whole_number("k", k)
    beam = k if beam is None else whole_number("beam", beam)
    if beam < k:
        raise ArgumentError(f"A search needs k <= beam, but k is {k} and beam is {beam}.")
    found = _search(model, params, buffers, _as_array(queries), k, beam)
    block_on_cpu_devices(found)
    return found


def beam_path(
    model: TDM,
    params: Mapping[str, Any],
    buffers: Mapping[str, Any],
    queries: ArrayLike,
    *,
    beam: int = 50,
) -> tuple[jax.Array, jax.Array]:
    """The nodes that `search` keeps for `queries` (`[B, I]`): `(nodes, scores)`, `[B, L, beam]`.

    `nodes[b, l]` are from `model.tree.layers[l]`, best first. Empty slots have node 0 and score 0.
    An item is lost on the first layer that lacks its node in `model.tree.travel[item]`.
    """
    found = _beam_path(model, params, buffers, _as_array(queries), whole_number("beam", beam))
    block_on_cpu_devices(found)
    return found


def _as_array(queries: ArrayLike) -> ArrayLike:
    # jit would take each number in a list for an argument of its own.
    return jnp.asarray(queries) if isinstance(queries, list | tuple) else queries


@partial(jax.jit, static_argnums=(0, 4, 5))
def _search(model: TDM, params: Any, buffers: Any, queries: Any, k: int, beam: int) -> Any:
    mesh, queries = mesh_of(params), unpad(queries)

    def search_block(block: jax.Array) -> Any:
        block = share_batch(block, mesh)
        return constrain_sharding(
            nn.apply(model, params, buffers, block, k, beam, method=beam_search)[0], mesh
        )

    if queries.ndim != 2 or is_symbolic_dim(queries.shape[0]) or len(queries) <= 2 * _BLOCK:
        return search_block(queries)
    count, width = queries.shape
    blocks = jnp.pad(queries, ((0, -count % _BLOCK), (0, 0))).reshape(-1, _BLOCK, width)
    return tuple(part.reshape(-1, k)[:count] for part in jax.lax.map(search_block, blocks))


@partial(jax.jit, static_argnums=(0, 4))
def _beam_path(model: TDM, params: Any, buffers: Any, queries: Any, beam: int) -> Any:
    def path(net: TDM, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
        nodes, logits = kept_nodes(net.tables, _scoring(net, queries), beam)
        return nodes, jax.nn.sigmoid(logits)

    mesh = mesh_of(params)
    queries = share_batch(unpad(queries), mesh)
    return constrain_sharding(nn.apply(model, params, buffers, queries, method=path)[0], mesh)


def beam_search(net: TDM, queries: jax.Array, k: int, beam: int) -> tuple[jax.Array, jax.Array]:
    """`search` on a bound model."""
    items, logits = best_leaves(descend(net.tables, _scoring(net, queries), beam), k)
    return items, jax.nn.sigmoid(logits)


def _scoring(net: TDM, queries: jax.Array) -> Score:
    scorer = scorer_for(net, queries)
    table: Any = net.table if is_row_sharded(net.table) else jnp.asarray(net.table)

    def score(layer: int, nodes: jax.Array) -> jax.Array:
        terms = _node_terms(table, nodes, net.tree.layers[layer], scorer.node_weight(layer))
        return scorer.layer_logits(layer, terms)

    return score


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
