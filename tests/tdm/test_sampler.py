import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.tdm import Tree, TreeTables, tdm_child, tdm_sampler
from tests.tdm.trees import ragged_tree

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)
jitted_sampler = jax.jit(tdm_sampler, static_argnums=2)


@pytest.mark.parametrize("output_positive", [True, False])
def test_each_layer_gives_the_path_node_then_distinct_others(output_positive):
    tree = ragged_tree(0)
    counts = [2, 0, 1, tree.layer_sizes[3] - 1, 3]
    items = np.tile(np.arange(tree.n_items), 5)
    sample = jax.jit(lambda i: tdm_sampler(tree, i, counts, KEY, output_positive=output_positive))
    edges = np.cumsum(np.add(counts, output_positive))[:-1]
    by_layer = zip(*(np.split(np.asarray(x), edges, axis=1) for x in sample(items)), strict=True)
    for layer, (nodes, labels, mask) in enumerate(by_layer):
        for row, positive in enumerate(tree.travel[items, layer]):
            if positive == 0:
                assert not (nodes[row].any() or labels[row].any() or mask[row].any())
                continue
            negatives = set(nodes[row, output_positive:])
            assert len(negatives) == counts[layer]
            assert negatives <= set(tree.layers[layer]) - {positive}
            assert list(nodes[row, :output_positive]) == [positive] * output_positive
            assert list(labels[row]) == [1] * output_positive + [0] * counts[layer]
            assert mask[row].all()


@pytest.mark.parametrize("item", [0, 2, 5])
def test_every_set_of_negatives_is_equally_likely(item):
    tree = Tree.balanced(6, branching=6)
    nodes, _, _ = jitted_sampler(TreeTables.of(tree), np.full(20_000, item), (3,), KEY)
    seen = collections.Counter(map(frozenset, np.asarray(nodes)[:, 1:].tolist()))
    others = set(tree.layers[0]) - {tree.travel[item, 0]}
    assert set(seen) == set(map(frozenset, itertools.combinations(others, 3)))
    np.testing.assert_allclose(list(seen.values()), 2000, rtol=0.08)


def test_children_and_leaves_follow_the_paths():
    tree = ragged_tree(1)
    leaves = {path[path > 0][-1] for path in tree.travel}
    children, is_leaf = map(
        np.asarray, jax.jit(lambda n: tdm_child(tree, n))(np.arange(tree.n_nodes))
    )
    assert not children[0].any()
    for node in range(1, tree.n_nodes):
        assert set(children[node]) - {0} == set(np.flatnonzero(tree.info[:, 2] == node))
        assert list(is_leaf[node]) == [child in leaves for child in children[node]]


def test_unknown_ids_are_errors():
    tree = Tree.balanced(4)
    with pytest.raises(jf.JaxfluidError, match="item 4294967297 is outside"):
        tdm_sampler(tree, np.array([2**32 + 1]), None, KEY)
    with pytest.raises(jf.JaxfluidError, match="node 7 is outside"):
        tdm_child(tree, [7])
    sample = jax.jit(lambda items: tdm_sampler(tree, items, None, KEY))
    with pytest.raises(jax.errors.JaxRuntimeError, match="item 4 is outside"):
        jax.block_until_ready(sample(jnp.array([1, 4])))


@pytest.mark.parametrize("counts", [[2, 1], [1, -1], [1], [1, 1.5]])
def test_impossible_counts_are_refused(counts):
    with pytest.raises(jf.JaxfluidError, match="neg_sampling_list"):
        tdm_sampler(Tree.balanced(4), [0], counts, KEY)
