"""Builds a balanced tree in which similar items are near each other."""

import numpy as np
from numpy.typing import ArrayLike

from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError
from jaxfluid.tdm._kmeans import regroup
from jaxfluid.tdm._tree import Tree
from jaxfluid.tdm._tree_checks import CHILDREN, ITEM

_SWEEPS = 12
_ROUGH_SWEEPS = 2  # for halves that k-means then starts from
_SIBLINGS_AT_ONCE = 64  # k-means costs time and memory in proportion to k


def build_tree(vectors: ArrayLike, branching: int = 2, *, seed: int = 0) -> Tree:
    """Clusters items from the top down, by k-means with clusters of equal size.

    Args:
        vectors: `[N, E]`. Row i is item i. Distance is Euclidean: for cosine, give unit rows.
        branching: The most children of a node.
        seed: Decides the starting points, and where equal vectors go.

    Returns:
        A tree in the shape of `Tree.balanced(N, branching)`. Its float32 `embeddings` hold each
        leaf's vector, and for each inner node the mean of the items below it.

    Example:
        >>> tree = jf.tdm.build_tree([[0.0], [9.0], [1.0], [8.0]])
        >>> sorted(tree.embeddings[tree.layers[0], 0].tolist())
        [0.5, 8.5]
    """
    vectors = _checked(vectors)
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    shape = Tree.balanced(len(vectors), branching)
    order = rng.permutation(len(vectors))  # the items, from the leftmost leaf to the rightmost
    for size in shape.layer_sizes[:-1]:
        edges = -(-np.arange(size + 1) * len(vectors) // size)
        bounds = np.lib.stride_tricks.sliding_window_view(edges, branching + 1)[::branching]
        _share(vectors, order, bounds, rng)

    info, travel = shape.info.copy(), np.empty_like(shape.travel)
    info[shape.layers[-1], ITEM], travel[order] = order, shape.travel
    return Tree(travel, info, shape.layers, _node_means(vectors, travel, info, shape.layers))


def _share(
    vectors: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    rng: np.random.Generator,
    rough: bool = False,
) -> None:
    """Shares each parent's items among its k children: by halving, and then by k-means."""
    k = bounds.shape[1] - 1
    if k < 2:
        return
    refine = 2 < k <= _SIBLINGS_AT_ONCE and not rough
    rough = rough or refine
    regroup(vectors, order, bounds[:, [0, k // 2, k]], _ROUGH_SWEEPS if rough else _SWEEPS, rng)
    for half in (bounds[:, : k // 2 + 1], bounds[:, k // 2 :]):
        _share(vectors, order, half, rng, rough)
    if refine:
        regroup(vectors, order, bounds, _SWEEPS)


def _node_means(
    vectors: np.ndarray, travel: np.ndarray, info: np.ndarray, layers: tuple[np.ndarray, ...]
) -> np.ndarray:
    means = np.zeros((len(info), vectors.shape[1]), np.float32)
    means[travel[:, -1]] = vectors
    counts = np.zeros(len(info), np.int64)
    counts[layers[-1]] = 1
    for layer in (*layers[-2::-1], np.zeros(1, np.int32)):
        for nodes in np.array_split(layer, len(layer) // 4096 + 1):
            children = info[nodes, CHILDREN:]  # padding is the root, whose count comes last
            below = counts[children]
            counts[nodes] = below.sum(axis=1)
            weights = (below / counts[nodes, None]).astype(np.float32)
            means[nodes] = (weights[:, None] @ means[children])[:, 0]
    return means


def _checked(vectors: ArrayLike) -> np.ndarray:
    try:
        given = np.asarray(vectors)
    except ValueError:
        raise ArgumentError("The vectors differ in length. Give every item one width.") from None
    if given.ndim != 2 or not given.shape[1] or not np.can_cast(given.dtype, float, "same_kind"):
        raise ArgumentError(
            "vectors must be real numbers of shape [items, width], "
            f"not {given.dtype} of shape {list(given.shape)}."
        )
    if len(given) < 2:
        raise ArgumentError(f"A tree needs the vectors of at least 2 items, not {len(given)}.")
    with np.errstate(over="ignore"):
        narrow = np.ascontiguousarray(given, np.float32)
    if not (finite := np.isfinite(narrow)).all():
        row, column = np.unravel_index(finite.argmin(), finite.shape)
        raise ArgumentError(
            f"Row {row} of the vectors (counted from 0) holds {given[row, column]}, which is not "
            "a finite float32. Correct or remove that row."
        )
    return narrow
