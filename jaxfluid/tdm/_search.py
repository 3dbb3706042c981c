"""Beam search: `search` and `beam_path` for `TDM`, then the descent, for any scorer of nodes."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxfluid import nn, sharding
from jaxfluid._checks import whole_number
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError
from jaxfluid.functional import take_rows
from jaxfluid.tdm._network import TDM, Scorer
from jaxfluid.tdm._sampler import TreeTables, sorted_positions
from jaxfluid.tdm.tree import CHILDREN, ITEM

# From a layer's number and nodes of it, `[B or 1, n]`, to their logits `[B, n]`.
ScoreFn = Callable[[int, jax.Array], jax.Array]
# Items or nodes, and their scores or logits, best first.
Ranking = tuple[jax.Array, jax.Array]

# Many queries are searched in blocks, which bounds the memory. A CPU's block stays in its cache.
_CPU_BLOCK = 128
# An accelerator's holds about this many elements of its candidates' embeddings.
ACCELERATOR_ELEMENTS = 2**27


def search(
    model: TDM,
    params: Mapping[str, PyTree],
    buffers: Mapping[str, PyTree],
    queries: ArrayLike,
    k: int = 50,
    *,
    beam: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Finds the best `k` items for each query by beam search.

    Each layer keeps its best `beam` nodes and passes their children on. The leaves kept on any
    layer compete for the answer. A beam as wide as the widest layer scores every item.

    Args:
        model: The network.
        params: Its parameters.
        buffers: Its buffers, which hold the tree.
        queries: `[B, input_emb_size]`.
        k: How many items to return for each query.
        beam: How many nodes to keep on each layer: at least `k`, which is the default.

    Returns:
        `(items, scores)`, both `[B, k]`, best first. Empty slots have item -1 and score 0.

    Example:
        >>> model = jf.tdm.TDM(jf.tdm.Tree.balanced(4), input_emb_size=3)
        >>> params, buffers = jf.init(model, jax.random.key(0))
        >>> items, scores = jf.tdm.search(model, params, buffers, jnp.ones((5, 3)), k=2)
        >>> items.shape
        (5, 2)
    """
    found = _search(model, params, buffers, as_array(queries), *checked_widths(k, beam))
    sharding.block_on_cpu_devices(found)
    return found


def beam_path(
    model: TDM,
    params: Mapping[str, PyTree],
    buffers: Mapping[str, PyTree],
    queries: ArrayLike,
    *,
    beam: int = 50,
) -> tuple[jax.Array, jax.Array]:
    """The nodes that `search` keeps for `queries` (`[B, I]`): `(nodes, scores)`, `[B, L, beam]`.

    `nodes[b, l]` are from `model.tree.layers[l]`, best first. Empty slots have node 0 and score 0.
    An item is lost on the first layer that lacks its node in `model.tree.travel[item]`.
    """
    found = _beam_path(model, params, buffers, as_array(queries), whole_number("beam", beam))
    sharding.block_on_cpu_devices(found)
    return found


def beam_search(net: TDM, queries: jax.Array, k: int, beam: int) -> Ranking:
    """`search` on a bound model."""
    items, logits = best_leaves(descend(net.tables, _score_fn(net, queries), beam), k)
    return items, jax.nn.sigmoid(logits)


def checked_widths(k: int, beam: int | None) -> tuple[int, int]:
    """`k` and `beam`, which defaults to `k`."""
    k = whole_number("k", k)
    beam = k if beam is None else whole_number("beam", beam)
    if beam < k:
        raise ArgumentError(f"A search needs k <= beam, but k is {k} and beam is {beam}.")
    return k, beam


def as_array(queries: ArrayLike) -> ArrayLike:
    """jit would take each number in a list for an argument of its own."""
    return jnp.asarray(queries) if isinstance(queries, list | tuple) else queries


@functools.partial(jax.jit, static_argnums=(0, 4, 5))
def _search(
    model: TDM, params: nn.StateDict, buffers: nn.StateDict, queries: jax.Array, k: int, beam: int
) -> Ranking:
    mesh, queries = sharding.mesh_of(params), sharding.unpad(queries)

    def search_block(block: jax.Array) -> Ranking:
        block = sharding.share_batch(block, mesh)
        found, _ = nn.apply(model, params, buffers, block, k, beam, method=beam_search)
        return sharding.constrain_sharding(found, mesh)

    tree = model.tree
    candidates = min(beam * tree.branching, max(tree.layer_sizes))
    return in_blocks(search_block, queries, candidates * model.node_emb_size)


def in_blocks(
    search_block: Callable[[jax.Array], Ranking], queries: jax.Array, elements: int
) -> Ranking:
    """Searches block by block. A query's candidates on one layer have at most `elements`."""

    def by(size: int) -> Ranking:
        count, width = queries.shape
        if count <= size:
            return search_block(queries)
        blocks = jnp.pad(queries, ((0, -count % size), (0, 0))).reshape(-1, size, width)
        items, scores = (jax.lax.collapse(x, 0, 2) for x in jax.lax.map(search_block, blocks))
        return items[:count], scores[:count]

    if queries.ndim != 2 or is_symbolic_dim(queries.shape[0]) or len(queries) <= 2 * _CPU_BLOCK:
        return search_block(queries)
    blocks = math.ceil(len(queries) * elements / ACCELERATOR_ELEMENTS)
    multiple = math.ceil(len(queries) / (blocks * _CPU_BLOCK))
    return jax.lax.platform_dependent(
        cpu=lambda: by(_CPU_BLOCK), default=lambda: by(multiple * _CPU_BLOCK)
    )


@functools.partial(jax.jit, static_argnums=(0, 4))
def _beam_path(
    model: TDM, params: nn.StateDict, buffers: nn.StateDict, queries: jax.Array, beam: int
) -> Ranking:
    mesh = sharding.mesh_of(params)
    queries = sharding.share_batch(sharding.unpad(queries), mesh)
    found, _ = nn.apply(model, params, buffers, queries, beam, method=_kept_nodes)
    return sharding.constrain_sharding(found, mesh)


def _kept_nodes(net: TDM, queries: jax.Array, beam: int) -> Ranking:
    """`beam_path` on a bound model."""
    tables, score = net.tables, _score_fn(net, queries)
    levels = {level.layer: level for level in descend(tables, score, beam)}
    layers = []
    for layer in range(len(tables.layer_sizes)):
        if layer in levels:
            nodes, logits = levels[layer].nodes, levels[layer].logits
        else:  # kept whole, so the descent had no need of its scores
            nodes = tables.nodes_on([layer])[None]
            logits = score(layer, nodes)
        layers.append(_top_k(jnp.broadcast_to(nodes, logits.shape), logits, beam, fill=0))
    nodes, logits = (jnp.stack(part, axis=1) for part in zip(*layers, strict=True))
    return nodes, jax.nn.sigmoid(logits)


def _score_fn(net: TDM, queries: jax.Array) -> ScoreFn:
    scorer = Scorer(net, queries)
    table = net.table if sharding.is_row_sharded(net.table) else jnp.asarray(net.table)

    def score(layer: int, nodes: jax.Array) -> jax.Array:
        terms = _node_terms(table, nodes, net.tree.layers[layer], scorer.node_weight(layer))
        return scorer.layer_logits(layer, terms)

    return score


def _node_terms(
    table: jax.Array | sharding.RowSharded, nodes: jax.Array, ids: np.ndarray, weight: jax.Array
) -> jax.Array:
    """`table[nodes] @ weight`, for nodes `[B, n]` of the layer that has `ids`."""
    low, high = int(ids.min()), int(ids.max()) + 1

    def by_row() -> jax.Array:  # the queries' beams overlap, so multiply each row only once
        # To slice a sharded table, XLA would move whole shards.
        if isinstance(table, sharding.RowSharded) or sharding.mesh_of(table) is not None:
            rows = take_rows(table, jnp.arange(low, high))
        else:
            rows = table[low:high]
        return take_rows(rows @ weight, nodes - low)

    def by_node() -> jax.Array:
        return (take_rows(table, nodes.ravel()) @ weight).reshape(*nodes.shape, len(weight))

    if is_symbolic_dim(nodes.size):  # an export, in which XLA chooses once it knows the batch
        return jax.lax.cond(high - low < jnp.asarray(nodes.size), by_row, by_node)
    return by_row() if high - low < nodes.size else by_node()


class BeamLevel(NamedTuple):
    """What a beam keeps on one layer, each `[B, n]`. Node 0 pads, with a logit of minus infinity.

    Attributes:
        items: each node's item, or -1 if it is no leaf. None on a layer that cannot have leaves.
        scored: how many nodes were scored for each query.
    """

    layer: int
    nodes: jax.Array
    logits: jax.Array
    items: jax.Array | None
    scored: int


def descend(tables: TreeTables, score: ScoreFn, beam: int) -> Iterator[BeamLevel]:
    """Keeps the best `beam` nodes of each layer, and all the candidates of the last.

    A layer that fits in the beam and has no leaves is passed without scoring.
    """
    sizes, branching = tables.layer_sizes, tables.info.shape[1] - CHILDREN
    children = None  # of the beam's nodes, or None while the beam holds whole layers
    for layer, size in enumerate(sizes):
        is_last = layer == len(sizes) - 1
        may_have_leaves = is_last or sizes[layer + 1] <= (size - 1) * branching
        prunes = not is_last and (children is not None or size > beam)
        if not (prunes or may_have_leaves):
            continue
        nodes = tables.nodes_on([layer])[None] if children is None else children
        logits, scored = jnp.where(nodes > 0, score(layer, nodes), -jnp.inf), nodes.shape[1]
        if prunes:
            logits, best = jax.lax.top_k(logits, beam)
            nodes = jnp.take_along_axis(nodes, best, axis=1, mode="clip")
        info, items = take_rows(tables.info, nodes, fill=0), None
        if prunes:
            children = jnp.where(nodes[..., None] > 0, info[..., CHILDREN:], 0)
            children = jax.lax.collapse(children, 1)
        if may_have_leaves:
            items = jnp.where((nodes > 0) & (info[..., CHILDREN] == 0), info[..., ITEM], -1)
            items = jnp.broadcast_to(items, logits.shape)
        yield BeamLevel(layer, jnp.broadcast_to(nodes, logits.shape), logits, items, scored)


def best_leaves(levels: Iterable[BeamLevel], k: int, exclude: jax.Array | None = None) -> Ranking:
    """The best `k` items that a beam kept, and their logits: `[B, k]`, padded with item -1.

    `exclude` is `[B, m]`: for each query, items to leave out, in rising order.
    """
    pool = [(level.items, level.logits) for level in levels if level.items is not None]
    items, logits = (jnp.concatenate(part, axis=1) for part in zip(*pool, strict=True))
    if exclude is not None:
        items = jnp.where(jax.vmap(_is_among)(items, exclude), -1, items)
    return _top_k(items, jnp.where(items >= 0, logits, -jnp.inf), k, fill=-1)


def _top_k(ids: jax.Array, logits: jax.Array, count: int, fill: int) -> Ranking:
    room = ((0, 0), (0, max(count - ids.shape[1], 0)))
    logits, best = jax.lax.top_k(jnp.pad(logits, room, constant_values=-jnp.inf), count)
    return jnp.take_along_axis(jnp.pad(ids, room, constant_values=fill), best, axis=1), logits


def _is_among(items: jax.Array, ordered: jax.Array) -> jax.Array:
    if len(ordered) > 32:
        return ordered.at[sorted_positions(ordered, items)].get(mode="clip") == items
    # Written out, since XLA:CPU would store every comparison before it reduces them.
    return functools.reduce(operator.or_, (items == one for one in ordered))
