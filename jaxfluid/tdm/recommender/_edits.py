"""Changing the items or the tree of a trained network."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid.tdm.recommender._model import INPUTS_KEY, NODES_KEY
from jaxfluid.tdm.recommender._retrieve import Fitted
from jaxfluid.tdm.tree import CHILDREN, PARENT, add_leaves, build_tree, remove_leaves


def with_items(fitted: Fitted, similar: Sequence[Sequence[int]]) -> Fitted:
    """Adds an item for each list in `similar`, with the mean rows of that list's items."""
    tree, settings = fitted.network.tree, fitted.network.settings
    nodes, inputs = (np.asarray(fitted.params[key]) for key in (NODES_KEY, INPUTS_KEY))
    leaves = tree.travel[:, -1]
    rows = np.stack([nodes[leaves[list(items)]].mean(0) for items in similar])
    new_inputs = np.stack([inputs[list(items)].mean(0) for items in similar])

    # Every search pays for the widest group, so one that is full sends an item to the next best.
    groups, member = np.unique(tree.info[leaves, PARENT], return_inverse=True)
    sizes = np.count_nonzero(tree.info[groups, CHILDREN:], axis=1)
    most = max(2 * settings.branching, 2 * (tree.n_items + len(rows)) // len(groups), sizes.max())
    centres = np.zeros((len(groups), settings.dim), np.float32)
    np.add.at(centres, member, nodes[leaves])
    centres /= np.linalg.norm(centres, axis=1, keepdims=True).clip(1e-8)
    parents = []
    for row, items in zip(rows, similar, strict=True):
        near = member[list(items)]
        near = (
            near[sizes[near] < most] if (sizes[near] < most).any() else np.flatnonzero(sizes < most)
        )
        chosen = near[np.argmax(centres[near] @ row)]
        sizes[chosen] += 1
        parents.append(groups[chosen])

    grown = {
        NODES_KEY: jnp.concatenate([nodes, rows]),
        INPUTS_KEY: jnp.concatenate([inputs, new_inputs]),
    }
    return Fitted.of(add_leaves(tree, parents), settings, fitted.params | grown)


def without_items(fitted: Fitted, items: Sequence[int]) -> Fitted:
    """The other items keep their order and their rows."""
    tree, old_nodes = remove_leaves(fitted.network.tree, items)
    shrunk = {
        NODES_KEY: fitted.params[NODES_KEY][old_nodes],
        INPUTS_KEY: jnp.asarray(np.delete(fitted.params[INPUTS_KEY], items, 0)),
    }
    return Fitted.of(tree, fitted.network.settings, fitted.params | shrunk)


def reclustered(fitted: Fitted, seed: int) -> Fitted:
    """The same leaves in a tree built from their rows. Its inner nodes are yet to be trained."""
    old, settings = fitted.network.tree, fitted.network.settings
    branching = settings.branching
    while branching**old.n_layers < old.n_items:  # or a few added items would cost a whole layer
        branching += 1
    rows = fitted.item_rows
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    tree = build_tree(rows / lengths.clip(1e-8), branching, seed=seed)
    assert tree.embeddings is not None
    table = tree.embeddings * lengths.mean()
    table[tree.travel[:, -1]] = rows
    params = _without_top_layers(fitted.params, old.n_layers - tree.n_layers)
    return Fitted.of(tree, settings, params | {NODES_KEY: jnp.asarray(table)})


def _without_top_layers(params: dict[str, Any], count: int) -> dict[str, Any]:
    """TDM's network has weights `name.<layer>`, and the leaves must keep theirs."""
    kept = {}
    for key, value in params.items():
        name, _, layer = key.rpartition(".")
        if not layer.isdecimal():
            kept[key] = value
        elif int(layer) >= count:
            kept[f"{name}.{int(layer) - count}"] = value
    return kept
