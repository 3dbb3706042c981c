"""The boxes that a detector lays over each cell of a feature map, to predict offsets from."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError

Numbers = Sequence[float] | float
_VARIANCE = (0.1, 0.1, 0.2, 0.2)


def _listed(numbers: Numbers | None) -> list[float]:
    return [] if numbers is None else np.ravel(numbers).astype(float).tolist()


def _size(x: ArrayLike, name: str) -> jax.Array:
    """The width and height of a batch of images."""
    if len(shape := jnp.shape(x)) != 4:
        raise ArgumentError(f"{name} must be [images, channels, height, width], not {shape}.")
    dtype = jnp.promote_types(jnp.result_type(x), jnp.float32)
    return jnp.stack([jnp.asarray(shape[3]), jnp.asarray(shape[2])]).astype(dtype)


def _cells(x: ArrayLike) -> jax.Array:
    """The column and row of each cell, `[height, width, 1, 2]`."""
    dtype, shape = _size(x, "input").dtype, (*jnp.shape(x)[2:], 1)
    return jnp.stack([jax.lax.broadcasted_iota(dtype, shape, axis) for axis in (1, 0)], -1)


def _steps(input: ArrayLike, image: ArrayLike, steps: Sequence[float]) -> jax.Array:
    spread = _size(image, "image") / _size(input, "input")
    return jnp.array(steps, spread.dtype) if all(steps) else spread


def _with_variances(boxes: jax.Array, variance: Sequence[float]) -> tuple[jax.Array, jax.Array]:
    if len(variance) != 4:
        raise ArgumentError(f"variance must be four numbers, not {variance}.")
    return boxes, jnp.broadcast_to(jnp.array(variance, boxes.dtype), boxes.shape)


@jax.numpy_rank_promotion("allow")
def prior_box(
    input: ArrayLike,
    image: ArrayLike,
    min_sizes: Numbers,
    max_sizes: Numbers | None = None,
    aspect_ratios: Numbers = (1.0,),
    variance: Sequence[float] = _VARIANCE,
    flip: bool = False,
    clip: bool = False,
    steps: Sequence[float] = (0.0, 0.0),
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
    *,
    name: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """SSD's prior boxes `[height, width, priors, 4]` as fractions of the image, and variances.

    Args:
        input: the feature map, NCHW. Only its shape is read.
        image: the images, likewise.
        min_sizes: the sides of the square priors, in pixels.
        max_sizes: for each of those, a size that adds a square at their geometric mean.
        aspect_ratios: widths over heights. Each adds a box with the area of each square.
        variance: the four variances that every box gets.
        flip: whether to add each ratio's inverse.
        clip: whether to clip the boxes to the image.
        steps: a cell's width and height in pixels; with a 0, the cells span the image.
        offset: where in its cell a box's centre is.
        min_max_aspect_ratios_order: whether the larger square comes second, as in Caffe, or last.
    """
    smallest, largest, ratios = _listed(min_sizes), _listed(max_sizes), [1.0]
    if largest and len(largest) != len(smallest):
        raise ArgumentError(f"max_sizes must match min_sizes {smallest}, but it is {largest}.")
    for ratio in _listed(aspect_ratios):
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sides = []
    for index, size in enumerate(smallest):
        own = [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios]
        if largest:
            side = math.sqrt(size * largest[index])
            own.insert(1 if min_max_aspect_ratios_order else len(own), (side, side))
        sides += own
    centres, pixels = (_cells(input) + offset) * _steps(input, image, steps), _size(image, "image")
    half = jnp.array(sides, centres.dtype) / 2
    boxes = jnp.concatenate([(centres - half) / pixels, (centres + half) / pixels], -1)
    return _with_variances(jnp.clip(boxes, 0, 1) if clip else boxes, variance)


@jax.numpy_rank_promotion("allow")
def density_prior_box(
    input: ArrayLike,
    image: ArrayLike,
    densities: Sequence[int],
    fixed_sizes: Sequence[float],
    fixed_ratios: Sequence[float],
    variance: Sequence[float] = _VARIANCE,
    clip: bool = False,
    steps: Sequence[float] = (0.0, 0.0),
    offset: float = 0.5,
    flatten_to_2d: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Like `prior_box`, with a grid of boxes in each cell, as in FaceBoxes.

    Each of `fixed_sizes` has a grid with its number in `densities` on a side, for each of
    `fixed_ratios`. `flatten_to_2d` makes the results `[boxes, 4]`.
    """
    if len(densities) != len(fixed_sizes):
        raise ArgumentError(f"densities {densities} must match fixed_sizes {fixed_sizes}.")
    step, pixels = _steps(input, image, steps), _size(image, "image")
    priors = [
        (density, column + 0.5, row + 0.5, size * math.sqrt(ratio), size / math.sqrt(ratio))
        for size, density in zip(fixed_sizes, densities, strict=True)
        for ratio in fixed_ratios
        for row, column in np.ndindex(density, density)
    ]
    density, place, sides = jnp.split(jnp.array(priors, step.dtype), [1, 3], 1)
    # The grid's spacing is a whole number of pixels. The margin covers an inexact division.
    cell = jnp.floor(step.mean() * (1 + 5e-7))
    centres = (_cells(input) + offset) * step - cell / 2 + cell // density * place
    low, high = (centres - sides / 2) / pixels, (centres + sides / 2) / pixels
    boxes = jnp.concatenate([jnp.maximum(low, 0), jnp.minimum(high, 1)], -1)
    boxes = jnp.clip(boxes, 0, 1) if clip else boxes
    return _with_variances(boxes.reshape(-1, 4) if flatten_to_2d else boxes, variance)


@jax.numpy_rank_promotion("allow")
def anchor_generator(
    input: ArrayLike,
    anchor_sizes: Numbers,
    aspect_ratios: Numbers,
    variance: Sequence[float] = _VARIANCE,
    stride: Sequence[float] = (16.0, 16.0),
    offset: float = 0.5,
) -> tuple[jax.Array, jax.Array]:
    """Faster R-CNN's anchors `[height, width, ratios * sizes, 4]` in pixels, and variances.

    Args:
        input: the feature map, NCHW. Only its shape is read.
        anchor_sizes: the square roots of the anchors' areas.
        aspect_ratios: heights over widths.
        variance: the four variances that every anchor gets.
        stride: a cell's width and height in pixels.
        offset: where in its cell an anchor's centre is.
    """
    sides = []
    for ratio in np.array(_listed(aspect_ratios), np.float32):  # as Paddle rounds them
        width = math.floor(math.sqrt(stride[0] * stride[1] / ratio) + 0.5)
        height = math.floor(width * ratio + 0.5)
        sides += [(s / stride[0] * width, s / stride[1] * height) for s in _listed(anchor_sizes)]
    cells = _cells(input)
    step, half = jnp.array(stride, cells.dtype), (jnp.array(sides, cells.dtype) - 1) / 2
    centres = cells * step + offset * (step - 1)
    return _with_variances(jnp.concatenate([centres - half, centres + half], -1), variance)
