"""The network: an encoder that turns a history into a query, and a scorer of the tree's nodes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import nn
from jaxfluid.functional import take_rows
from jaxfluid.nn.initializer import Constant, Normal
from jaxfluid.tdm._beam import Level, Score, descend
from jaxfluid.tdm._model import TABLE_KEY, TDM, declare_tables, scorer_for
from jaxfluid.tdm.recommender._settings import Settings
from jaxfluid.tdm.tree import Tree

_SCORER = "scorer."  # starts the keys of `Network.scorer`
# The state dict's keys for the two tables: a row for each node, and one for each item.
NODES_KEY, INPUTS_KEY = _SCORER + TABLE_KEY, "inputs.weight"

_ROWS = Normal(std=0.03)
_QUERY_LENGTH = 8.0  # at the start; it is the softmax's inverse temperature


class DotScorer(nn.Layer):
    """Scores a node by the dot product of its row with the query."""

    tree: Tree
    dim: int

    def setup(self) -> None:
        self.table = self.create_parameter(TABLE_KEY, (self.tree.n_nodes, self.dim), _ROWS)
        self.tables = declare_tables(self, self.tree)

    @linen.nowrap
    def sparse_tables(self) -> Sequence[str]:
        return (TABLE_KEY,)


class Encoder(nn.Layer):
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


class Network(nn.Layer):
    """An item in a history is its leaf's row plus a row of its own, so that order can matter."""

    tree: Tree
    settings: Settings

    def setup(self) -> None:
        dim = self.settings.dim
        is_dot = self.settings.scorer == "dot"
        self.scorer: Any = DotScorer(self.tree, dim) if is_dot else TDM(self.tree, dim, dim)
        self.inputs = nn.Embedding(self.tree.n_items, dim, sparse=True, weight_attr=_ROWS)
        self.encoder = Encoder(dim, self.settings.history, self.settings.dropout)

    def encode(self, items: jax.Array, depths: jax.Array) -> jax.Array:
        """The queries `[B * T, E]` for items `[B, history + T - 1]` and depths `[B, T]`."""
        leaves = self.scorer.tables.travel[items, -1]
        vectors = take_rows(self.scorer.table, leaves, sparse=True) + self.inputs(items)
        return jax.lax.collapse(self.encoder(vectors, depths), 0, 2)

    def scoring(self, queries: jax.Array) -> Score:
        """What scores nodes for `queries` (`[B, E]`). Node 0 gets no gradient."""
        table = self.scorer.table
        logits: Callable[[int, jax.Array], jax.Array]
        if isinstance(self.scorer, TDM):
            network = scorer_for(self.scorer, queries)

            def logits(layer: int, rows: jax.Array) -> jax.Array:
                return network.layer_logits(layer, rows @ network.node_weight(layer))
        else:

            def logits(layer: int, rows: jax.Array) -> jax.Array:
                if len(rows) == 1:
                    return queries @ rows[0].T
                return jnp.einsum("bne,be->bn", rows, queries)

        def score(layer: int, nodes: jax.Array) -> jax.Array:
            ids = jnp.where(nodes > 0, nodes, len(table))
            return logits(layer, take_rows(table, ids, sparse=True, fill=0))

        return score

    def __call__(self, recent: jax.Array, beam: int) -> list[Level]:
        """The beam's way down for the latest items `[B, history]`, which start with -1 if few."""
        queries = self.encode(jnp.maximum(recent, 0), (recent >= 0).sum(1, keepdims=True))
        return list(descend(self.scorer.tables, self.scoring(queries), beam))


def network_for(tree: Tree, settings: Settings) -> Network:
    """Leaves out the tree's embeddings, which the network would keep alive and never read."""
    if tree.embeddings is not None:
        tree = dataclasses.replace(tree, embeddings=None)
    return Network(tree, settings)


def buffers_of(tree: Tree) -> dict[str, np.ndarray]:
    """The buffers of a network on `tree`."""
    return {_SCORER + key: table for key, table in tree.buffers().items()}


def tree_in(state_dict: Mapping[str, Any]) -> Tree:
    """Undoes `buffers_of`."""
    return Tree.from_buffers({key.removeprefix(_SCORER): x for key, x in state_dict.items()})


def _direction(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-8)
