"""Boxes, as `[left, top, right, bottom]`: their overlap, coding and clipping, and batches of them.

A batch is packed: the boxes of one image follow those of the last, and a vector counts them.
Spare rows may come after them all.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _math


def as_boxes(boxes: ArrayLike, name: str, *ranks: int) -> jax.Array:
    """`boxes` as floats, refused unless it has one of the `ranks` and a last axis of 4."""
    boxes = jnp.asarray(boxes)
    if boxes.shape[-1:] != (4,) or (ranks and boxes.ndim not in ranks):
        axes = f"{' or '.join(map(str, ranks))} axes" if ranks else "axes"
        raise ArgumentError(f"{name} must have {axes} with 4 in the last, not {boxes.shape}.")
    return boxes.astype(jnp.result_type(boxes, float))


def as_counts(counts: ArrayLike, name: str, rows: int, images: int | None = None) -> jax.Array:
    """`counts` as the int32 numbers of boxes in each image of a packed batch with `rows`."""
    vector = jnp.asarray(counts).reshape(-1).astype(jnp.int32)
    if images is not None and vector.shape != (images,):
        raise ArgumentError(
            f"{name} must count the boxes of each of {images} images, but it has {vector.size}."
        )
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(counts))
    if not is_traced and isinstance(rows, int):
        known = np.asarray(counts)
        if known.sum() > rows or (known < 0).any():
            raise ArgumentError(f"{name} is {known.tolist()}, but there are {rows} boxes.")
    return vector


def owners(counts: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For `rows` of a packed batch: the image, the place in it, and whether the row is real."""
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    image = (ends[None, :-1] <= rows[:, None]).sum(1, dtype=jnp.int32)
    return image, rows - (ends - counts)[image], rows < counts.sum()


def only_rows(real: jax.Array, x: jax.Array) -> jax.Array:
    """`x` with zeros in the rows that are not `real`."""
    return jnp.where(jnp.expand_dims(real, range(real.ndim, x.ndim)), x, 0)


def pack(x: jax.Array, counts: jax.Array) -> jax.Array:
    """The first `counts` rows of each image of `[images, most, ...]`, packed, and then zeros."""
    image, place, real = owners(counts, jnp.arange(x.shape[0] * x.shape[1], dtype=jnp.int32))
    return only_rows(real, x[image, place])


def area(boxes: jax.Array, normalized: bool) -> jax.Array:
    """It is 0 for a box that is inside out. One in pixels includes its last row and column."""
    width, height = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    extra = int(not normalized)
    return jnp.where((width < 0) | (height < 0), 0, (width + extra) * (height + extra))


def _shared(x: jax.Array, y: jax.Array, axis: int) -> jax.Array:
    """The length that boxes `[n, 4]` and `[m, 4]` share along `axis`; below 0 if they are apart."""
    end = jnp.minimum(x[:, None, axis + 2], y[None, :, axis + 2])
    return end - jnp.maximum(x[:, None, axis], y[None, :, axis])


def overlap(x: jax.Array, y: jax.Array, normalized: bool) -> jax.Array:
    """The intersection over union `[n, m]` by which NMS compares boxes, or polygons of 4+ points.

    It is NaN for two empty boxes that touch.
    """
    if x.shape[1] != 4:
        return _polygon_overlap(x, y)
    extra, a, b = int(not normalized), x[:, None], y[None]
    both = (_shared(x, y, 0) + extra) * (_shared(x, y, 1) + extra)
    apart = (b[..., 0] > a[..., 2]) | (b[..., 2] < a[..., 0])
    apart |= (b[..., 1] > a[..., 3]) | (b[..., 3] < a[..., 1])
    return jnp.where(apart, 0, both / (area(a, normalized) + area(b, normalized) - both))


def _polygon_overlap(x: jax.Array, y: jax.Array) -> jax.Array:
    # A polygon is the sum of the regions under its edges, each signed by the edge's direction. So
    # an intersection is the signed sum, over pairs of edges, of the region under both.
    def edges(points: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The starts and ends `[n, m, points, 2]`, measured from nearby to keep the precision."""
        points = points.reshape(*points.shape[:2], -1, 2) - x[:, None, None, :2]
        return points, jnp.roll(points, -1, 2)

    def size(start: jax.Array, end: jax.Array) -> jax.Array:
        return abs(((end - start)[..., 0] * (end + start)[..., 1]).sum(-1)) / 2

    def height(start: jax.Array, end: jax.Array, at: jax.Array) -> jax.Array:
        run, rise = jnp.moveaxis(end - start, -1, 0)
        return start[..., 1] + rise * ((at - start[..., 0]) / jnp.where(run == 0, 1, run))

    first, second = edges(x[:, None]), edges(y[None])
    (a, b), (c, d) = (p[:, :, :, None] for p in first), (p[:, :, None] for p in second)
    left = jnp.maximum(jnp.minimum(a, b), jnp.minimum(c, d))[..., 0]
    right = jnp.minimum(jnp.maximum(a, b), jnp.maximum(c, d))[..., 0]
    p, q, r, s = (height(*edge, at) for at in (left, right) for edge in ((a, b), (c, d)))
    near, far = abs(p - q), abs(r - s)
    cross = (p - q) * (r - s) < 0
    gap = jnp.where(cross, (near**2 + far**2) / jnp.where(cross, near + far, 1), near + far)
    sign = jnp.sign((b - a)[..., 0]) * jnp.sign((d - c)[..., 0])
    under = jnp.where(right > left, sign * (right - left) * (p + q + r + s - gap) / 4, 0)
    both, sizes = abs(under.sum((2, 3))), (size(*first), size(*second))
    return jnp.where(jnp.minimum(*sizes) > 0, both / (sum(sizes) - both), 0)


def iou_similarity(x: ArrayLike, y: ArrayLike, box_normalized: bool = True) -> jax.Array:
    """The intersection over union `[n, m]` of each of the boxes `[n, 4]` with each of `[m, 4]`.

    Unless `box_normalized`, the corners are pixels that belong to the box, which adds 1 to a side.

    >>> F.iou_similarity(jnp.array([[0.0, 0, 2, 2]]), jnp.array([[0.0, 0, 2, 1], [3, 3, 4, 4]]))
    Array([[0.5, 0. ]], dtype=float32)
    """
    x, y, extra = as_boxes(x, "x", 2), as_boxes(y, "y", 2), int(not box_normalized)
    width, height = (jnp.maximum(_shared(x, y, axis) + extra, 0) for axis in (0, 1))
    first, second = ((b[:, 2] - b[:, 0] + extra) * (b[:, 3] - b[:, 1] + extra) for b in (x, y))
    return width * height / (first[:, None] + second[None] - width * height + 1e-10)


@jax.numpy_rank_promotion("allow")
def decode(
    priors: jax.Array, deltas: jax.Array, normalized: bool, most_growth: float | None = None
) -> jax.Array:
    """`priors`, moved and scaled by `deltas`. `most_growth` limits the logarithm of the scale."""
    extra = int(not normalized)
    size = priors[..., 2:] - priors[..., :2] + extra
    centre = deltas[..., :2] * size + (priors[..., :2] + size / 2)
    half = jnp.exp(jnp.clip(deltas[..., 2:], max=most_growth)) * size / 2
    return jnp.concatenate([centre - half, centre + half - extra], -1)


@jax.numpy_rank_promotion("allow")
def box_coder(
    prior_box: ArrayLike,
    prior_box_var: ArrayLike | Sequence[float] | None,
    target_box: ArrayLike,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    *,
    name: str | None = None,
) -> jax.Array:
    """Turns boxes into offsets from prior boxes, or such offsets back into boxes.

    An offset is the shift of the centre in units of the prior's size, and then the logarithm of
    the ratio of the sizes. Each of the four numbers is divided by its variance.

    Args:
        prior_box: `[m, 4]`.
        prior_box_var: the variances, `[m, 4]` or four for all; None for ones.
        target_box: boxes `[n, 4]` to encode, or offsets `[n, m, 4]` to decode.
        code_type: "encode_center_size" or "decode_center_size".
        box_normalized: False if the corners are pixels that belong to the box.
        axis: 1 to decode offsets `[m, n, 4]` instead.

    Returns:
        Offsets `[n, m, 4]`, or boxes in the shape of `target_box`.
    """
    priors = as_boxes(prior_box, "prior_box", 2)
    variance = jnp.asarray([1] * 4 if prior_box_var is None else prior_box_var, priors.dtype)
    if variance.shape not in ((4,), priors.shape):
        raise ArgumentError(f"prior_box_var must be (4,) or {priors.shape}, not {variance.shape}.")
    if code_type == "encode_center_size":
        boxes, extra = as_boxes(target_box, "target_box", 2)[:, None], int(not box_normalized)
        size = priors[:, 2:] - priors[:, :2] + extra
        shift = ((boxes[..., :2] + boxes[..., 2:]) / 2 - (priors[:, :2] + size / 2)) / size
        growth = jnp.log(abs((boxes[..., 2:] - boxes[..., :2] + extra) / size))
        return jnp.concatenate([shift, growth], -1) / variance
    if code_type != "decode_center_size" or axis not in (0, 1):
        raise ArgumentError(
            "code_type must be 'encode_center_size' or 'decode_center_size', and axis 0 or 1, "
            f"not {code_type!r} and {axis!r}."
        )
    deltas = as_boxes(target_box, "target_box", 3)
    if axis == 1:
        priors, variance = priors[:, None], variance[..., None, :]
    return decode(priors, deltas * variance, box_normalized)


def box_decoder_and_assign(
    prior_box: ArrayLike,
    prior_box_var: ArrayLike,
    target_box: ArrayLike,
    box_score: ArrayLike,
    box_clip: float,
) -> tuple[jax.Array, jax.Array]:
    """Decodes a box in pixels for each class, and picks that of the best class other than 0.

    Args:
        prior_box: `[n, 4]`.
        prior_box_var: the four variances.
        target_box: the offsets, `[n, classes * 4]`.
        box_score: `[n, classes]`.
        box_clip: the limit on the logarithm of a side's growth.

    Returns:
        All the boxes, `[n, classes * 4]`, and the picked ones, `[n, 4]`.
    """
    priors, scores = as_boxes(prior_box, "prior_box", 2), jnp.asarray(box_score)
    variance = jnp.asarray(prior_box_var).reshape(-1)[None, None, :4]
    deltas = jnp.asarray(target_box).reshape(*scores.shape, 4) * variance
    boxes = decode(priors[:, None], deltas, False, box_clip)
    # The prior stands in for class 0, and wins only if no other class scores above -1.
    best = scores.at[:, 0].set(-1).argmax(1)[:, None, None]
    picked = jnp.take_along_axis(boxes.at[:, 0].set(priors), best, 1)[:, 0]
    return boxes.reshape(jnp.shape(target_box)), picked


@jax.numpy_rank_promotion("allow")
def clip_to(boxes: jax.Array, size: jax.Array) -> jax.Array:
    """`boxes`, with their corners between 0 and `size`, which is a height and a width."""
    return jnp.maximum(jnp.minimum(boxes, jnp.concatenate([size[..., ::-1]] * 2, -1)), 0)


def original_size(im_info: jax.Array) -> jax.Array:
    """The height and width that an image had before it was scaled."""
    return _math.round(im_info[..., :2] / im_info[..., 2:3], half_to_even=False)


def box_clip(input: ArrayLike, im_info: ArrayLike, rois_num: ArrayLike | None = None) -> jax.Array:
    """Clips boxes to the pixels that their image had before it was scaled.

    Args:
        input: `[images, ..., 4]`, or with `rois_num` a packed batch `[rows, ..., 4]`.
        im_info: `[images, 3]`: the height and width after scaling, and the scale.
        rois_num: the number of rows of each image.
    """
    boxes, info = jnp.asarray(input), jnp.asarray(im_info)
    if boxes.ndim < 2 or boxes.shape[-1] % 4 or info.shape[1:] != (3,):
        raise ArgumentError(
            f"box_clip needs boxes [rows, ..., 4] and im_info [images, 3], not {boxes.shape} and "
            f"{info.shape}."
        )
    last, rows = original_size(info) - 1, boxes.shape[0]
    if rois_num is not None:
        counts = as_counts(rois_num, "rois_num", rows, info.shape[0])
        last = last[owners(counts, jnp.arange(rows))[0]]
    fours = boxes.reshape(*boxes.shape[:-1], boxes.shape[-1] // 4, 4)
    return clip_to(fours, jnp.expand_dims(last, range(1, boxes.ndim))).reshape(boxes.shape)


def polygon_box_transform(input: ArrayLike) -> jax.Array:
    """Turns EAST's offsets `[n, 2 * points, height, width]` into points, four pixels to a cell."""
    x = jnp.asarray(input)
    channel, row, column = (jax.lax.broadcasted_iota(jnp.int32, x.shape, i) for i in (1, 2, 3))
    return (4 * jnp.where(channel % 2, row, column)).astype(x.dtype) - x
