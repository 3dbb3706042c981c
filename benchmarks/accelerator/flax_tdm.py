"""TDM on a complete binary tree in stock flax and optax: one dense table, and dense gradients.

It works out parents and children by arithmetic and draws negatives with replacement, so it is
spared the tables, the masks and the checks that jaxfluid needs for any tree.
"""

from collections.abc import Mapping
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax

NEGATIVES = 6


class TDM(linen.Module):
    """Node n has the children 2n + 1 and 2n + 2, and the root is node 0."""

    depth: int
    width: int

    def setup(self) -> None:
        self.table = linen.Embed(2 ** (self.depth + 1) - 1, self.width)
        self.input_fc, self.cls_fc = linen.Dense(self.width), linen.Dense(2)
        zeros, size = linen.initializers.zeros, (self.depth, self.width)
        self.layer_w = self.param("layer_w", zeros, (*size, self.width))
        self.top_w = self.param("top_w", zeros, (*size, self.width))
        self.node_w = self.param("node_w", zeros, (*size, self.width))
        self.layer_b = self.param("layer_b", zeros, size)
        self.concat_b = self.param("concat_b", zeros, size)

    def query_terms(self, queries: jax.Array) -> jax.Array:
        """`[layers, queries, width]`."""
        own = jnp.tanh(self.input_fc(queries) @ self.layer_w + self.layer_b[:, None])
        return own @ self.top_w + self.concat_b[:, None]

    def logits(self, joined: jax.Array) -> jax.Array:
        both = self.cls_fc(jnp.tanh(joined))
        return both[..., 1] - both[..., 0]

    def loss(self, queries: jax.Array, items: jax.Array, key: jax.Array) -> jax.Array:
        layers = np.arange(1, self.depth + 1)[:, None, None]
        sizes, turn = 2**layers, np.arange(1 + NEGATIVES)[None, None]
        shifts = jax.random.randint(key, (self.depth, len(items), turn.size), 1, sizes)
        places = ((items[None, :, None] >> (self.depth - layers)) + shifts * (turn > 0)) % sizes
        rows = self.table(sizes - 1 + places)
        terms = jnp.einsum("lbke,lef->lbkf", rows, self.node_w)
        logits = self.logits(terms + self.query_terms(queries)[:, :, None])
        losses = optax.sigmoid_binary_cross_entropy(logits, turn == 0)
        return losses.mean(where=turn < sizes)

    def search(self, queries: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
        terms = self.query_terms(queries)
        first = k.bit_length() - 1  # the depth of the last layer that fits in the beam
        nodes = jnp.tile(jnp.arange(2**first - 1, 2 ** (first + 1) - 1), (len(queries), 1))
        for layer in range(first, self.depth):
            nodes = jnp.concatenate([2 * nodes + 1, 2 * nodes + 2], axis=1)
            logits = self.logits(self.table(nodes) @ self.node_w[layer] + terms[layer][:, None])
            logits, best = jax.lax.top_k(logits, k)
            nodes = jnp.take_along_axis(nodes, best, axis=1)
        return nodes - (2**self.depth - 1), jax.nn.sigmoid(logits)

    @linen.nowrap
    def convert(self, state: Mapping[str, jax.Array]) -> dict[str, Any]:
        """Its parameters, copied from jaxfluid's."""

        def stacked(name: str) -> jax.Array:
            return jnp.stack([state[f"{name}.{layer}"] for layer in range(self.depth)])

        def dense(name: str) -> dict[str, jax.Array]:
            return {"kernel": state[f"{name}.weight"].copy(), "bias": state[f"{name}.bias"].copy()}

        top_w, node_w = jnp.split(stacked("cls.concat_fc.weight"), 2, axis=1)
        return {
            "table": {"embedding": state["TDM_Tree_Emb"].copy()},
            "input_fc": dense("trans.input_fc"),
            "cls_fc": dense("tdm.cls_fc"),
            "layer_w": stacked("trans.layer_fc.weight"),
            "layer_b": stacked("trans.layer_fc.bias"),
            "concat_b": stacked("cls.concat_fc.bias"),
            "top_w": top_w,
            "node_w": node_w,
        }
