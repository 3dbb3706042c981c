"""Adds items to a tree and removes them, leaving the rest of it in place."""

import numpy as np
from numpy.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.tree._checks import CHILDREN, ITEM, LAYER, PARENT
from jaxfluid.tdm.tree._tree import Tree


def add_leaves(tree: Tree, parents: ArrayLike) -> Tree:
    """A tree in which item `n_items + j` is node `n_nodes + j`, a child of node `parents[j]`.

    Existing ids stay, and the branching grows if a parent is full. If the tree has embeddings, a
    new leaf starts with its parent's.
    """
    parents = _ids(parents, "node", tree.n_nodes)
    taken = np.count_nonzero(tree.info[parents, CHILDREN:], axis=1)
    if not taken.all():
        raise ArgumentError(
            f"Node {parents[taken.argmin()]} is a leaf, so it cannot have children. "
            "Add the item under that node's parent."
        )
    if not len(parents):
        return tree
    new = np.arange(len(parents))
    nodes, depths = tree.n_nodes + new, tree.info[parents, LAYER] + 1
    by_parent = np.argsort(parents, kind="stable")
    taken[by_parent] += new - np.searchsorted(parents[by_parent], parents[by_parent])

    info = np.pad(tree.info, ((0, len(new)), (0, max(0, taken.max() + 1 - tree.branching))))
    info[nodes, ITEM], info[nodes, LAYER], info[nodes, PARENT] = tree.n_items + new, depths, parents
    info[parents, CHILDREN + taken] = nodes

    paths, above = np.zeros((len(new), tree.n_layers), np.int32), nodes.copy()
    for depth in range(tree.n_layers, 0, -1):
        deep = depths >= depth
        paths[deep, depth - 1] = above[deep]
        above[deep] = info[above[deep], PARENT]
    layers = tuple(np.append(ids, nodes[depths == i]) for i, ids in enumerate(tree.layers, 1))
    embeddings = tree.embeddings
    if embeddings is not None:
        embeddings = np.concatenate([embeddings, embeddings[parents]])
    return Tree(np.concatenate([tree.travel, paths]), info, layers, embeddings)


def remove_leaves(tree: Tree, items: ArrayLike) -> tuple[Tree, np.ndarray]:
    """A tree without `items` and the nodes above only them, and each of its nodes' old id.

    The remaining items and nodes are numbered anew, in their old order. The branching stays; a
    layer goes if no node is left on it.
    """
    stays = np.ones(tree.n_items, bool)
    stays[_ids(items, "item", tree.n_items)] = False
    if not stays.any():
        raise ArgumentError(f"Cannot remove all {tree.n_items} items: a tree needs at least one.")
    travel = tree.travel[stays]
    alive = np.zeros(tree.n_nodes, bool)
    alive[0] = alive[travel] = True
    old_ids = np.flatnonzero(alive)
    new_ids = np.where(alive, np.cumsum(alive, dtype=np.int32) - 1, 0)

    info = tree.info[old_ids]
    info[:, PARENT:] = new_ids[info[:, PARENT:]]
    children = info[:, CHILDREN:]
    children[...] = np.take_along_axis(children, np.argsort(children == 0, kind="stable"), axis=1)
    leaves = children[:, 0] == 0
    info[leaves, ITEM] = (np.cumsum(stays) - 1)[info[leaves, ITEM]]
    layers = tuple(new_ids[ids[alive[ids]]] for ids in tree.layers if alive[ids].any())
    embeddings = None if tree.embeddings is None else tree.embeddings[old_ids]
    return Tree(new_ids[travel[:, : len(layers)]], info, layers, embeddings), old_ids


def _ids(values: ArrayLike, kind: str, count: int) -> np.ndarray:
    ids = np.asarray(values)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ArgumentError(
            f"Expected a list of {kind} ids, not {ids.dtype} of shape {list(ids.shape)}."
        )
    ids = ids.astype(np.int64)
    if (outside := (ids < 0) | (ids >= count)).any():
        raise ArgumentError(
            f"The tree has no {kind} {ids[outside.argmax()]}: its {kind}s are 0 to {count - 1}."
        )
    return ids
