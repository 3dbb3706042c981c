"""A beam's way down the tree, whatever scores the nodes."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfluid.functional import take_rows
from jaxfluid.tdm._sampler import TreeTables
from jaxfluid.tdm.tree import CHILDREN, ITEM

# From a layer's number and nodes of it, `[B or 1, n]`, to their logits `[B, n]`.
Score = Callable[[int, jax.Array], jax.Array]


class Level(NamedTuple):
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


def descend(tables: TreeTables, score: Score, beam: int) -> Iterator[Level]:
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
        yield Level(layer, jnp.broadcast_to(nodes, logits.shape), logits, items, scored)


def best_leaves(
    levels: Iterable[Level], k: int, exclude: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The best `k` items that a beam kept, and their logits: `[B, k]`, padded with item -1.

    `exclude` is `[B, m]`: for each query, items to leave out, in rising order.
    """
    pool = [(level.items, level.logits) for level in levels if level.items is not None]
    items, logits = (jnp.concatenate(part, axis=1) for part in zip(*pool, strict=True))
    if exclude is not None:
        items = jnp.where(jax.vmap(_is_among)(items, exclude), -1, items)
    return _best(items, jnp.where(items >= 0, logits, -jnp.inf), k, fill=-1)


def kept_nodes(tables: TreeTables, score: Score, beam: int) -> tuple[jax.Array, jax.Array]:
    """The nodes that `descend` keeps, and their logits: `[B, L, beam]`, padded with node 0."""
    levels = {level.layer: level for level in descend(tables, score, beam)}
    layers = []
    for layer in range(len(tables.layer_sizes)):
        if layer in levels:
            nodes, logits = levels[layer].nodes, levels[layer].logits
        else:  # kept whole, so the descent had no need of its scores
            nodes = tables.nodes_on([layer])[None]
            logits = score(layer, nodes)
        layers.append(_best(jnp.broadcast_to(nodes, logits.shape), logits, beam, fill=0))
    nodes, logits = (jnp.stack(part, axis=1) for part in zip(*layers, strict=True))
    return nodes, logits


def _best(ids: jax.Array, logits: jax.Array, count: int, fill: int) -> tuple[jax.Array, jax.Array]:
    room = ((0, 0), (0, max(count - ids.shape[1], 0)))
    logits, best = jax.lax.top_k(jnp.pad(logits, room, constant_values=-jnp.inf), count)
    return jnp.take_along_axis(jnp.pad(ids, room, constant_values=fill), best, axis=1), logits


def _is_among(items: jax.Array, ordered: jax.Array) -> jax.Array:
    if len(ordered) > 32:
        return ordered.at[jnp.searchsorted(ordered, items)].get(mode="clip") == items
    # Written out, since XLA:CPU would store every comparison before it reduces them.
    return functools.reduce(operator.or_, (items == one for one in ordered))
