"""Non-maximum suppression. Results have fixed shapes: the real rows, then zeros, and a count."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._boxes import (
    as_boxes,
    as_counts,
    clip_to,
    decode,
    only_rows,
    original_size,
    overlap,
    owners,
    pack,
)
from jaxfluid.functional._suppression import Decay, Rule, best_of, by_class, decay_factors, in_order

Detections = tuple[jax.Array, jax.Array, jax.Array]
_BOX_SIZES = (4, 8, 16, 24, 32)


def _at_most(top_k: int | None, available: int) -> int:
    return available if top_k is None or top_k < 0 else min(top_k, available)


def _candidates(scores: jax.Array, threshold: float, background: int = -1) -> jax.Array:
    """`[..., classes, m]`, with -inf for what is no candidate."""
    label = lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 2)
    scores = widened(lax.stop_gradient(scores))
    ranked = jnp.where(scores == 0, 0, scores)  # `top_k` would put -0.0 below 0.0
    return jnp.where((scores > threshold) & (label != background), ranked, -jnp.inf)


def _rows(labels: jax.Array, scores: jax.Array, boxes: jax.Array) -> jax.Array:
    return jnp.concatenate([labels[..., None].astype(boxes.dtype), scores[..., None], boxes], -1)


def _nothing(boxes: jax.Array, images: int) -> Detections:
    rows = jnp.zeros((0, boxes.shape[-1] + 2), boxes.dtype)
    return rows, jnp.zeros(images, jnp.int32), jnp.zeros((0, 1), jnp.int32)


def _check_shared(boxes: jax.Array, scores: jax.Array, sizes: Sequence[int]) -> None:
    fits = boxes.ndim == scores.ndim == 3 and boxes.shape[:2] == scores.shape[::2]
    if not fits or boxes.shape[2] not in sizes:
        raise ArgumentError(
            f"bboxes must be [images, boxes, 4] and scores [images, classes, boxes], not "
            f"{boxes.shape} and {scores.shape}."
        )


def nms(
    boxes: ArrayLike,
    iou_threshold: float = 0.3,
    scores: ArrayLike | None = None,
    category_idxs: ArrayLike | None = None,
    categories: Sequence[int] | None = None,
    top_k: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Goes through boxes from the best down, and drops those that overlap a kept one.

    Args:
        boxes: `[m, 4]`.
        iou_threshold: the greatest intersection over union that two kept boxes may have.
        scores: `[m]`. Without them, the boxes are taken in order.
        category_idxs: `[m]`. Boxes of different categories do not suppress each other.
        categories: the categories to keep; by default, all.
        top_k: how many boxes to keep at most. Paddle heeds it only with categories.

    Returns:
        The indices of the kept boxes, best first and followed by zeros, and their number.

    >>> boxes = jnp.array([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]])
    >>> index, count = F.nms(boxes, 0.5, scores=jnp.array([0.7, 0.9, 0.8]))
    >>> index[:count].tolist()
    [1, 2]
    """
    boxes = widened(as_boxes(boxes, "boxes", 2))
    m = boxes.shape[0]
    for name, vector in {"scores": scores, "category_idxs": category_idxs}.items():
        if vector is not None and jnp.shape(vector) != (m,):
            raise ArgumentError(
                f"{name} must be ({m},), as the boxes are, not {jnp.shape(vector)}."
            )
    if not (limit := _at_most(top_k, m)):
        return jnp.zeros(0, jnp.int32), jnp.int32(0)
    order = jnp.arange(m) if scores is None else jnp.argsort(jnp.asarray(scores), descending=True)
    labels = None if category_idxs is None else jnp.asarray(category_idxs)[order]
    real = jnp.ones(m, bool)
    if labels is not None and categories is not None:
        real = jnp.isin(labels, jnp.asarray(categories))
    kept, count = in_order(Rule(limit, iou_threshold, empty_overlap=0), boxes[order], real, labels)
    return only_rows(jnp.arange(limit) < count, order[kept].astype(jnp.int32)), count


def multiclass_nms(
    bboxes: ArrayLike,
    scores: ArrayLike,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
    *,
    rois_num: ArrayLike | None = None,
) -> Detections:
    """Suppresses overlapping boxes within each class, and keeps each image's best.

    Args:
        bboxes: `[images, m, 4]`, which the classes share. Polygons of 4, 8, 12 or 16 points may
            stand for them. With `rois_num`, a packed batch `[rows, classes, 4]`.
        scores: `[images, classes, m]`, or with `rois_num`, `[rows, classes]`.
        score_threshold: the score that a candidate must exceed.
        nms_top_k: how many candidates of each class to consider, or -1 for all.
        keep_top_k: how many detections an image may have, or -1 for any number.
        nms_threshold: the greatest intersection over union of two kept boxes of a class.
        normalized: False if the corners are pixels that belong to the box.
        nms_eta: scales a class's threshold after each kept box, while it is above 0.5.
        background_label: the class to leave out, or -1 for none.
        rois_num: the number of rows of each image.

    Returns:
        The detections `[images * keep_top_k, 6]`, packed and followed by zeros; the number in each
        image; and the place `[..., 1]` of each in `bboxes.reshape(-1, 4)`. A detection is a class,
        a score and a box. An image's are in order of class, and then of falling score or, with
        `rois_num`, of row. There are fewer rows where that many cannot be found.

    >>> boxes = jnp.array([[[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]]])
    >>> scores = jnp.array([[[0.5, 0.75, 0.25]]])
    >>> found, counts, _ = F.multiclass_nms(boxes, scores, 0.1, -1, 3, background_label=-1)
    >>> found[: counts[0]].tolist()
    [[0.0, 0.75, 0.0, 0.0, 4.0, 5.0], [0.0, 0.25, 6.0, 6.0, 8.0, 8.0]]
    """
    boxes, scores = widened(bboxes), widened(scores)
    if rois_num is None:
        _check_shared(boxes, scores, _BOX_SIZES)
        images, classes, m = scores.shape
    elif scores.ndim != 2 or boxes.shape != (*scores.shape, 4):
        raise ArgumentError(
            f"With rois_num, bboxes must be [rows, classes, 4] and scores [rows, classes], not "
            f"{boxes.shape} and {scores.shape}."
        )
    else:
        m, classes = scores.shape
        rois_num = as_counts(rois_num, "rois_num", m)
        images = rois_num.shape[0]
    quota = _at_most(nms_top_k, m)
    limit = _at_most(keep_top_k, quota * (classes - (0 <= background_label < classes)))
    if limit == 0 or images == 0:
        return _nothing(boxes, images)
    rule = Rule(limit, nms_threshold, nms_eta, normalized, quota if quota < m else None)

    def choose(boxes: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
        ids, count = by_class(rule, boxes, _candidates(scores, score_threshold, background_label))
        key = ids // m if rois_num is None else ids
        return ids[jnp.argsort(jnp.where(jnp.arange(limit) < count, key, scores.size))], count

    if rois_num is None:
        ids, counts = lax.map(lambda pair: choose(*pair), (boxes[:, :, None], scores))
        image, labels, rows = jnp.arange(images, dtype=jnp.int32)[:, None], ids // m, ids % m
        found = _rows(labels, scores[image, labels, rows], boxes[image, rows])
        return pack(found, counts), counts, pack(image * m + rows, counts)[:, None]
    owner, _, real = owners(rois_num, jnp.arange(m))
    ids, counts = lax.map(
        lambda image: choose(boxes, jnp.where((real & (owner == image))[None], scores.T, -jnp.inf)),
        jnp.arange(images),
    )
    labels, rows = ids // m, ids % m
    found = pack(_rows(labels, scores[rows, labels], boxes[rows, labels]), counts)
    return found[: scores.size], counts, pack(rows * classes + labels, counts)[: scores.size, None]


def matrix_nms(
    bboxes: ArrayLike,
    scores: ArrayLike,
    score_threshold: float,
    post_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
    *,
    name: str | None = None,
) -> Detections:
    """Lowers the score of a box by its overlap with better ones of its class, as in SOLOv2.

    Args:
        bboxes: `[images, m, 4]`.
        scores: `[images, classes, m]`.
        score_threshold: the score that a candidate must exceed.
        post_threshold: the lowered score that a detection must exceed.
        nms_top_k: how many candidates of each class to consider, or -1 for all.
        keep_top_k: how many detections an image may have, or -1 for any number.
        use_gaussian: whether the decay is Gaussian in the overlap, or linear.
        gaussian_sigma: the factor in the Gaussian's exponent.
        background_label: the class to leave out, or -1 for none.
        normalized: False if the corners are pixels that belong to the box.

    Returns:
        What `multiclass_nms` does, with each image's detections in order of falling score.
    """
    boxes, scores = widened(bboxes), widened(scores)
    _check_shared(boxes, scores, [4])
    images, classes, m = scores.shape
    quota = _at_most(nms_top_k, m)
    most = quota * (classes - (0 <= background_label < classes))
    if (limit := _at_most(keep_top_k, most)) == 0 or images == 0:
        return _nothing(boxes, images)
    sigma = gaussian_sigma if use_gaussian else None
    rule = Decay(limit if limit < most else None, quota, post_threshold, sigma, normalized)

    def choose(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        candidates = _candidates(pair[1], score_threshold, background_label)
        factors = decay_factors(rule, pair[0], candidates)
        best, ids = best_of(_candidates(candidates * factors, post_threshold).ravel(), limit)
        real = best > -jnp.inf
        return ids, only_rows(real, factors.ravel()[ids]), real.sum(dtype=jnp.int32)

    ids, factors, counts = lax.map(choose, (boxes, scores))
    image, labels, rows = jnp.arange(images, dtype=jnp.int32)[:, None], ids // m, ids % m
    found = _rows(labels, scores[image, labels, rows] * factors, boxes[image, rows])
    return pack(found, counts), counts, pack(image * m + rows, counts)[:, None]


def locality_aware_nms(
    bboxes: ArrayLike,
    scores: ArrayLike,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = -1,
) -> tuple[jax.Array, jax.Array]:
    """EAST's suppression: `multiclass_nms` for one class, after merging neighbours.

    A run of boxes that overlap by more than `nms_threshold` becomes one box: their mean, weighted
    by score, with the sum of the scores. Returns the detections and the number in each image.
    """
    boxes, scores = widened(bboxes), widened(scores)
    _check_shared(boxes, scores, _BOX_SIZES)
    if scores.shape[1] != 1:
        raise ArgumentError(f"locality_aware_nms takes one class, not {scores.shape[1]}.")
    if 0 in scores.shape:
        return _nothing(boxes, scores.shape[0])[:2]
    Box = tuple[jax.Array, jax.Array]

    def step(run: Box, new: Box) -> tuple[Box, Box]:
        joins = overlap(new[0][None], run[0][None], normalized)[0, 0] > nms_threshold
        total = run[1] + new[1]
        mean = (new[0] * new[1] + run[0] * run[1]) / jnp.where(joins, total, 1)
        ended = run[0], jnp.where(joins, -jnp.inf, run[1])
        return (jnp.where(joins, mean, new[0]), jnp.where(joins, total, new[1])), ended

    def merge(boxes: jax.Array, scores: jax.Array) -> Box:
        last, ended = lax.scan(step, (boxes[0], scores[0]), (boxes[1:], scores[1:]))
        return jnp.concatenate([ended[0], last[0][None]]), jnp.append(ended[1], last[1])

    boxes, scores = jax.vmap(merge)(boxes, scores[:, 0])
    limits = score_threshold, nms_top_k, keep_top_k, nms_threshold
    return multiclass_nms(boxes, scores[:, None], *limits, normalized, nms_eta, background_label)[
        :2
    ]


def retinanet_detection_output(
    bboxes: Sequence[ArrayLike],
    scores: Sequence[ArrayLike],
    anchors: Sequence[ArrayLike],
    im_info: ArrayLike,
    score_threshold: float = 0.05,
    nms_top_k: int = 1000,
    keep_top_k: int = 100,
    nms_threshold: float = 0.3,
    nms_eta: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Decodes the best boxes of each level of RetinaNet, and suppresses them within each class.

    Args:
        bboxes: for each level, offsets `[images, m, 4]`.
        scores: for each level, `[images, m, classes]`.
        anchors: for each level, `[m, 4]` in pixels.
        im_info: `[images, 3]`: the height and width after scaling, and the scale.
        score_threshold: the score that a candidate must exceed. For the last level it is 0.
        nms_top_k: how many candidates of each level to consider, or -1 for all.
        keep_top_k: how many detections an image may have, or -1 for any number.
        nms_threshold: the greatest intersection over union of two kept boxes of a class.
        nms_eta: scales a class's threshold after each kept box, while it is above 0.5.

    Returns:
        Detections as from `multiclass_nms`, and the number in each image. They are in order of
        falling score, in the unscaled image's pixels, and their classes count from 1.
    """
    thresholds = [score_threshold] * (len(scores) - 1) + [0.0]
    priors = [as_boxes(level, "anchors").reshape(-1, 4) for level in anchors]

    def detect(image: tuple[list[jax.Array], list[jax.Array], jax.Array]) -> tuple[jax.Array, ...]:
        *levels, info = image
        parts = []
        for deltas, level, prior, threshold in zip(*levels, priors, thresholds, strict=True):
            ranked = _candidates(level, threshold).ravel()
            best, ids = best_of(ranked, _at_most(nms_top_k, level.size))
            rows, labels = jnp.divmod(ids, level.shape[1])
            corners = decode(prior[rows], deltas[rows], False) / info[2]
            corners = clip_to(corners, original_size(info) - 1)
            parts.append((best, labels, _rows(labels + 1, level[rows, labels], corners)))
        best, labels, found = map(jnp.concatenate, zip(*parts, strict=True))
        if not (limit := _at_most(keep_top_k, best.size)):
            return found[:0], jnp.int32(0)
        order = jnp.lexsort((labels, -best))
        rule = Rule(limit, nms_threshold, nms_eta, normalized=False)
        kept, count = in_order(rule, found[order, 2:], best[order] > -jnp.inf, labels[order])
        return found[order[kept]], count

    batch = list(map(widened, bboxes)), list(map(widened, scores)), widened(im_info)
    found, counts = lax.map(detect, batch)
    return pack(found, counts), counts
