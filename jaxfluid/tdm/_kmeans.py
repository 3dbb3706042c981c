"""k-means with fixed cluster sizes, on many separate groups of rows at once.

Two clusters of fixed sizes are at their best when their rows are sorted along the line between
the two centres and cut at the size. So a round pairs the clusters off and cuts each pair anew, and
every pair meets once before the centres move. The sizes are exact throughout, and the variance
never grows.
"""

from collections.abc import Iterator

import numpy as np

_VALUES_AT_ONCE = 1 << 19  # small groups are done to the end while they are in cache
_AXIS_SAMPLE = 2048
_AXIS_STEPS = 6
_TOLERANCE = 1e-3  # stop once a sweep adds less than this share to the variance between clusters


def regroup(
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
