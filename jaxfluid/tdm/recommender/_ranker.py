"""The last stage, which scores a history and a candidate together, and how it is trained.

The tree, the history's neighbours, the history itself and popularity each propose candidates. A
small network weighs what all of them say of each.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxfluid import nn
from jaxfluid.tdm._search import best_leaves, descend
from jaxfluid.tdm.recommender._network import Network
from jaxfluid.tdm.recommender._signals import Signals

POPULAR = 16  # candidates
_READ = 32  # the latest events, whose neighbours count
_NEIGHBOUR_DECAYS = (1.0, 4.0, 32.0)  # in events
_TASTE_DECAYS = (2.0, 8.0, 512.0)
_REPEAT_DECAYS = (4.0, 64.0, 1024.0)
_HIDDEN, _STEPS, _BATCH = 32, 1500, 32
_ADAM = optax.scale_by_adam()


class Scope(NamedTuple):
    """What a search may return.

    Attributes:
        open: `[nodes]`, whether a node leads to an item that is allowed.
        popular: `[POPULAR]`, the most popular of those items, padded with -1.
        exclude_seen: Whether to leave out the items of the history.
    """

    open: Any
    popular: Any
    exclude_seen: Any


class _Evidence(NamedTuple):
    """What one history says of the items that are in it or that neighbour it.

    Attributes:
        items: `[E]`, the history from its end, then the neighbours. -1 where an item comes again.
        places: `[N + 1]`, each item's place among those, or E.
        near: `[E + 1, 6]`, the two strengths under three decays.
        own: `[H + 1, 3]`, the item's count in the history under three decays.
    """

    items: jax.Array
    places: jax.Array
    near: jax.Array
    own: jax.Array


def _decays(count: int, lives: tuple[float, ...]) -> np.ndarray:
    return np.exp(-np.arange(count)[:, None] / np.array(lives)).astype(np.float32)


def _evidence(signals: Signals, history: jax.Array) -> _Evidence:
    """Sums over a short list, since a row of sums for every item would cost more than the rest."""
    past, size = history[::-1], len(history)
    read = past[:_READ]
    neighbours = jnp.where(read[:, None] >= 0, signals.neighbours[read], -1)
    items = jnp.concatenate([past, neighbours.ravel()])
    order = jnp.arange(len(items), dtype=jnp.int16)
    places = jnp.full(len(signals.neighbours) + 1, len(items), jnp.int16).at[items].min(order)
    places = places.at[-1].set(len(items))
    first = places[items]
    votes = (
        signals.strengths[read][..., None] * _decays(len(read), _NEIGHBOUR_DECAYS)[:, None, None]
    )
    near = (
        jnp.zeros((len(items) + 1, 6), jnp.float32)
        .at[first[size:]]
        .add(votes.reshape(-1, 6), mode="drop")
    )
    own = (
        jnp.zeros((size + 1, 3), jnp.float32)
        .at[first[:size]]
        .add(_decays(size, _REPEAT_DECAYS), mode="drop")
    )
    return _Evidence(jnp.where(first == order, items, -1), places, near.at[-1].set(0), own)


def _best(items: jax.Array, scores: jax.Array, count: int) -> jax.Array:
    scores, best = jax.lax.top_k(scores, min(count, scores.shape[-1]))
    return jnp.where(scores > -jnp.inf, jnp.take_along_axis(items, best, -1), -1)


def retrieve(
    net: Network, queries: jax.Array, history: jax.Array, scope: Scope, beam: int, count: int
) -> tuple[jax.Array, jax.Array]:
    """The best `count` items by the learnt score alone, and their logits. -1 pads."""
    tables, score = net.scorer.tables, net.score_fn(queries)
    seen = jnp.where(scope.exclude_seen, history, -1)
    if net.settings.scorer == "dot" and beam >= max(tables.layer_sizes[:-1], default=0):
        # One product with the table as it lies, where a descent would first copy the leaves.
        leaves, size = tables.travel[:, -1], len(scope.open)
        items = jnp.full(size, -1).at[leaves].set(jnp.arange(len(leaves)), unique_indices=True)
        logits = jnp.where(scope.open & (items >= 0), queries @ net.scorer.table.T, -jnp.inf)
        logits = jax.vmap(lambda row, nodes: row.at[nodes].set(-jnp.inf))(
            logits, jnp.where(seen >= 0, leaves[seen], 0)
        )
        logits, nodes = jax.lax.top_k(logits, min(count, size))
        found = items[nodes]
    else:

        def allowed(layer: int, nodes: jax.Array) -> jax.Array:
            return jnp.where(scope.open[nodes], score(layer, nodes), -jnp.inf)

        found, logits = best_leaves(descend(tables, allowed, beam), count, jnp.sort(seen))
    return jnp.where(logits > -jnp.inf, found, -1), logits


def candidates(
    net: Network, signals: Signals, history: jax.Array, scope: Scope, beam: int, count: int
) -> tuple[jax.Array, jax.Array]:
    """The items `[B, C]` to rank for histories `[B, H]`, with -1 for none, and their features.

    The tree proposes `count`, and the other sources about as many. A `count` that reaches the
    number of items stands for all of them.
    """
    leaves, size = net.scorer.tables.travel[:, -1], history.shape[1]
    queries = net.queries(history)
    evidence = jax.vmap(_evidence, (None, 0))(signals, history)

    def place_of(items: jax.Array) -> jax.Array:
        return jax.vmap(lambda places, each: places[each])(evidence.places, items).astype(jnp.int32)

    def is_allowed(items: jax.Array, places: jax.Array) -> jax.Array:
        return (items >= 0) & scope.open[leaves[items]] & ~(scope.exclude_seen & (places < size))

    if count >= len(leaves):
        shared = jnp.arange(len(leaves))[None]
        items = jnp.broadcast_to(shared, (history.shape[0], len(leaves)))
        places = evidence.places[:, :-1].astype(jnp.int32)
    else:
        listed = evidence.items
        barred = jnp.where(is_allowed(listed, jnp.arange(listed.shape[1])), 0, -jnp.inf)
        sources = [
            retrieve(net, queries, history, scope, beam, count)[0],
            _best(listed, evidence.near[:, :-1].sum(-1) + barred, count // 2),
            jnp.broadcast_to(scope.popular, (history.shape[0], POPULAR)),
        ]
        if not net.settings.exclude_seen:
            own = evidence.own[:, :-1, 1:].sum(-1) + barred[:, :size]
            sources.append(_best(listed[:, :size], own, count))
        items = shared = jax.vmap(_distinct)(jnp.concatenate(sources, 1))
        places = place_of(items)

    def rows(table: jax.Array) -> jax.Array:
        return jax.vmap(lambda each, at: each.at[at].get(mode="clip"))(table, places)

    length = (history >= 0).sum(1, keepdims=True)
    distinct = (evidence.items[:, :size] >= 0).sum(1, keepdims=True)
    rows_read = jnp.where(history[..., None] >= 0, signals.factors[history], 0)
    tastes = jnp.einsum("hd,bhe->bde", _decays(size, _TASTE_DECAYS)[::-1], rows_read)
    if count >= len(leaves) and net.settings.scorer == "dot":  # without copying the table
        logits = (queries @ net.scorer.table.T)[:, leaves]
    else:
        logits = net.score_fn(queries)(len(net.tree.layers) - 1, leaves[shared])
    columns = [
        logits[..., None],
        jnp.log1p(8 * rows(evidence.near)),
        jnp.log1p(4 * rows(evidence.own)),
        jnp.where(places < size, jnp.log(size / (places + 1.0)), 0)[..., None],
        signals.statistics[shared],
        jnp.arcsinh(10 * jnp.einsum("bce,bde->bcd", signals.factors[shared], tastes)),
        jnp.stack([jnp.log1p(length), 1 - distinct / jnp.maximum(length, 1)], -1),
    ]
    features = [jnp.broadcast_to(x, (*items.shape, x.shape[-1])) for x in columns]
    return jnp.where(is_allowed(items, places), items, -1), jnp.concatenate(
        features, -1, jnp.float32
    )


def _distinct(items: jax.Array) -> jax.Array:
    places = jnp.arange(len(items))
    return jnp.where(((items[:, None] == items) & (places < places[:, None])).any(1), -1, items)


def scores(weights: nn.StateDict, features: jax.Array) -> jax.Array:
    """A linear term and one hidden layer, from `[B, C, F]` to `[B, C]`."""
    mean, scale, low, high, bias = (
        weights[key][None, None] for key in ("mean", "scale", "low", "high", "hidden.bias")
    )
    x = (features - mean) * scale
    # Beyond what it was trained on, as for a longer history, only the linear term goes on.
    hidden = jnp.tanh(jnp.clip(x, low, high) @ weights["hidden.weight"] + bias)
    return x @ weights["linear.weight"] + hidden @ weights["out.weight"]


def train(features: np.ndarray, there: np.ndarray, targets: np.ndarray, seed: int) -> nn.StateDict:
    """The weights for which a softmax over the candidates best predicts held-out events.

    Args:
        features: `[Q, C, F]`.
        there: `[Q, C]`, which candidates exist.
        targets: `[Q, C]`, the weight of each as an answer.
        seed: Fixes the start and the batches.
    """
    random = np.random.default_rng(seed)
    some = slice(None, None, -(-len(features) // 2000))
    sample = features[some][there[some]].astype(np.float64)
    spread, width = sample.std(0), features.shape[-1]
    # A feature that never varied, as a repeat may not, must not count when it does.
    fixed = {"mean": sample.mean(0), "scale": np.where(spread > 1e-4, 1 / spread.clip(1e-4), 0)}
    standard = (sample - fixed["mean"]) * fixed["scale"]
    fixed |= {"low": standard.min(0), "high": standard.max(0)}
    start = {
        "hidden.weight": random.normal(0, width**-0.5, (width, _HIDDEN)),
        "hidden.bias": random.normal(0, 0.5, _HIDDEN),
        "linear.weight": np.zeros(width),
        "out.weight": np.zeros(_HIDDEN),
    }
    fixed, weights = jax.tree.map(lambda x: x.astype(np.float32), (fixed, start))
    state = _ADAM.init(weights)
    steps = min(_STEPS, 100 + 20 * len(features) // _BATCH)
    for step in range(steps):
        rows = random.integers(len(features), size=_BATCH)
        batch = features[rows], there[rows], targets[rows]
        rate, decay = 0.02 * (1 - step / steps), 1 / len(features)
        weights, state = _step(weights, state, fixed, batch, rate, decay)
    return {key: np.asarray(value) for key, value in (fixed | weights).items()}


@jax.jit
def _step(
    weights: nn.StateDict,
    state: optax.OptState,
    fixed: nn.StateDict,
    batch: tuple[jax.Array, ...],
    rate: float,
    decay: float,
) -> tuple[nn.StateDict, optax.OptState]:
    features, there, targets = batch

    def loss(weights: nn.StateDict) -> jax.Array:
        logits = jnp.where(there, scores(weights | fixed, features), -1e9)
        surprise = -(targets * jax.nn.log_softmax(logits)).sum() / targets.sum()
        return surprise + decay * sum((x**2).sum() for key, x in weights.items() if "weight" in key)

    updates, state = _ADAM.update(jax.grad(loss)(weights), state)
    return jax.tree.map(lambda weight, update: weight - rate * update, weights, updates), state
