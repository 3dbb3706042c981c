"""One-stage detectors: decoding the boxes of YOLO, and the losses of YOLO and RetinaNet."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._activation import sigmoid
from jaxfluid.functional._boxes import as_boxes, iou_similarity


@jax.numpy_rank_promotion("allow")
def yolo_box(
    x: ArrayLike,
    img_size: ArrayLike,
    anchors: Sequence[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool = True,
    *,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
    square_grid: bool = False,
    name: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Corners `[N, boxes, 4]` in pixels and scores `[N, boxes, classes]`; zeros for weak boxes.

    Paddle 1 took the grid of `x` for square, which `square_grid` repeats.
    """
    (n, _, h, w), count = (x := jnp.asarray(x)).shape, len(anchors) // 2
    cells = jnp.moveaxis(x[:, count * iou_aware :].reshape(n, count, 5 + class_num, h, w), 2, -1)
    confidence = sigmoid(cells[..., 4:5])
    if iou_aware:
        overlap = sigmoid(x[:, :count, :, :, None])
        confidence = confidence ** (1 - iou_aware_factor) * overlap**iou_aware_factor
    grid = jnp.array([h if square_grid else w, h], x.dtype)
    corner = jnp.stack(jnp.meshgrid(jnp.arange(w), jnp.arange(h)), -1)
    centre = (corner + (sigmoid(cells[..., :2]) - 0.5) * scale_x_y + 0.5) / grid
    prior = np.reshape(anchors, (count, 1, 1, 2))
    half = jnp.exp(cells[..., 2:4]) * prior / (2 * downsample_ratio * grid)
    pixels = jnp.asarray(img_size)[:, None, None, None, ::-1].astype(x.dtype)
    low, high = (centre - half) * pixels, (centre + half) * pixels
    if clip_bbox:
        low, high = jnp.maximum(low, 0), jnp.minimum(high, pixels - 1)
    weak = confidence < conf_thresh
    boxes = jnp.where(weak, 0, jnp.concatenate([low, high], -1))
    scores = jnp.where(weak, 0, confidence * sigmoid(cells[..., 5:]))
    return boxes.reshape(n, count * h * w, 4), scores.reshape(n, count * h * w, class_num)


def _cross_entropy(logits: jax.Array, target: ArrayLike) -> jax.Array:
    return jax.nn.softplus(logits) - logits * target


def _corners(centre: jax.Array, size: jax.Array) -> jax.Array:
    return jnp.concatenate([centre - size / 2, centre + size / 2], -1).reshape(-1, 4)


@jax.numpy_rank_promotion("allow")
def yolo_loss(
    x: ArrayLike,
    gt_box: ArrayLike,
    gt_label: ArrayLike,
    anchors: Sequence[int],
    anchor_mask: Sequence[int],
    class_num: int,
    ignore_thresh: float,
    downsample_ratio: int,
    gt_score: ArrayLike | None = None,
    use_label_smooth: bool = True,
    *,
    scale_x_y: float = 1.0,
    name: str | None = None,
) -> jax.Array:
    """YOLOv3's loss `[images]` for one of its heads.

    Each true box is given to the anchor that is nearest in shape, in the cell of its centre. That
    prediction has a loss for its box and its class, and all have one for their confidence.

    Args:
        x: `[images, len(anchor_mask) * (5 + class_num), side, side]`. Only this gets a gradient.
        gt_box: `[images, boxes, 4]`: the centre, width and height as fractions of the image. A
            box without width or height is padding.
        gt_label: `[images, boxes]`.
        anchors: the width and height in pixels of each anchor, of all the heads.
        anchor_mask: which of them are this head's.
        class_num: the number of classes.
        ignore_thresh: a prediction that overlaps a true box by more is not taken for background.
        downsample_ratio: a cell's side in pixels.
        gt_score: `[images, boxes]`, the weight of each true box, as from mixup.
        use_label_smooth: whether the classes' targets are moved in from 0 and 1.
        scale_x_y: stretches the predicted centres, in finding that overlap.
    """
    x, truth, count = jnp.asarray(x), as_boxes(gt_box, "gt_box", 3), len(anchor_mask)
    if x.ndim != 4 or x.shape[1] != count * (5 + class_num):
        raise ArgumentError(
            f"x must be [images, {count * (5 + class_num)}, height, width] for {count} anchors "
            f"and {class_num} classes, not {x.shape}."
        )
    h, w = x.shape[2:]
    # Paddle measures both axes by the height, except in finding a true box's cell.
    priors = jnp.array(anchors, x.dtype).reshape(-1, 2) / (downsample_ratio * h)
    mask = jnp.array(anchor_mask)
    corner = jnp.stack(jnp.meshgrid(jnp.arange(w), jnp.arange(h)), -1)
    smoothing = min(1 / class_num, 1 / 40) if use_label_smooth else 0.0

    def loss(x: jax.Array, truth: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
        cells = jnp.moveaxis(x.reshape(count, 5 + class_num, h, w), 1, -1)
        real = (truth[:, 2:] >= 1e-6).all(1)
        centre, size = truth[:, :2], jnp.where(real[:, None], truth[:, 2:], 1)

        guess = jax.lax.stop_gradient(cells)
        middle = (corner + (sigmoid(guess[..., :2]) - 0.5) * scale_x_y + 0.5) / h
        predicted = _corners(middle, jnp.exp(guess[..., 2:4]) * priors[mask, None, None])
        overlaps = iou_similarity(predicted, _corners(centre, size))
        ignored = jnp.where(real, overlaps, 0).max(1, initial=0) > ignore_thresh

        nearest = iou_similarity(_corners(0 * size, size), _corners(0 * priors, priors)).argmax(1)
        ours = nearest[:, None] == mask
        cell = (centre * jnp.array([w, h])).astype(jnp.int32)
        real &= ours.any(1) & ((cell >= 0) & (cell < jnp.array([w, h]))).all(1)
        where = ours.argmax(1), cell[:, 1], cell[:, 0]
        own = cells[where]
        box = _cross_entropy(own[:, :2], centre * h - cell)
        box += abs(own[:, 2:4] - jnp.log(size / priors[nearest]))
        target = jnp.where(labels[:, None] == jnp.arange(class_num), 1 - smoothing, smoothing)
        each = box.sum(1) * (2 - size.prod(1)) + _cross_entropy(own[:, 5:], target).sum(1)

        # Of the true boxes that share a prediction, the last one gives its confidence's weight.
        order = jnp.where(real, jnp.arange(real.size) + 1, 0)
        last = jnp.zeros((count, h, w), order.dtype).at[where].max(order).ravel()
        weight = jnp.where(last > 0, jnp.pad(weights, (1, 0))[last], -ignored.astype(x.dtype))
        logits, found = cells[..., 4].ravel(), weight > 1e-5
        confidence = _cross_entropy(logits, found) * jnp.where(found, weight, weight > -0.5)
        return jnp.where(real, each * weights, 0).sum() + confidence.sum()

    weights = jnp.ones(truth.shape[:2], x.dtype) if gt_score is None else jnp.asarray(gt_score)
    truth, weights = jax.lax.stop_gradient((truth, weights))
    return jax.vmap(loss)(x, truth, jnp.asarray(gt_label), weights)


def focal_loss_by_class(
    x: jax.Array, label: jax.Array, fg_num: jax.Array, gamma: float = 2.0, alpha: float = 0.25
) -> jax.Array:
    """RetinaNet's loss for each of the logits `[n, classes]`, over the number of objects `fg_num`.

    `label` counts the classes from 1. It is 0 for the background, and -1 for a row to leave out.
    """
    label = label.reshape(-1, 1)
    is_own = label == jnp.arange(1, x.shape[1] + 1)[None]
    right = jnp.where(is_own, x, -x)
    loss = jnp.exp(-gamma * jax.nn.softplus(right)) * jax.nn.softplus(-right)
    loss = jnp.where(is_own, alpha * loss, (1 - alpha) * loss)
    return jnp.where(label == -1, 0, loss) / jnp.maximum(fg_num.reshape(()), 1)
