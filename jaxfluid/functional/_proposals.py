"""Region proposals, and their routing to and from the levels of a feature pyramid."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._boxes import (
    area,
    as_boxes,
    as_counts,
    clip_to,
    decode,
    only_rows,
    owners,
    pack,
)
from jaxfluid.functional._suppression import Rule, best_of, in_order

_MOST_GROWTH = math.log(1000 / 16)


def _tally(image: jax.Array, chosen: jax.Array, images: int) -> jax.Array:
    """How many of the `chosen` rows each image has."""
    return jnp.zeros(images, jnp.int32).at[image].add(chosen.astype(jnp.int32))


def generate_proposals(
    scores: ArrayLike,
    bbox_deltas: ArrayLike,
    img_size: ArrayLike,
    anchors: ArrayLike,
    variances: ArrayLike,
    pre_nms_top_n: int = 6000,
    post_nms_top_n: int = 1000,
    nms_thresh: float = 0.5,
    min_size: float = 0.1,
    eta: float = 1.0,
    pixel_offset: bool = False,
    *,
    scale: ArrayLike | None = None,
    allow_empty: bool = False,
    name: str | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Decodes the best anchors of each image, clips them, and drops small and overlapping ones.

    Args:
        scores: `[images, anchors, height, width]`.
        bbox_deltas: offsets as for `box_coder`, `[images, anchors * 4, height, width]`.
        img_size: `[images, 2]`, the height and width.
        anchors: `[height, width, anchors, 4]`, or the same flattened to `[..., 4]`.
        variances: in the shape of `anchors`.
        pre_nms_top_n: how many anchors to decode, or 0 for all.
        post_nms_top_n: how many proposals an image may have, or 0 for any number.
        nms_thresh: the greatest intersection over union of two proposals. 0 turns off both
            suppression and `post_nms_top_n`.
        min_size: the shortest side that a proposal may have, which is at least 1.
        eta: scales the threshold after each kept box, while it is above 0.5.
        pixel_offset: whether the corners are pixels that belong to the box.
        scale: `[images]`, the factor that each image was scaled by. `min_size` then holds
            for the unscaled image, as in Paddle 1.
        allow_empty: whether an image may have no proposal, as in Paddle 1. Otherwise it gets one
            box of zeros.

    Returns:
        The proposals `[images * post_nms_top_n, 4]`, packed and followed by zeros; their scores
        `[..., 1]`; and the number in each image. There are fewer rows where that many cannot be
        found. As in Paddle, no gradient flows.
    """
    scores, deltas = lax.stop_gradient((widened(scores), widened(bbox_deltas)))
    priors, spread = as_boxes(anchors, "anchors"), as_boxes(variances, "variances")
    priors, spread = lax.stop_gradient((priors.reshape(-1, 4), spread.reshape(-1, 4)))
    sizes, total = lax.stop_gradient(widened(img_size)), math.prod(scores.shape[1:])
    if (
        scores.ndim != 4
        or deltas.shape != (scores.shape[0], 4 * scores.shape[1], *scores.shape[2:])
        or not total == priors.shape[0] == spread.shape[0]
        or sizes.shape != (scores.shape[0], 2)
    ):
        raise ArgumentError(
            "Scores [n, a, h, w] need bbox_deltas [n, 4 * a, h, w], img_size [n, 2], and h * w * a "
            f"anchors and variances. These are {scores.shape}, {deltas.shape}, {sizes.shape}, "
            f"{priors.shape[0]} and {spread.shape[0]}."
        )
    decoded = min(pre_nms_top_n, total) if pre_nms_top_n > 0 else total
    limit = min(post_nms_top_n, decoded) if post_nms_top_n > 0 and nms_thresh > 0 else decoded
    extra = int(pixel_offset)

    def propose(image: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
        scores, deltas, size, factor = image
        best, ids = best_of(jnp.moveaxis(scores, 0, -1).ravel(), decoded)
        cell, kind = jnp.divmod(ids, scores.shape[0])
        offsets = deltas.reshape(scores.shape[0], 4, -1)[kind, :, cell] * spread[ids]
        boxes = clip_to(decode(priors[ids], offsets, not pixel_offset, _MOST_GROWTH), size - extra)
        sides = boxes[:, 2:] - boxes[:, :2]
        real = (sides / factor + extra >= max(min_size, 1)).all(1)
        if pixel_offset:
            real &= (boxes[:, :2] + (sides + 1) / 2 <= size[None, ::-1]).all(1)
        if nms_thresh > 0:
            kept, count = in_order(Rule(limit, nms_thresh, eta, not pixel_offset), boxes, real)
        else:
            kept, count = jnp.nonzero(real, size=limit)[0], real.sum(dtype=jnp.int32)
        real = jnp.arange(limit) < count
        return only_rows(real, boxes[kept]), only_rows(real, best[kept]), count

    factors = jnp.ones_like(sizes[:, 0]) if scale is None else widened(scale)
    boxes, best, counts = lax.map(propose, (scores, deltas, sizes, factors))
    counts = counts if allow_empty else jnp.maximum(counts, 1)
    return pack(boxes, counts), pack(best, counts)[:, None], counts


def distribute_fpn_proposals(
    fpn_rois: ArrayLike,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = False,
    rois_num: ArrayLike | None = None,
    *,
    name: str | None = None,
) -> tuple[list[jax.Array], jax.Array, list[jax.Array]]:
    """Sends each region to the level `floor(refer_level + log2(sqrt(area) / refer_scale))`.

    Args:
        fpn_rois: a packed batch `[rows, 4]`.
        min_level: the lowest level, which also gets all that is smaller.
        max_level: the highest, which also gets all that is larger.
        refer_level: the level of a square whose side is `refer_scale`.
        refer_scale: that side, in pixels.
        pixel_offset: whether the corners are pixels that belong to the box.
        rois_num: the number of rows of each image; by default, one image has them all.

    Returns:
        For each level its regions `[rows, 4]`, packed and followed by zeros; each region's place
        `[rows, 1]` among the real rows of all the levels, end to end; and for each level the
        number in each image.
    """
    rois = as_boxes(fpn_rois, "fpn_rois", 2)
    if max_level < min_level:
        raise ArgumentError(f"max_level {max_level} must not be below min_level {min_level}.")
    rows = rois.shape[0]
    counts = as_counts(jnp.full(1, rows) if rois_num is None else rois_num, "rois_num", rows)
    image, _, real = owners(counts, jnp.arange(rows))
    ratio = jnp.sqrt(area(lax.stop_gradient(widened(rois)), not pixel_offset)) / refer_scale + 1e-6
    steps = jnp.array([2.0 ** (k - refer_level) for k in range(min_level + 1, max_level + 1)])
    level = (ratio[:, None] >= steps[None]).sum(1)
    regions, numbers, places, before = [], [], jnp.zeros(rows, jnp.int32), jnp.int32(0)
    for index in range(max_level - min_level + 1):
        chosen = real & (level == index)
        rank = jnp.cumsum(chosen, dtype=jnp.int32) - 1
        regions.append(
            jnp.zeros_like(rois).at[jnp.where(chosen, rank, rows)].set(rois, mode="drop")
        )
        numbers.append(_tally(image, chosen, counts.shape[0]))
        places = jnp.where(chosen, before + rank, places)
        before += chosen.sum(dtype=jnp.int32)
    return regions, places[:, None], numbers


def collect_fpn_proposals(
    multi_rois: Sequence[ArrayLike],
    multi_scores: Sequence[ArrayLike],
    min_level: int,
    max_level: int,
    post_nms_top_n: int,
    rois_num_per_level: Sequence[ArrayLike] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Keeps the best proposals of all the levels. The images of a batch share the limit.

    Args:
        multi_rois: for each level, a packed batch `[rows, 4]`.
        multi_scores: for each level, `[rows, 1]`.
        min_level: the number of the first level.
        max_level: that of the last level to read.
        post_nms_top_n: how many proposals to keep.
        rois_num_per_level: for each level, the number of rows of each image; by default, one
            image has them all.

    Returns:
        The proposals `[post_nms_top_n, 4]`, packed and followed by zeros, and the number in each
        image. An image's are in order of falling score. There are no more rows than were given.
    """
    if post_nms_top_n < 0:
        raise ArgumentError(f"post_nms_top_n must be at least 0, not {post_nms_top_n}.")
    parts, images = [], None
    for level in range(min(max_level - min_level + 1, len(multi_rois))):
        rois, scores = as_boxes(multi_rois[level], "multi_rois", 2), widened(multi_scores[level])
        rows = rois.shape[0]
        given = jnp.full(1, rows) if rois_num_per_level is None else rois_num_per_level[level]
        counts = as_counts(given, "rois_num_per_level", rows, images)
        images, (image, _, real) = counts.shape[0], owners(counts, jnp.arange(rows))
        scores = jnp.where(real, jnp.nan_to_num(scores.reshape(rows)), -jnp.inf)
        parts.append((rois, lax.stop_gradient(scores), jnp.where(real, image, images)))
    if images is None:
        raise ArgumentError("collect_fpn_proposals needs at least one level.")
    # Of equal scores, Paddle takes the last first.
    rois, scores, image = (jnp.concatenate(part)[::-1] for part in zip(*parts, strict=True))
    best = best_of(scores, min(post_nms_top_n, scores.size))[1]
    best = best[jnp.argsort(image[best])]
    real = image[best] < images
    return only_rows(real, rois[best]), _tally(image[best], real, images)
