"""Decoding a detector's boxes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.functional._activation import sigmoid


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
    return boxes.reshape(n, -1, 4), scores.reshape(n, -1, class_num)
