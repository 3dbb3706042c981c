"""Scoring the sampled nodes of all layers, arranged for speed."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.tdm._sampler import TreeTables, draw_negatives


@dataclasses.dataclass(frozen=True)
class LayerStack:
    query_terms: Sequence[jax.Array]
    node_weights: Sequence[jax.Array]
    head_weight: jax.Array
    head_bias: jax.Array
    act: Callable[[jax.Array], jax.Array]

    @property
    def batch_size(self) -> int:
        return len(self.query_terms[0])

    def logits(self, layer: int, rows: jax.Array) -> jax.Array:
        return self.head(rows @ self.node_weights[layer] + self.query_terms[layer][:, None])

    def head(self, x: jax.Array) -> jax.Array:
        return self.act(x) @ self.head_weight + self.head_bias


def sampled_logits(
    stack: LayerStack,
    table: jax.Array,
    tables: TreeTables,
    paths: jax.Array,
    counts: Sequence[int],
    output_positive: bool,
    key: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    batch = stack.batch_size
    logits, labels, mask = [], [], []
    for count in sorted(set(counts)):
        layers = [i for i, c in enumerate(counts) if c == count]
        drawn = draw_negatives(
            tables, layers, paths[jnp.array(layers)], count, jax.random.fold_in(key, count)
        )
        for g, layer in enumerate(layers):
            path = paths[layer][None]
            nodes, slots = drawn.nodes[g], drawn.slots[g]
            valid = path > 0
            if output_positive:
                nodes = jnp.concatenate([path, nodes])
            size = tables.layer_sizes[layer]
            if size < nodes.size:
                own = tables.layer(layer)
                if output_positive:
                    slots = jnp.concatenate([jnp.argmax(own == path.T, axis=1)[None], slots])
                used = (
                    jnp.zeros(size, bool).at[jnp.where(valid, slots, size)].set(True, mode="drop")
                )
                rows = F.take_rows(table, jnp.where(used, own, len(table)), sparse=True, fill=0)
                terms = (rows @ stack.node_weights[layer])[slots]
            else:
                rows = F.take_rows(table, jnp.where(valid, nodes, len(table)), sparse=True, fill=0)
                terms = rows @ stack.node_weights[layer]
            logits.append(stack.head(terms + stack.query_terms[layer]))
            labels.append(valid & (nodes == path))
            mask.append(jnp.broadcast_to(valid, nodes.shape))
    return jnp.concatenate(logits), jnp.concatenate(labels), jnp.concatenate(mask)
