"""The loops that choose boxes, for `_nms` and `_proposals`. They have no gradient.

They take candidates from the best down, a tile at a time, and stop when no more can matter. So the
work follows the data, and not the bounds that fix the shapes.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfluid.functional._boxes import overlap

_TILE = 128


def best_of(scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`. Without the barrier, slicing its result makes XLA sort all the scores."""
    return lax.optimization_barrier(tuple(lax.top_k(scores, count)))


@dataclasses.dataclass(frozen=True)
class Rule:
    """When greedy suppression keeps a box.

    Attributes:
        limit: how many boxes to keep at most.
        threshold: the greatest overlap that a box may have with a kept one of its class.
        eta: scales a class's threshold after each kept box, while it is above 0.5.
        normalized: False if the corners are pixels that belong to the box.
        quota: how many candidates of each class are considered, if not all.
        empty_overlap: the overlap of two empty boxes that touch.
    """

    limit: int
    threshold: float
    eta: float = 1.0
    normalized: bool = True
    quota: int | None = None
    empty_overlap: float = np.inf

    def thresholds(self) -> np.ndarray:
        """The threshold of a class that has kept 0, 1, ... boxes. The last one stays."""
        found = [np.float32(self.threshold)]
        while self.eta < 1 and found[-1] > 0.5 and len(found) < self.limit:
            found.append(found[-1] * np.float32(self.eta))
        return np.array(found)

    def overlap(self, x: jax.Array, y: jax.Array) -> jax.Array:
        ratio = overlap(x, y, self.normalized)
        return jnp.where(jnp.isnan(ratio), self.empty_overlap, ratio)


class _Boxes(NamedTuple):
    ids: jax.Array
    labels: jax.Array
    corners: jax.Array
    real: jax.Array

    def tile(self, index: jax.Array, size: int) -> "_Boxes":
        return _Boxes(*(lax.dynamic_slice_in_dim(x, index * size, size) for x in self))

    def whole_tiles(self, size: int) -> "_Boxes":
        spare = -self.ids.shape[0] % size
        return _Boxes(*(jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)) for x in self))


class _Progress(NamedTuple):
    kept: _Boxes
    total: jax.Array
    seen: jax.Array  # the number of candidates of each class so far


def _start(rule: Rule, boxes: jax.Array, classes: int) -> _Progress:
    zeros = jnp.zeros(rule.limit, jnp.int32)
    kept = _Boxes(zeros, zeros, jnp.zeros((rule.limit, boxes.shape[-1]), boxes.dtype), zeros > 0)
    kept = kept.whole_tiles(min(_TILE, rule.limit))
    return _Progress(kept, jnp.int32(0), jnp.zeros(classes, jnp.int32))


def _take_tile(rule: Rule, progress: _Progress, tile: _Boxes) -> _Progress:
    """Keeps those of the next candidates that no kept box suppresses."""
    (kept, total, seen), (_, labels, corners, real) = progress, tile
    thresholds, step, order = rule.thresholds(), min(_TILE, rule.limit), jnp.arange(real.size)
    rivals = (labels[:, None] == labels[None]) & (order[:, None] > order[None]) & real[None]
    if rule.quota is not None:
        rank = seen[labels] + rivals.sum(1, dtype=jnp.int32)
        seen, real = seen.at[labels].add(real.astype(jnp.int32)), real & (rank < rule.quota)

    # What a candidate has met: its greatest overlap with kept rivals, and their number.
    Met = tuple[jax.Array, jax.Array]

    def meet(met: Met, overlaps: jax.Array, rivals: jax.Array) -> Met:
        worst = jnp.maximum(met[0], jnp.where(rivals, overlaps, -jnp.inf).max(1))
        return worst, met[1] + (rivals.sum(1, dtype=jnp.int32) if len(thresholds) > 1 else 0)

    def meet_kept(index: jax.Array, met: Met) -> Met:
        old = kept.tile(index, step)
        rivals = (labels[:, None] == old.labels[None]) & old.real[None]
        return meet(met, rule.overlap(corners, old.corners), rivals)

    def survives(met: Met) -> jax.Array:
        return real & (met[0] <= jnp.take(thresholds, met[1], mode="clip"))

    nothing = jnp.full(real.shape, -jnp.inf, corners.dtype), jnp.zeros_like(labels)
    met = lax.fori_loop(jnp.int32(0), -(-total // step), meet_kept, nothing)
    # A box's fate depends only on those before it. So guessing, and correcting the whole guess at
    # once, settles on the sequential answer, in as many rounds as the longest chain of overlaps.
    overlaps = rule.overlap(corners, corners)
    keep, _ = lax.while_loop(
        lambda guesses: (guesses[0] != guesses[1]).any(),
        lambda guesses: (survives(meet(met, overlaps, rivals & guesses[0][None])), guesses[0]),
        (survives(met), jnp.zeros_like(real)),
    )
    places = jnp.where(keep, total + jnp.cumsum(keep, dtype=jnp.int32) - 1, kept.ids.size)
    kept = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), kept, tile)
    return _Progress(kept, jnp.minimum(total + keep.sum(dtype=jnp.int32), rule.limit), seen)


def _take(rule: Rule, progress: _Progress, candidates: _Boxes) -> _Progress:
    size = min(_TILE, candidates.ids.size)
    end = jnp.where(candidates.real, jnp.arange(candidates.ids.size) + 1, 0).max()
    candidates = candidates.whole_tiles(size)
    return lax.while_loop(
        lambda state: (state[0] * size < end) & (state[1].total < rule.limit),
        lambda state: (state[0] + 1, _take_tile(rule, state[1], candidates.tile(state[0], size))),
        (jnp.int32(0), progress),
    )[1]


@functools.partial(jax.jit, static_argnums=0)
def in_order(
    rule: Rule, boxes: jax.Array, real: jax.Array, labels: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The rows `[limit]` that are kept of `boxes`, which are best first, and their number."""
    ids = jnp.arange(boxes.shape[0], dtype=jnp.int32)
    labels = jnp.zeros_like(ids) if labels is None else labels.astype(jnp.int32)
    candidates = _Boxes(ids, labels, lax.stop_gradient(boxes), real)
    kept, total, _ = _take(rule, _start(rule, boxes, 0), candidates)
    return kept.ids[: rule.limit], total


@functools.partial(jax.jit, static_argnums=0)
def by_class(rule: Rule, boxes: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The flat places `[limit]` that are kept of `scores`, best first, and their number.

    `scores` is `[classes, m]`, with -inf for what is no candidate. `boxes` is `[m, classes, size]`,
    or `[m, 1, size]` if the classes share them.
    """
    boxes, scores = lax.stop_gradient((boxes, scores))
    classes, m = scores.shape
    # One pass over the scores costs more than several tiles, so draw what will likely be enough.
    draw = min(scores.size, max(8 * _TILE, min(8 * rule.limit, 64 * _TILE)))
    State = tuple[_Progress, jax.Array, jax.Array]

    def take_best(state: State) -> State:
        progress, left, _ = state
        best, ids = best_of(left.reshape(-1), draw)
        labels, rows = ids // m, ids % m
        corners = boxes[rows, labels % boxes.shape[1]]
        progress = _take(rule, progress, _Boxes(ids, labels, corners, best > -jnp.inf))
        left = left.at[labels, rows].set(-jnp.inf, unique_indices=True)
        if rule.quota is not None:
            left = jnp.where(progress.seen[:, None] < rule.quota, left, -jnp.inf)
        return progress, left, (best[-1] > -jnp.inf) & (progress.total < rule.limit)

    state = _start(rule, boxes, classes), scores, jnp.bool_(True)
    kept, total, _ = lax.while_loop(lambda state: state[2], take_best, state)[0]
    return kept.ids[: rule.limit], total


@dataclasses.dataclass(frozen=True)
class Decay:
    """How Matrix NMS lowers scores.

    Attributes:
        limit: how many boxes are wanted, if not all.
        quota: how many candidates of each class are considered.
        threshold: the lowered score that a box must exceed.
        sigma: the factor in the Gaussian's exponent, or None for a linear decay.
        normalized: False if the corners are pixels that belong to the box.
    """

    limit: int | None
    quota: int
    threshold: float
    sigma: float | None
    normalized: bool

    def factor(self, overlaps: jax.Array, worst: jax.Array) -> jax.Array:
        """The least factor from the `overlaps` with better boxes, given the `worst` of theirs."""
        if self.sigma is None:
            factors = (1 - overlaps) / (1 - worst[None])
        else:
            factors = jnp.exp((worst[None] ** 2 - overlaps**2) * self.sigma)
        return jnp.where(factors < 1, factors, 1).min(1)


class _Decayed(NamedTuple):
    factors: jax.Array  # `[classes, m]`, NaN where none was needed
    leaders: jax.Array  # the best lowered scores so far
    corners: jax.Array  # the present class's boxes so far, in tiles
    worst: jax.Array  # the greatest overlap of each of them with a better one


@functools.partial(jax.jit, static_argnums=0)
def decay_factors(rule: Decay, boxes: jax.Array, scores: jax.Array) -> jax.Array:
    """The factors for `scores`, which is as for `by_class`; NaN for a box that cannot be chosen."""
    boxes, scores = lax.stop_gradient((boxes, scores))
    size = min(_TILE, rule.quota)
    tiles, order, tops = -(-rule.quota // size), jnp.arange(size), scores.max(1)
    State = tuple[_Decayed, jax.Array, jax.Array, jax.Array]

    def matters(found: _Decayed, score: jax.Array) -> jax.Array:
        """Whether a box with `score` may still be chosen. A decay only moves it toward 0."""
        return (score > -jnp.inf) & (jnp.maximum(score, 0) > found.leaders[-1])

    def take_tile(label: jax.Array, state: State) -> State:
        found, left, _, index = state
        best, rows = best_of(left, size)
        corners = boxes[rows]

        def overlaps_with(others: jax.Array) -> jax.Array:
            return jnp.nan_to_num(overlap(corners, others, rule.normalized))

        def meet(old: jax.Array, met: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            overlaps = overlaps_with(found.corners[old])
            factor = rule.factor(overlaps, found.worst[old])
            return jnp.maximum(met[0], overlaps.max(1)), jnp.minimum(met[1], factor)

        met = jnp.zeros(size, boxes.dtype), jnp.ones(size, boxes.dtype)
        worst, factor = lax.fori_loop(jnp.int32(0), index, meet, met)
        overlaps = jnp.where(order[:, None] > order[None], overlaps_with(corners), 0)
        worst = jnp.maximum(worst, overlaps.max(1))
        factor = jnp.minimum(factor, rule.factor(overlaps, worst)).astype(scores.dtype)
        real = (best > -jnp.inf) & (index * size + order < rule.quota)
        leaders = found.leaders
        if rule.limit is not None:
            lowered = jnp.where(real, best * factor, -jnp.inf)
            leaders = best_of(jnp.concatenate([leaders, lowered]), rule.limit)[0]
        found = _Decayed(
            found.factors.at[label, jnp.where(real, rows, left.size)].set(factor, mode="drop"),
            leaders,
            found.corners.at[index].set(corners),
            found.worst.at[index].set(worst),
        )
        return found, left.at[rows].set(-jnp.inf), best[-1], index + 1

    def take_class(state: tuple[_Decayed, jax.Array]) -> tuple[_Decayed, jax.Array]:
        found, tops = state
        label = tops.argmax()
        found, *_ = lax.while_loop(
            lambda state: matters(state[0], state[2]) & (state[3] < tiles),
            functools.partial(take_tile, label),
            (found, scores[label], tops[label], jnp.int32(0)),
        )
        return found, tops.at[label].set(-jnp.inf)

    found = _Decayed(
        jnp.full_like(scores, jnp.nan),
        jnp.full(rule.limit or 1, rule.threshold, scores.dtype),
        jnp.zeros((tiles, size, 4), boxes.dtype),
        jnp.zeros((tiles, size), boxes.dtype),
    )
    state = lax.while_loop(lambda s: matters(s[0], s[1].max()), take_class, (found, tops))
    return state[0].factors
