"""The TDM network's arithmetic, arranged for speed."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import functional as F
from jaxfluid.functional import take_rows
from jaxfluid.tdm._sampler import TreeTables, draw_negatives


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The network with a batch of queries fed in. Each sequence has an entry for each layer."""

    query: jax.Array
    layer_weights: Sequence[jax.Array]
    layer_biases: Sequence[jax.Array]
    concat_weights: Sequence[jax.Array]
    concat_biases: Sequence[jax.Array]
    head_weight: jax.Array
    head_bias: jax.Array
    act: Callable[[jax.Array], jax.Array]

    @property
    def batch_size(self) -> int:
        return self.query.shape[0]

    # concat_fc([u, e]) is u @ top half + e @ bottom half. The first term is the same for all of a
    # query's nodes on a layer, and the second for all queries.
    def query_terms(self, layers: Sequence[int]) -> jax.Array:
        """The queries' part of `concat_fc`, `[G, B, E]` for G layers."""
        width = self.query.shape[1]
        query = jnp.broadcast_to(self.query, (len(layers), *self.query.shape))
        own = query @ _stack(self.layer_weights, layers)
        own = self.act(own + _stack(self.layer_biases, layers)[:, None])
        top = jnp.stack([self.concat_weights[layer][:width] for layer in layers])
        return own @ top + _stack(self.concat_biases, layers)[:, None]

    def node_weight(self, layer: int) -> jax.Array:
        """The nodes' half of `concat_fc` on one layer, `[E, E]`."""
        return self.concat_weights[layer][self.query.shape[1] :]

    def logits(self, joined: jax.Array) -> jax.Array:
        """From the output of `concat_fc`, `[..., E]`, to the log-odds `[...]`."""
        # A softmax over two logits is the sigmoid of their difference.
        weight = self.head_weight[:, 1] - self.head_weight[:, 0]
        return self.act(joined) @ weight + (self.head_bias[1] - self.head_bias[0])

    def layer_logits(self, layer: int, node_terms: jax.Array) -> jax.Array:
        """The log-odds `[B, n]` of one layer's nodes, from their terms `[B or 1, n, E]`."""
        own = self.act(F.linear(self.query, self.layer_weights[layer], self.layer_biases[layer]))
        top = self.concat_weights[layer][: self.query.shape[1]]
        return self.logits(node_terms + F.linear(own, top, self.concat_biases[layer])[:, None])


class Samples(NamedTuple):
    """The log-odds, labels and mask of S samples for each of B queries, `[S, B]`."""

    logits: jax.Array
    labels: jax.Array
    mask: jax.Array


def score_samples(
    scorer: Scorer,
    table: jax.Array,
    tables: TreeTables,
    paths: jax.Array,
    counts: Sequence[int],
    output_positive: bool,
    key: jax.Array,
) -> Samples:
    """Draw and score the samples for `paths` (`[L, B]`), like layers in one batched product."""

    def kind(layer: int) -> int | None:
        """None for a narrow layer, with fewer nodes than samples; else its count of negatives."""
        samples = (counts[layer] + output_positive) * scorer.batch_size
        return None if tables.layer_sizes[layer] < samples else counts[layer]

    negatives = draw_negatives(tables, paths, counts, key)
    parts = []
    for count, group in groupby(range(len(counts)), kind):
        layers = list(group)
        span = slice(layers[0], layers[-1] + 1)
        nodes, slots = (part[span, : max(counts[span])] for part in negatives)
        wanted = np.arange(-output_positive, max(counts[span])) < np.array(counts[span])[:, None]
        positives = paths[span, None]
        mask = (positives > 0) & wanted[..., None]
        if output_positive:
            nodes = jnp.concatenate([positives, nodes], axis=1)
        if count is None:
            if output_positive:
                slots = jnp.concatenate([_slots(tables, layers, paths)[:, None], slots], axis=1)
            terms = _narrow_terms(scorer, table, tables, layers, slots, mask)
        else:
            rows = take_rows(table, jnp.where(mask, nodes, len(table)), sparse=True, fill=0)
            weights = jnp.stack([scorer.node_weight(layer) for layer in layers])
            terms = jnp.einsum("gkbe,gef->gkbf", rows, weights)
        logits = scorer.logits(terms + scorer.query_terms(layers)[:, None])
        parts.append(
            [jax.lax.collapse(x, 0, 2) for x in (logits, mask & (nodes == positives), mask)]
        )
    return Samples(*map(jnp.concatenate, zip(*parts, strict=True)))


def _narrow_terms(
    scorer: Scorer,
    table: jax.Array,
    tables: TreeTables,
    layers: Sequence[int],
    slots: jax.Array,
    mask: jax.Array,
) -> jax.Array:
    """The nodes' part of `concat_fc` on narrow layers, computed once for each node."""
    nodes = tables.nodes_on(layers)
    starts = [0, *accumulate(tables.layer_sizes[layer] for layer in layers[:-1])]
    slots = slots + np.array(starts)[:, None, None]
    # A node that no sample drew must stay out of the gradient, or its moments would decay.
    drawn = (
        jnp.zeros(len(nodes), bool).at[jnp.where(mask, slots, len(nodes))].set(True, mode="drop")
    )
    rows = take_rows(table, jnp.where(drawn, nodes, len(table)), sparse=True, fill=0)
    pieces = zip(layers, jnp.split(rows, starts[1:]), strict=True)
    terms = jnp.concatenate([piece @ scorer.node_weight(layer) for layer, piece in pieces])
    # The scatter keeps XLA:CPU from redoing the concatenation for every element gathered from it.
    places = jnp.where(drawn, jnp.arange(len(nodes)), len(nodes))
    return jnp.zeros_like(terms).at[places].set(terms, mode="drop")[slots]


def _slots(tables: TreeTables, layers: Sequence[int], paths: jax.Array) -> jax.Array:
    """The positions `[G, B]` of the paths' nodes within their layers."""
    nodes = tables.nodes_on(layers)
    order = jnp.argsort(nodes)
    found = order[jnp.searchsorted(nodes[order], paths[layers[0] : layers[-1] + 1])]
    return found - (np.take(tables.layer_starts, layers) - tables.layer_starts[layers[0]])[:, None]


def _stack(arrays: Sequence[jax.Array], layers: Sequence[int]) -> jax.Array:
    return jnp.stack([arrays[layer] for layer in layers])
