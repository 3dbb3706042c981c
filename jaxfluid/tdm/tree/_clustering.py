"""`build_tree`: a balanced tree in which similar items are near each other.

It runs k-means with fixed cluster sizes, on all the nodes of a layer at once. Two clusters of fixed
sizes are at their best when their rows are sorted along the line between the two centres and cut at
the size. So a round pairs the clusters off and cuts each pair anew, and every pair meets once
before the centres move. The sizes are exact throughout, and the variance never grows.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.tree._tables import CHILDREN, ITEM
from jaxfluid.tdm.tree._tree import Tree

_SWEEPS = 12
_ROUGH_SWEEPS = 2  # for halves that k-means then starts from
_SIBLINGS_AT_ONCE = 64  # k-means costs time and memory in proportion to k
_VALUES_AT_ONCE = 1 << 19  # small groups are done to the end while they are in cache
_AXIS_SAMPLE = 2048
_AXIS_STEPS = 6
_TOLERANCE = 1e-3  # stop once a sweep adds less than this share to the variance between clusters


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
    _regroup(vectors, order, bounds[:, [0, k // 2, k]], _ROUGH_SWEEPS if rough else _SWEEPS, rng)
    for half in (bounds[:, : k // 2 + 1], bounds[:, k // 2 :]):
        _share(vectors, order, half, rng, rough)
    if refine:
        _regroup(vectors, order, bounds, _SWEEPS)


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


# k-means with fixed sizes


def _regroup(
    vectors: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    sweeps: int,
    rng: np.random.Generator | None = None,
) -> None:
    """Permutes `order` within each group, so that each of its clusters holds similar rows.

    Args:
        vectors: float32 `[N, E]`.
        order: `[N]` row numbers. Cluster j of group g is `order[bounds[g, j]:bounds[g, j + 1]]`.
        bounds: `[groups, k + 1]`.
        sweeps: The most times that the centres move.
        rng: For k = 2: start from a cut across the principal axis, not from the present clusters.
    """
    k, room = bounds.shape[1] - 1, np.diff(bounds).max()
    step = max(1, _VALUES_AT_ONCE // (k * room * max(k, vectors.shape[1])))
    for start in range(0, len(bounds), step):
        block = bounds[start : start + step]
        slots = block[:, :-1, None] + np.arange(room)
        real = slots < block[:, 1:, None]
        rows = order.take(slots, mode="clip")
        members = _cluster(_centred(vectors, rows, real), real, sweeps, rng)
        order[slots[real]] = rows.take(members)[real.take(members)]


def _centred(vectors: np.ndarray, rows: np.ndarray, real: np.ndarray) -> np.ndarray:
    """`[groups, k * room, E]`, with zeros for padding, scaled so that squares fit a float32."""
    rows, real = rows.reshape(len(rows), -1), real.reshape(len(rows), -1)
    points = vectors.take(rows, axis=0)
    points /= max(points.max(), -points.min()) or 1
    points -= (real / real.sum(axis=1, keepdims=True)).astype(np.float32)[:, None] @ points
    points[~real] = 0
    return points


def _cluster(
    points: np.ndarray, real: np.ndarray, sweeps: int, rng: np.random.Generator | None
) -> np.ndarray:
    """Each cluster's members, `[groups, k, room]`, as flat indices into `real`."""
    groups, k, _ = real.shape
    members = np.arange(real.size).reshape(real.shape)
    sizes = real.sum(axis=2, keepdims=True).astype(np.float32)
    if rng is not None:
        axis = _principal_axis(points, rng)
        _trade(members, real, points @ np.concatenate([axis, -axis], axis=1).mT)
    before = 0.0
    for _ in range(sweeps):
        belongs = np.zeros((real.size, k), np.float32)
        belongs[members, np.arange(k)[:, None]] = 1
        centres = belongs.reshape(groups, -1, k).mT @ points / sizes
        between = np.vdot(centres * sizes, centres)
        if between <= before * (1 + _TOLERANCE):
            break
        before = between
        _trade(members, real, points @ centres.mT)
    return members


def _trade(members: np.ndarray, real: np.ndarray, scores: np.ndarray) -> None:
    """Cuts each pair of clusters anew, given every row's product with every centre."""
    groups, k, room = members.shape
    scores = scores.reshape(-1, k)
    padding = np.flatnonzero(~real)
    scores[padding] = -np.inf  # so that padding never leaves its cluster
    scores[padding, padding // room % k] = 0
    if k == 2:
        worthwhile = np.ones((groups, k, k), bool)
    else:  # Most pairs have no two rows that would gain by changing places.
        gains = scores.take(members, axis=0)
        gains -= scores.take(members * k + np.arange(k)[:, None])[..., None]
        best = gains.max(axis=2)
        worthwhile = best + best.mT > 0
    for left, right in _pairings(k):
        group, pair = np.nonzero(worthwhile[:, left, right])
        left, right = left[pair], right[pair]
        both = np.concatenate([members[group, left], members[group, right]], axis=1)
        pull = scores.take(both * k + right[:, None]) - scores.take(both * k + left[:, None])
        both = both.take(pull.argpartition(room) + np.arange(len(both))[:, None] * 2 * room)
        members[group, left], members[group, right] = both[:, :room], both[:, room:]


def _principal_axis(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`[groups, 1, E]`, roughly, by power iteration."""
    if points.shape[1] > _AXIS_SAMPLE:
        points = points[:, rng.integers(points.shape[1], size=_AXIS_SAMPLE)]
    axis = rng.standard_normal((1, 1, points.shape[2]), np.float32)
    for _ in range(_AXIS_STEPS):
        axis = (axis @ points.mT) @ points
        axis /= np.sqrt(axis @ axis.mT) + np.finfo(np.float32).tiny
    return axis


def _pairings(k: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rounds of a tournament in which each of k clusters meets every other once."""
    circle = k - 1 + k % 2
    reach = np.arange(1, circle // 2 + 1)
    for turn in range(circle):
        left, right = (turn + reach) % circle, (turn - reach) % circle
        yield (left, right) if k % 2 else (np.append(left, turn), np.append(right, k - 1))
