import itertools

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.tdm import TDM, SearchIndex, Tree, beam_path, search
from tests.tdm.trees import ragged_tree, random_params, score

pytestmark = pytest.mark.usefixtures("compile_quickly")

TREES = {"ragged": ragged_tree(4), "binary": Tree.balanced(32), "wide": Tree.balanced(50, 4)}
QUERIES = np.random.default_rng(1).normal(size=(5, 6)).astype("f")


def prepared(tree):
    model = TDM(tree, 6, 4)
    return model, random_params(model), tree.buffers()


def plain_path(tree, params, query, beam):
    """For each layer that the beam reaches, its `(score, node)` pairs from the best down."""
    candidates = tree.layers[0]
    while len(candidates):
        kept = sorted(((score(tree, params, query, n), n) for n in candidates), reverse=True)[:beam]
        yield kept
        candidates = [child for _, n in kept for child in tree.info[n, 3:] if child]


def plain_beam_search(tree, params, query, k, beam):
    kept = itertools.chain.from_iterable(plain_path(tree, params, query, beam))
    pool = [(value, tree.info[n, 0]) for value, n in kept if tree.info[n, 3] == 0]
    return (sorted(pool, reverse=True) + [(0, -1)] * k)[:k]


@pytest.mark.parametrize(("k", "beam", "batch"), [(1, 1, 5), (3, 3, 1), (2, 7, 5)])
@pytest.mark.parametrize("name", TREES)
def test_search_matches_a_plain_beam(name, k, beam, batch):
    model, params, buffers = prepared(TREES[name])
    items, scores = search(model, params, buffers, QUERIES[:batch], k=k, beam=beam)
    expected = np.array(
        [plain_beam_search(model.tree, params, q, k, beam) for q in QUERIES[:batch]]
    )
    np.testing.assert_array_equal(items, expected[..., 1])
    np.testing.assert_allclose(scores, expected[..., 0], atol=1e-5)


@pytest.mark.parametrize("name", TREES)
def test_an_index_matches_a_plain_beam_after_its_weights_are_gone(name):
    model, params, buffers = prepared(TREES[name])
    on_device = jax.tree.map(jax.numpy.array, (params, buffers))
    index = SearchIndex(model, *on_device)
    for array in jax.tree.leaves(on_device):
        array.delete()
    items, scores = index.search(np.tile(QUERIES, (60, 1)), k=2, beam=3)
    expected = np.array([plain_beam_search(model.tree, params, q, 2, 3) for q in QUERIES] * 60)
    np.testing.assert_array_equal(items, expected[..., 1])
    np.testing.assert_allclose(scores, expected[..., 0], atol=1e-5)
    with pytest.raises(jf.JaxfluidError, match=r"\[batch, 6\]"):
        index.search(QUERIES[0])


@pytest.mark.parametrize(("stored", "computed"), [("bfloat16", None), ("float32", "bfloat16")])
def test_an_index_rounds_as_the_search_does(stored, computed):
    model = TDM(Tree.balanced(4), 6, 4, compute_dtype=computed)
    params = jax.tree.map(lambda x: jax.numpy.asarray(x, stored), random_params(model))
    weights = params, model.tree.buffers()
    ours = SearchIndex(model, *weights).search(QUERIES, k=4)[1]
    expected = search(model, *weights, QUERIES, k=4)[1]
    assert ours.dtype == expected.dtype
    np.testing.assert_allclose(ours.astype("f"), expected.astype("f"), atol=0.02)


@pytest.mark.parametrize("name", TREES)
def test_a_beam_as_wide_as_the_tree_is_brute_force(name):
    tree = TREES[name]
    model, params, buffers = prepared(tree)
    items, scores = map(np.asarray, search(model, params, buffers, QUERIES, k=tree.n_items + 2))
    leaves = [path[path > 0][-1] for path in tree.travel]
    every = np.array([[score(tree, params, query, leaf) for leaf in leaves] for query in QUERIES])
    np.testing.assert_array_equal(items[:, :-2], np.argsort(-every))
    np.testing.assert_allclose(scores[:, :-2], -np.sort(-every), atol=1e-5)
    assert (items[:, -2:] == -1).all() and not scores[:, -2:].any()


@pytest.mark.parametrize(("name", "beam"), [("ragged", 3), ("binary", 7), ("wide", 60)])
def test_the_path_is_that_of_a_plain_beam(name, beam):
    model, params, buffers = prepared(TREES[name])
    nodes, scores = beam_path(model, params, buffers, QUERIES.tolist(), beam=beam)
    expected = np.zeros((len(QUERIES), model.tree.n_layers, beam, 2))
    for row, query in zip(expected, QUERIES, strict=True):
        for layer, kept in enumerate(plain_path(model.tree, params, query, beam)):
            row[layer, : len(kept)] = kept
    np.testing.assert_array_equal(nodes, expected[..., 1])
    np.testing.assert_allclose(scores, expected[..., 0], atol=1e-5)


@pytest.mark.parametrize("count", [0, 300])
def test_any_number_of_queries_gives_the_same_answers(count):
    model, params, buffers = prepared(TREES["ragged"])
    picks = np.arange(count) % len(QUERIES)
    items, _ = search(model, params, buffers, QUERIES[picks], k=4)
    expected, _ = search(model, params, buffers, QUERIES, k=4)
    np.testing.assert_array_equal(items, np.asarray(expected)[picks])


def test_bad_arguments_are_explained():
    model, params, buffers = prepared(TREES["binary"])
    with pytest.raises(jf.JaxfluidError, match="k <= beam"):
        search(model, params, buffers, QUERIES, k=3, beam=2)
    with pytest.raises(jf.JaxfluidError, match="beam is 0"):
        beam_path(model, params, buffers, QUERIES, beam=0)
    with pytest.raises(jf.JaxfluidError, match=r"\[batch, 6\]"):
        search(model, params, buffers, QUERIES[0], k=3)
