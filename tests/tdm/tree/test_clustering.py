import itertools

import numpy as np
import pytest

from jaxfluid.errors import ArgumentError
from jaxfluid.tdm import Tree, build_tree
from jaxfluid.tdm.tree import item_vectors


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def same_groups(found, planted):
    return len(set(zip(found, planted, strict=True))) == len(set(found)) == len(set(planted))


@pytest.mark.parametrize(
    ("n", "branching"), [(2, 2), (3, 2), (5, 32), (33, 32), (101, 2), (100, 3), (211, 7), (300, 67)]
)
def test_the_shape_is_balanced_and_nodes_hold_the_mean_of_their_items(n, branching):
    vectors = normal(n, 3)
    tree = build_tree(vectors, branching)
    assert np.array_equal(tree.info[:, 1:], Tree.balanced(n, branching).info[:, 1:])
    below = [(tree.travel == node).any(axis=1) | (node == 0) for node in range(tree.n_nodes)]
    assert tree.embeddings.dtype == np.float32
    np.testing.assert_allclose(tree.embeddings, [vectors[at].mean(0) for at in below], atol=1e-6)


@pytest.mark.parametrize("branching", [2, 3, 7, 16])
def test_planted_clusters_within_clusters_are_found(branching):
    rng = np.random.default_rng(branching)
    fine = rng.permutation(np.arange(branching**3) // branching)
    coarse = fine // branching
    vectors = 8 * normal(branching, 24, seed=1)[coarse] + normal(branching**2, 24, seed=2)[fine]
    tree = build_tree(vectors + 0.1 * normal(len(fine), 24), branching)
    assert same_groups(tree.travel[:, 0], coarse)
    assert same_groups(tree.travel[:, 1], fine)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e30, 0), (1e-30, 0), (1, 1e6)])
@pytest.mark.parametrize("branching", [2, 5])
def test_points_on_a_line_are_cut_into_runs_at_any_scale(branching, scale, shift):
    points = np.random.default_rng(0).permutation(103)
    tree = build_tree(points[:, None] * scale + shift, branching)
    changes = np.count_nonzero(np.diff(tree.travel[points.argsort()], axis=0), axis=0)
    assert tuple(changes + 1) == tree.layer_sizes


def test_splits_are_near_the_best_of_all_splits():
    def cost(vectors, left):
        return sum(len(part) * part.var(axis=0).sum() for part in (vectors[left], vectors[~left]))

    splits = [np.isin(range(9), left) for left in itertools.combinations(range(9), 4)]
    excess = []
    for seed in range(10):
        vectors = normal(9, 4, seed=seed)
        found = cost(vectors, build_tree(vectors).travel[:, 0] == 1)
        excess.append(found / min(cost(vectors, left) for left in splits) - 1)
    assert np.mean(excess) < 0.03


@pytest.mark.parametrize("vectors", [np.zeros((512, 3)), np.ones((512, 3)), normal(512, 3)])
def test_the_seed_decides_and_the_order_of_rows_does_not(vectors):
    first, again, other = (build_tree(vectors, 8, seed=seed).travel for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert np.mean(first[1:, 0] == first[:-1, 0]) < 0.2  # an eighth, by chance


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vectors": [[1.0], [np.nan]]}, "Row 1 .* nan"),
        ({"vectors": [[1e200], [0]]}, "Row 0 .* float32"),
        ({"vectors": [1.0, 2.0]}, r"shape \[2\]"),
        ({"vectors": [["1"], ["2"]]}, "real numbers"),
        ({"vectors": [[1j], [2j]]}, "real numbers"),
        ({"vectors": [[1.0], [1.0, 2.0]]}, "differ in length"),
        ({"vectors": [[1.0]]}, "at least 2 items"),
        ({"vectors": np.eye(3), "branching": 1}, "branching"),
        ({"vectors": np.eye(3), "seed": -1}, "seed"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        build_tree(**arguments)


def vectors_of(histories, n_items, dim):
    offsets = np.cumsum([0, *map(len, histories)])
    return item_vectors(offsets, np.concatenate(histories).astype(int), n_items, dim)


def test_item_vectors_match_a_dense_svd():
    rng = np.random.default_rng(0)
    histories = [rng.integers(60, size=rng.integers(2, 12)) for _ in range(150)]
    matrix = np.array([np.isin(range(60), history) for history in histories], float)
    matrix /= np.sqrt(np.outer(matrix.sum(1), matrix.sum(0) + matrix.sum(0).mean()))
    _, values, directions = np.linalg.svd(matrix)
    rows = directions[:6].T * values[:6]
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    found = vectors_of(histories, 60, 6)
    np.testing.assert_allclose(found @ found.T, rows @ rows.T, atol=0.01)


def test_one_long_history_is_read_as_many_short_ones():
    tastes = np.arange(40) // 10
    history = np.concatenate([np.tile(np.flatnonzero(tastes == taste), 10) for taste in range(4)])
    found = vectors_of([history], 40, 8)
    np.testing.assert_allclose(found @ found.T, tastes[:, None] == tastes, atol=1e-4)


@pytest.mark.parametrize(
    ("histories", "dim", "lengths"),
    [
        ([[0, 1]], 64, [1, 1]),
        ([[], [2, 2], []], 3, [0, 0, 1, 0]),
        ([[]], 2, [0, 0]),
        ([[0, 1, 2]] * 500 + [[item] for item in range(3, 40)], 1, [1] * 40),
    ],
)
def test_item_vectors_of_odd_logs_have_length_one_or_zero(histories, dim, lengths):
    found = vectors_of(histories, len(lengths), dim)
    assert (found.shape, found.dtype) == ((len(lengths), dim), np.float32)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), lengths, atol=1e-6)


@pytest.mark.parametrize(
    ("offsets", "events", "message"),
    [([0, 1], [0, 1], "offsets must rise"), ([0, 1], [2], "item 2"), ([0, 1], [0.5], "integers")],
)
def test_a_bad_log_is_refused(offsets, events, message):
    with pytest.raises(ArgumentError, match=message):
        item_vectors(offsets, events, 2)
