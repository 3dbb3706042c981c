"""The training loss: on each layer, a softmax over the path's node and its rivals."""

import math

import jax
import jax.numpy as jnp

from jaxfluid.tdm._beam import Score, descend
from jaxfluid.tdm._sampler import TreeTables, draw_negatives, item_paths
from jaxfluid.tdm.recommender._model import Network


def layer_losses(net: Network, items: jax.Array, depths: jax.Array) -> list[jax.Array]:
    """Each layer's mean cross-entropy, top first, over rows that `packed` made."""
    tables, settings = net.scorer.tables, net.settings
    queries = net.encode(items[:, :-1], depths)
    paths = item_paths(tables, items[:, settings.history :].ravel())
    # The inner nodes learn to follow the encoder, but do not pull it away from what suits the
    # leaves. So the quality of brute force does not depend on the tree.
    inner, leaves = net.scoring(jax.lax.stop_gradient(queries)), net.scoring(queries)
    shared = _shared_negatives(tables, paths, settings.negatives, net.next_key())
    close = _beam_negatives(tables, inner, settings.beam_negatives)
    counted = depths.ravel() > 0  # a user's first event has no history
    losses = []
    for layer, size in enumerate(tables.layer_sizes):
        score = leaves if layer == len(paths) - 1 else inner
        hard = close.get(layer) if len(shared[layer]) < size else None
        each = _cross_entropy(score, layer, size, paths[layer][:, None], shared[layer][None], hard)
        losses.append(jnp.where(counted, each, 0).sum() / jnp.maximum(counted.sum(), 1))
    return losses


def _shared_negatives(
    tables: TreeTables, paths: jax.Array, count: int, key: jax.Array
) -> list[jax.Array]:
    """For each layer, rivals for the whole batch: `count` uniform draws, or all of a small one."""
    each = -(-count // paths.shape[1])
    counts = [each if size > 2 * count else 0 for size in tables.layer_sizes]
    drawn = draw_negatives(tables, paths, counts, key).nodes if any(counts) else None
    return [
        drawn[layer].ravel()[:count] if drawn is not None and wide else tables.nodes_on([layer])
        for layer, wide in enumerate(counts)
    ]


def _beam_negatives(tables: TreeTables, score: Score, count: int) -> dict[int, jax.Array]:
    """By layer, the nodes `[B, count]` that a beam of that width ranks highest now."""
    if not count:
        return {}

    def fixed(layer: int, nodes: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(score(layer, nodes))

    found = {}
    for level in descend(tables, fixed, count):
        _, best = jax.lax.top_k(level.logits, min(count, level.logits.shape[1]))
        found[level.layer] = jnp.take_along_axis(level.nodes, best, axis=1)
    return found


def _cross_entropy(
    score: Score, layer: int, size: int, path: jax.Array, shared: jax.Array, hard: jax.Array | None
) -> jax.Array:
    """An estimate of the softmax loss `[B]` over all `size` nodes of a layer.

    The path's node `[B, 1]` and the `hard` ones count for themselves. The `shared` ones, `[1, n]`,
    stand in for all the others.
    """
    own = path if hard is None else jnp.concatenate([path, jnp.where(hard == path, 0, hard)], 1)
    exact = jnp.where(own > 0, score(layer, own), -jnp.inf)
    sampled = score(layer, shared) + math.log(size / shared.shape[1])
    for column in own.T:
        sampled = jnp.where(shared == column[:, None], -1e9, sampled)
    total = jnp.logaddexp(jax.nn.logsumexp(exact, 1), jax.nn.logsumexp(sampled, 1))
    return total - exact[:, 0]
