import dataclasses

import numpy as np
import pytest

from jaxfluid.errors import ArgumentError
from jaxfluid.tdm import Tree
from jaxfluid.tdm.tree import add_leaves, remove_leaves
from tests.tdm.trees import ragged_tree


@pytest.fixture(params=range(3))
def tree(request):
    """Each node's embedding is its id."""
    tree = ragged_tree(request.param)
    return dataclasses.replace(tree, embeddings=np.arange(tree.n_nodes, dtype=float)[:, None])


def paths(tree):
    return [path[path > 0].tolist() for path in tree.travel]


def test_added_leaves_hang_under_their_parents_and_can_be_removed_again(tree):
    inner = np.flatnonzero(tree.info[:, 3])
    parents = [0, *np.random.default_rng(0).choice(inner, 40), 0]
    grown = add_leaves(tree, parents)
    down_to = {node: path[: i + 1] for path in paths(tree) for i, node in enumerate(path)}
    new = [[*down_to.get(parent, []), tree.n_nodes + j] for j, parent in enumerate(parents)]
    assert paths(grown) == paths(tree) + new
    assert grown.embeddings[:, 0].tolist() == [*range(tree.n_nodes), *parents]
    assert grown.branching == np.bincount(grown.info[1:, 2]).max() > tree.branching

    back, old_ids = remove_leaves(grown, range(tree.n_items, grown.n_items))
    assert np.array_equal(back.info[:, :6], tree.info)
    assert old_ids.tolist() == list(range(tree.n_nodes))


@pytest.mark.parametrize("share", [0, 0.5, 0.95])
def test_removal_keeps_exactly_the_other_paths(tree, share):
    items = np.random.default_rng(0).permutation(tree.n_items)[: int(share * tree.n_items)]
    smaller, old_ids = remove_leaves(tree, [*items, *items[:1]])
    kept = [path for item, path in enumerate(paths(tree)) if item not in items]
    assert [old_ids[path].tolist() for path in paths(smaller)] == kept
    assert old_ids.tolist() == sorted({0}.union(*kept)) == smaller.embeddings[:, 0].tolist()


def test_an_emptied_layer_goes():
    tree, old_ids = remove_leaves(add_leaves(Tree.balanced(4), [0]), range(4))
    assert (tree.travel.tolist(), old_ids.tolist(), tree.embeddings) == ([[1]], [0, 7], None)


@pytest.mark.parametrize(
    ("edit", "ids", "message"),
    [
        (add_leaves, [1, 5], "Node 5 is a leaf"),
        (add_leaves, [7], "no node 7"),
        (add_leaves, [1.0], "list of node ids"),
        (remove_leaves, [-1], "no item -1"),
        (remove_leaves, [True, False], "list of item ids"),
        (remove_leaves, range(4), "all 4 items"),
    ],
)
def test_impossible_edits_are_refused(edit, ids, message):
    with pytest.raises(ArgumentError, match=message):
        edit(Tree.balanced(4), ids)
