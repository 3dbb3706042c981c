"""The recommender's settings, network and loss.

An encoder turns a history into a query, and a scorer rates the tree's nodes for that query. The
loss is, on each layer, a softmax over the node on the next item's path and some negatives.
"""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import nn
from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError
from jaxfluid.functional import take_rows
from jaxfluid.nn.initializer import Constant, Normal
from jaxfluid.tdm._network import TABLE_KEY, TDM, Scorer, declare_tables
from jaxfluid.tdm._sampler import TreeTables, item_paths
from jaxfluid.tdm._search import BeamLevel, ScoreFn, descend
from jaxfluid.tdm.recommender._histories import Histories
from jaxfluid.tdm.tree import Tree

_SCORER = "scorer."  # starts the keys of `Network.scorer`
# The state dict's keys for the two tables: a row for each node, and one for each item.
NODES_KEY, INPUTS_KEY = _SCORER + TABLE_KEY, "inputs.weight"

_ROWS = Normal(std=0.03)
_QUERY_LENGTH = 8.0  # at the start; it is the softmax's inverse temperature
_MOST_READ = 2**14  # the ranker numbers them and their neighbours in 16 bits
RETURNING = 0.1  # the share of repeats from which seen items are recommended
_LEAST = {"branching": 2, "beam_negatives": 0, "candidates": 0}  # other whole settings start at 1


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords of `Recommender.fit` that shape the model and its training."""

    scorer: str
    dim: int
    history: int
    dropout: float
    branching: int
    beam: int
    negatives: int
    beam_negatives: int
    batch_size: int
    learning_rate: float
    epochs: int
    # The defaults are those of a model in which the learnt score alone decides.
    candidates: int = 0
    memory: int = 32
    exclude_seen: bool = True

    def __post_init__(self) -> None:
        if self.scorer not in ("dot", "tdm"):
            raise ArgumentError(f"scorer is {self.scorer!r}. Use 'dot' or 'tdm'.")
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int:
                object.__setattr__(self, name, whole_number(name, value, _LEAST.get(name, 1)))
            elif field.type is bool:
                if not isinstance(value, bool | np.bool_):
                    raise ArgumentError(f"{name} is {value!r}. Give True or False.")
                object.__setattr__(self, name, bool(value))
            elif field.type is float:
                is_number = isinstance(value, Real) and not isinstance(value, bool)
                if not (is_number and 0 <= value < 1) or (name == "learning_rate" and value == 0):
                    raise ArgumentError(f"{name} is {value!r}. Give a number between 0 and 1.")
                object.__setattr__(self, name, float(value))
        if self.events_read > _MOST_READ:
            raise ArgumentError(f"memory and history can be at most {_MOST_READ:,}. Give less.")

    @property
    def events_read(self) -> int:
        """How many of a user's latest items any stage reads."""
        return max(self.history, self.memory)

    @property
    def targets_per_row(self) -> int:
        """How many events a row of the training data predicts."""
        return min(max(self.history, 16), self.batch_size)

    @classmethod
    def derived(
        cls, histories: Histories, n_items: int, returning: float = 0, **given: Any
    ) -> "Settings":
        """The `given` values that are not None, and defaults that suit the log for the rest.

        `returning` is the share of the likes that are of an item which their user had seen.
        """
        given = {name: value for name, value in given.items() if value is not None}
        events, is_dot = len(histories.items), given.get("scorer", "dot") == "dot"
        layers = max(1, math.ceil(math.log2(n_items) / 5))  # of at most 32 children a node
        batch_size = _power_of_two(events / 256, 32, 512 if events < 2**22 else 2048)
        defaults = {
            "scorer": "dot",
            "dim": _power_of_two(events**0.5 / 3, 16, 128 if n_items < 2**18 and is_dot else 64),
            "history": _power_of_two(np.percentile(histories.lengths, 90), 4, 32),
            # The fewer events an item has, the more its rows overfit.
            "dropout": float(np.clip(0.7 - 0.12 * math.log2(events / n_items / 16), 0.1, 0.7)),
            "branching": max(2, math.ceil(n_items ** (1 / layers))),
            "beam": 50,
            "negatives": 512 if is_dot else 64,  # the network costs far more for each
            # Uniform draws seldom hit a close negative once they are a tiny share of the items.
            "beam_negatives": 8 if n_items > 2**17 else 0,
            "batch_size": batch_size,
            "learning_rate": float(
                np.clip(0.004 * (256 * batch_size / events) ** 0.5, 0.002, 0.03)
            ),
            "epochs": int(np.clip(round(2e7 / events), 3, 40)),
            "candidates": 128,
            "memory": _power_of_two(2 * np.percentile(histories.lengths, 90), 32, 1024),
            "exclude_seen": bool(returning < RETURNING),
        }
        return cls(**defaults | given)


def _power_of_two(value: float, least: int, most: int) -> int:
    return int(np.clip(2 ** round(math.log2(max(value, 1))), least, most))


class Network(nn.Layer):
    """The encoder and the scorer.

    An item in a history is its leaf's row plus a row of its own, so that order can matter.
    """

    tree: Tree
    settings: Settings

    def setup(self) -> None:
        dim = self.settings.dim
        is_dot = self.settings.scorer == "dot"
        self.scorer: _DotScorer | TDM = (
            _DotScorer(self.tree, dim) if is_dot else TDM(self.tree, dim, dim)
        )
        self.inputs = nn.Embedding(self.tree.n_items, dim, sparse=True, weight_attr=_ROWS)
        self.encoder = _Encoder(dim, self.settings.history, self.settings.dropout)

    def encode(self, items: jax.Array, depths: jax.Array) -> jax.Array:
        """The queries `[B * T, E]` for items `[B, history + T - 1]` and depths `[B, T]`."""
        leaves = self.scorer.tables.travel[items, -1]
        vectors = take_rows(self.scorer.table, leaves, sparse=True) + self.inputs(items)
        return jax.lax.collapse(self.encoder(vectors, depths), 0, 2)

    def score_fn(self, queries: jax.Array) -> ScoreFn:
        """What scores nodes for `queries` (`[B, E]`). Node 0 gets no gradient."""
        table = self.scorer.table
        tdm = Scorer(self.scorer, queries) if isinstance(self.scorer, TDM) else None

        def score(layer: int, nodes: jax.Array) -> jax.Array:
            rows = take_rows(table, jnp.where(nodes > 0, nodes, len(table)), sparse=True, fill=0)
            if tdm is not None:
                return tdm.layer_logits(layer, rows @ tdm.node_weight(layer))
            if rows.shape[0] == 1:
                return queries @ rows[0].T
            return jnp.einsum("bne,be->bn", rows, queries)

        return score

    def queries(self, history: jax.Array) -> jax.Array:
        """`[B, E]` for the latest items `[B, history or more]`, which start with -1 if few."""
        recent = history[:, -self.settings.history :]
        return self.encode(jnp.maximum(recent, 0), (recent >= 0).sum(1, keepdims=True))

    def __call__(self, history: jax.Array, beam: int) -> list[BeamLevel]:
        """The beam's way down."""
        return list(descend(self.scorer.tables, self.score_fn(self.queries(history)), beam))


class _DotScorer(nn.Layer):
    """Scores a node by the dot product of its row with the query."""

    tree: Tree
    dim: int

    def setup(self) -> None:
        self.table = self.create_parameter(TABLE_KEY, (self.tree.n_nodes, self.dim), _ROWS)
        self.tables = declare_tables(self, self.tree)

    @linen.nowrap
    def sparse_tables(self) -> Sequence[str]:
        return (TABLE_KEY,)


class _Encoder(nn.Layer):
    """Sums the directions of a history's items, with a learnt weight for each step back."""

    dim: int
    window: int
    dropout: float

    def setup(self) -> None:
        # Stored at a third of their size, so that Adam moves these few numbers faster.
        fading = -0.7 / 3 * np.log(np.arange(1, self.window + 1))
        self.recency = self.create_parameter(
            "recency", fading.shape, lambda _key, _shape, dtype: jnp.asarray(fading, dtype)
        )
        self.gain = self.create_parameter("gain", (self.dim,), Constant(1.0))
        self.bias = self.create_parameter("bias", (self.dim,), Constant(0.0))
        self.log_length = self.create_parameter("log_length", (), Constant(np.log(_QUERY_LENGTH)))
        self.drop = nn.Dropout(self.dropout)

    def __call__(self, vectors: jax.Array, depths: jax.Array) -> jax.Array:
        """From `[B, window + T - 1, E]` to the query after each of the last T, `[B, T, E]`.

        Query t reads at most `depths[b, t]` vectors.
        """
        places = np.arange(vectors.shape[1])
        steps_back = places[None, self.window - 1 :, None] - places
        reads = (steps_back >= 0) & (steps_back < jnp.minimum(depths, self.window)[..., None])
        weights = jnp.exp(3 * self.recency)[steps_back.clip(0, self.window - 1)]
        pooled = jnp.where(reads, weights, 0) @ self.drop(_direction(vectors))
        gain, bias = self.gain[None, None], self.bias[None, None]
        return (_direction(pooled) * gain + 0.1 * bias) * jnp.exp(self.log_length)


def _direction(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-8)


def network_for(tree: Tree, settings: Settings) -> Network:
    """Leaves out the tree's embeddings, which the network would keep alive and never read."""
    if tree.embeddings is not None:
        tree = dataclasses.replace(tree, embeddings=None)
    return Network(tree, settings)


def buffers_of(tree: Tree) -> dict[str, np.ndarray]:
    """The buffers of a network on `tree`."""
    return {_SCORER + key: table for key, table in tree.buffers().items()}


def tree_in(state_dict: nn.StateDict) -> Tree:
    """Undoes `buffers_of`."""
    return Tree.from_buffers({key.removeprefix(_SCORER): x for key, x in state_dict.items()})


def layer_losses(
    net: Network,
    items: jax.Array,
    weights: jax.Array,
    depths: jax.Array,
    baskets: jax.Array | None = None,
) -> list[jax.Array]:
    """Each layer's mean cross-entropy, top first, over rows of `training_rows`."""
    tables, settings = net.scorer.tables, net.settings
    if baskets is not None:  # The order within one means nothing, so it is drawn anew each time.
        draws = jax.random.uniform(net.next_key(), items.shape)
        _, _, items, weights = jax.lax.sort((baskets, draws, items, weights), num_keys=2)
    queries = net.encode(items[:, :-1], depths)
    paths = item_paths(tables, items[:, settings.history :].ravel())
    # The inner nodes learn to follow the encoder, but do not pull it away from what suits the
    # leaves. So the quality of brute force does not depend on the tree.
    inner, leaves = net.score_fn(jax.lax.stop_gradient(queries)), net.score_fn(queries)
    shared = _shared_negatives(tables, settings.negatives, net.next_key())
    close = _beam_negatives(tables, inner, settings.beam_negatives)
    weights = jnp.where(
        depths > 0, weights[:, settings.history :], 0
    )  # a first event has no history
    shares = weights.ravel() / jnp.maximum(weights.sum(), 1e-30)
    losses = []
    for layer, size in enumerate(tables.layer_sizes):
        score = leaves if layer == len(paths) - 1 else inner
        hard = close.get(layer) if len(shared[layer]) < size else None
        each = _cross_entropy(score, layer, size, paths[layer][:, None], shared[layer][None], hard)
        losses.append((shares * each).sum())
    return losses


def _shared_negatives(tables: TreeTables, count: int, key: jax.Array) -> list[jax.Array]:
    """For each layer, negatives for the whole batch: `count` uniform draws, or all its nodes."""
    starts, sizes = tables.layer_starts, tables.layer_sizes
    bits = jax.random.bits(key, (len(sizes), count), jnp.uint32)
    return [
        tables.nodes[starts[layer] + (bits[layer] % size).astype(jnp.int32)]
        if size > 2 * count
        else tables.nodes_on([layer])
        for layer, size in enumerate(sizes)
    ]


def _beam_negatives(tables: TreeTables, score: ScoreFn, count: int) -> dict[int, jax.Array]:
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
    score: ScoreFn,
    layer: int,
    size: int,
    path: jax.Array,
    shared: jax.Array,
    hard: jax.Array | None,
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
