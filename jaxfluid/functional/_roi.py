"""Pooling regions of a feature map to a fixed size.

The work follows the regions' areas, and spare rows cost next to nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _math
from jaxfluid.functional._arrays import chosen_precision, widened
from jaxfluid.functional._boxes import as_boxes, as_counts, only_rows, owners

Size = int | Sequence[int]
# The side of the windows that cover a region, and how many of them are pooled at once.
_WINDOW, _GROUP = 8, 16


@dataclasses.dataclass(frozen=True)
class _Average:
    """A weighted sum in which a pixel's weight is one for its row times one for its column.

    Attributes:
        weigh: from the start and size of regions along one axis, `[n, 1, 1]`, the `pixels`
            `[n, 1, k]`, the number of bins and the map's length, to the weights `[n, bins, k]`.
        size: the numbers of bins.
        sampling_ratio: a keyword for `weigh`, if it takes one.
        position_sensitive: whether each bin reads channels of its own.
    """

    weigh: Callable[..., jax.Array]
    size: tuple[int, int]
    sampling_ratio: int | None = None
    position_sensitive: bool = False

    def pool(
        self, windows: jax.Array, regions: jax.Array, pixels: list[jax.Array], shape: Sequence[int]
    ) -> jax.Array:
        """The part `[n, bins, bins, channels]` that `windows` of a map give to their `regions`."""
        more = {} if self.sampling_ratio is None else {"sampling_ratio": self.sampling_ratio}
        down, across = (
            self.weigh(*regions[:, axis].T[..., None, None], pixels[axis][:, None], *own, **more)
            for axis, own in enumerate(zip(self.size, shape, strict=True))
        )
        einsum = functools.partial(jnp.einsum, precision=chosen_precision() or "highest")
        if self.position_sensitive:
            windows = windows.reshape(*windows.shape[:3], -1, *self.size)
            return einsum("njw,niwcj->nijc", across, einsum("nih,nhwcij->niwcj", down, windows))
        return einsum("nijk,nkc->nijc", _outer(down, across), lax.collapse(windows, 1, 3))


def _outer(down: jax.Array, across: jax.Array) -> jax.Array:
    return lax.collapse(down[:, :, None, :, None] * across[:, None, :, None, :], 3, 5)


class _Cover:
    """The windows that cover regions of a map `[images, height, width, channels]`, in groups."""

    def __init__(self, x: jax.Array, regions: jax.Array, image: jax.Array):
        self.x, self.image = x, image
        self.side = np.minimum(_WINDOW, x.shape[1:3]).astype(np.int32)[None]
        self.length = np.array([x.shape[1:3]], np.int32)
        start, end = regions[..., 0], regions.sum(-1)
        # A point is read from the pixels on either side, and one just outside from the edge.
        low = jnp.floor(jnp.minimum(start, end) - 1e-3)
        high = jnp.floor(jnp.maximum(start, end) + 1e-3) + 2
        self.low = jnp.clip(jnp.nan_to_num(low), 0, self.length - 1).astype(jnp.int32)
        self.high = jnp.clip(jnp.nan_to_num(high), 1, self.length).astype(jnp.int32)
        self.grid = jnp.maximum(-((self.low - self.high) // self.side), 1)
        self.counts = jnp.where(image < x.shape[0], self.grid[:, 0] * self.grid[:, 1], 0)
        self.groups = -(-self.counts.sum(dtype=jnp.int32) // _GROUP)

    def group(self, index: jax.Array) -> tuple[jax.Array, list[jax.Array], tuple[jax.Array, ...]]:
        """Each window's region, its rows and columns, and its index into the map.

        A pixel that is not the window's to read has an index outside the map.
        """
        region, place, real = owners(self.counts, index * _GROUP + jnp.arange(_GROUP))
        corner = (
            self.low[region] + jnp.stack(jnp.divmod(place, self.grid[region, 1]), 1) * self.side
        )
        pixels = [corner[:, axis, None] + jnp.arange(self.side[0, axis])[None] for axis in (0, 1)]
        rows, columns = (
            jnp.where(real[:, None] & (p < self.high[region, axis, None]), p, self.length[0, axis])
            for axis, p in enumerate(pixels)
        )
        where = self.image[region, None, None], rows[:, :, None], columns[:, None]
        return region, [p.astype(self.x.dtype) for p in pixels], where

    def read(self, where: tuple[jax.Array, ...]) -> jax.Array:
        return self.x.at[where].get(mode="fill", fill_value=0)


# The number of rounds depends on the data, so JAX cannot reverse the loop by itself.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _averaged(how: _Average, x: jax.Array, regions: jax.Array, image: jax.Array) -> jax.Array:
    """Pools `regions`, which hold a start and a size for each axis, of `x`, which is NHWC."""
    cover = _Cover(x, regions, image)

    def add(index: jax.Array, pooled: jax.Array) -> jax.Array:
        region, pixels, where = cover.group(index)
        return pooled.at[region].add(how.pool(cover.read(where), regions[region], pixels, shape))

    shape = x.shape[1:3]
    channels = x.shape[3] // (how.size[0] * how.size[1] if how.position_sensitive else 1)
    pooled = jnp.zeros((regions.shape[0], *how.size, channels), x.dtype)
    return lax.fori_loop(jnp.int32(0), cover.groups, add, pooled)


def _averaged_backward(
    how: _Average, inputs: tuple[jax.Array, jax.Array, jax.Array], gradient: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    (x, regions, _), cover = inputs, _Cover(*inputs)

    def add(index: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        region, pixels, where = cover.group(index)
        pool = functools.partial(how.pool, pixels=pixels, shape=x.shape[1:3])
        by_window, by_region = jax.vjp(pool, cover.read(where), regions[region])[1](
            gradient[region]
        )
        return sums[0].at[where].add(by_window, mode="drop"), sums[1].at[region].add(by_region)

    zeros = jnp.zeros_like(x), jnp.zeros_like(regions)
    by_x, by_regions = lax.fori_loop(jnp.int32(0), cover.groups, add, zeros)
    return by_x, by_regions, None


_averaged.defvjp(lambda how, *inputs: (_averaged(how, *inputs), inputs), _averaged_backward)


@functools.partial(jax.jit, static_argnums=0)
def _average(
    how: _Average, x: jax.Array, start: jax.Array, size: jax.Array, image: jax.Array
) -> jax.Array:
    wide = widened(jnp.moveaxis(x, 1, -1))
    regions = only_rows(image < x.shape[0], jnp.stack([start, size], -1)).astype(wide.dtype)
    if regions.shape[0] == 0:
        channels = x.shape[1] // (how.size[0] * how.size[1] if how.position_sensitive else 1)
        return jnp.zeros((0, channels, *how.size), x.dtype)
    return jnp.moveaxis(_averaged(how, wide, regions, image), -1, 1).astype(x.dtype)


def _arguments(
    x: ArrayLike, boxes: ArrayLike, boxes_num: ArrayLike, output_size: Size
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, tuple[int, int]]:
    """The map; the boxes' corners, row first; their images, past the last if spare; the bins."""
    x, boxes = jnp.asarray(x), widened(as_boxes(boxes, "boxes", 2))
    if x.ndim != 4:
        raise ArgumentError(f"x must be [images, channels, height, width], not {x.shape}.")
    if np.shape(output_size) not in ((), (2,)):
        raise ArgumentError(f"output_size must be one number or two, not {output_size}.")
    height, width = (whole_number("output_size", n) for n in np.broadcast_to(output_size, 2))
    counts = as_counts(boxes_num, "boxes_num", boxes.shape[0], x.shape[0])
    image, _, real = owners(counts, jnp.arange(boxes.shape[0]))
    return x, boxes[:, 1::-1], boxes[:, :1:-1], jnp.where(real, image, x.shape[0]), (height, width)


def _bins(count: int, like: jax.Array) -> jax.Array:
    return jnp.arange(count, dtype=like.dtype)[None, :, None]


def _divided(x: jax.Array, count: jax.Array | int) -> jax.Array:
    """`x / count`. XLA would multiply by the inverse, which can move a bin's edge by a pixel."""
    x, divisor = jnp.broadcast_arrays(x, jnp.asarray(count, x.dtype))
    return x / lax.optimization_barrier(divisor)


def _product(x: jax.Array, y: jax.Array | float) -> jax.Array:
    """`x * y`, rounded before anything is added to it, for the same reason."""
    return jnp.where(jnp.isnan(product := x * y), x, product)


def _sampled(
    start: jax.Array,
    size: jax.Array,
    pixels: jax.Array,
    bins: int,
    length: int,
    sampling_ratio: int,
) -> jax.Array:
    """The mean weight of each pixel in the linear interpolation of a bin's samples."""
    step, index = _divided(size, bins), _bins(bins, start)
    if sampling_ratio > 0:
        samples, tries = jnp.full_like(step, sampling_ratio), sampling_ratio
        first = jnp.zeros_like(step)
    else:
        # Samples are then over half a pixel apart, so that only a few can reach any one pixel.
        samples, tries = jnp.maximum(jnp.ceil(step), 1), 6
        spacing = jnp.maximum(step / samples, 0.5)
        first = jnp.maximum(jnp.floor((pixels - 1 - start - index * step) / spacing - 0.5), 0)
    with jax.numpy_rank_promotion("allow"):
        sample = first + jnp.arange(tries, dtype=start.dtype)[:, None, None, None]
        point = start + _product(step, index + _divided(sample + 0.5, samples))
        weight = jnp.maximum(1 - abs(jnp.clip(point, 0, length - 1) - pixels), 0)
        counted = (sample < samples) & (point >= -1) & (point <= length)
        counted &= (sampling_ratio > 0) | (size > 0)
    return jnp.where(counted, weight, 0).sum(0) / samples


def roi_align(
    x: ArrayLike,
    boxes: ArrayLike,
    boxes_num: ArrayLike,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
    *,
    name: str | None = None,
) -> jax.Array:
    """Splits each box into bins, and averages a grid of bilinear samples in each bin.

    Args:
        x: `[images, channels, height, width]`. Only this gets a gradient, as in Paddle.
        boxes: a packed batch `[rows, 4]`.
        boxes_num: the number of rows of each image. Any rows after those give zeros.
        output_size: the number of bins down and across, or one number for both.
        spatial_scale: the factor from the boxes' units to the map's pixels.
        sampling_ratio: the number of samples along a bin's side. If it is not positive, that is
            the side's length rounded up, and an empty box gives zeros.
        aligned: whether a pixel's centre is at a half. Otherwise it is at a whole number, and a box
            is at least one pixel on a side.

    Returns:
        `[rows, channels, *output_size]`.

    >>> x = jnp.arange(16.0).reshape(1, 1, 4, 4)
    >>> F.roi_align(x, jnp.array([[0.0, 0, 4, 4]]), jnp.array([1]), 2)[0, 0].tolist()
    [[2.5, 4.5], [10.5, 12.5]]
    """
    x, low, high, image, bins = _arguments(x, boxes, boxes_num, output_size)
    low, high = (_product(lax.stop_gradient(c), spatial_scale) - aligned / 2 for c in (low, high))
    size = high - low if aligned else jnp.maximum(high - low, 1)
    return _average(_Average(_sampled, bins, sampling_ratio), x, low, size, image)


def _covered(
    start: jax.Array, size: jax.Array, pixels: jax.Array, bins: int, length: int
) -> jax.Array:
    """Equal weights for the pixels that a bin touches."""
    step, index = _divided(size, bins), _bins(bins, start)
    low = jnp.clip(jnp.floor(_product(index, step) + start), 0, length)
    high = jnp.clip(jnp.ceil(_product(step, index + 1) + start), 0, length)
    return ((pixels >= low) & (pixels < high)) / jnp.maximum(high - low, 1)


def psroi_pool(
    x: ArrayLike,
    boxes: ArrayLike,
    boxes_num: ArrayLike,
    output_size: Size,
    spatial_scale: float = 1.0,
    *,
    name: str | None = None,
) -> jax.Array:
    """R-FCN's pooling: each bin averages the pixels that it touches, in channels of its own.

    The arguments are those of `roi_align`. The result has the channels of `x` divided by the
    number of bins.
    """
    x, low, high, image, bins = _arguments(x, boxes, boxes_num, output_size)
    if x.shape[1] % (bins[0] * bins[1]):
        raise ArgumentError(f"{x.shape[1]} channels cannot be shared among {bins} bins.")
    low, high = (_math.round(lax.stop_gradient(c), half_to_even=False) for c in (low, high))
    low, high = _product(low, spatial_scale), _product(high + 1, spatial_scale)
    how = _Average(_covered, bins, position_sensitive=True)
    return _average(how, x, low, jnp.maximum(high - low, 0.1), image)


def _integrated(
    start: jax.Array, size: jax.Array, pixels: jax.Array, bins: int, length: int
) -> jax.Array:
    """The mean weight of each pixel in the linear interpolation of a whole bin."""

    def up_to(edge: jax.Array) -> jax.Array:
        distance = jnp.clip(edge - pixels, -1, 1)
        return distance - distance * abs(distance) / 2

    step, index = size / bins, _bins(bins, start)
    weight = up_to(start + (index + 1) * step) - up_to(start + index * step)
    return jnp.where(step > 0, weight / jnp.where(step > 0, step, 1), 0)


def prroi_pool(
    x: ArrayLike,
    boxes: ArrayLike,
    boxes_num: ArrayLike,
    output_size: Size,
    spatial_scale: float = 1.0,
) -> jax.Array:
    """Precise pooling: the exact mean over each bin of the bilinearly interpolated map.

    The arguments are those of `roi_align`. The boxes get a gradient too.
    """
    x, low, high, image, bins = _arguments(x, boxes, boxes_num, output_size)
    low, high = low * spatial_scale, high * spatial_scale
    return _average(_Average(_integrated, bins), x, low, jnp.maximum(high - low, 0), image)


@functools.partial(jax.jit, static_argnums=0)
def _greatest(
    bins: tuple[int, int], x: jax.Array, start: jax.Array, size: jax.Array, image: jax.Array
) -> jax.Array:
    """The flat place in its map of each bin's first maximum, or -1: `[rows, *bins, channels]`."""
    x, (height, width) = jnp.moveaxis(x, 1, -1), x.shape[2:]

    def edges(axis: int, length: int) -> tuple[jax.Array, jax.Array]:
        step, index = _divided(size[:, axis, None], bins[axis]), jnp.arange(bins[axis])[None]
        low, high = jnp.floor(index * step), jnp.ceil((index + 1) * step)
        low, high = (jnp.clip(edge + start[:, axis, None], 0, length) for edge in (low, high))
        return low.astype(jnp.int32), only_rows(image < x.shape[0], high - low).astype(jnp.int32)

    def search(region: tuple[jax.Array, ...]) -> jax.Array:
        image, top, tall, left, wide = region

        def look(
            index: jax.Array, best: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            down, across = jnp.divmod(index, wide.max())
            rows, columns = (top + down)[:, None], (left + across)[None]
            values = x[image, rows, columns]
            better = ((down < tall)[:, None] & (across < wide)[None])[..., None] & (
                values > best[0]
            )
            place = (rows * width + columns)[..., None]
            return jnp.where(better, values, best[0]), jnp.where(better, place, best[1])

        shape = (*bins, x.shape[3])
        nothing = jnp.full(shape, -jnp.inf, x.dtype), jnp.full(shape, -1, jnp.int32)
        return lax.fori_loop(jnp.int32(0), tall.max() * wide.max(), look, nothing)[1]

    return lax.map(search, (image, *edges(0, height), *edges(1, width)))


def roi_pool(
    x: ArrayLike,
    boxes: ArrayLike,
    boxes_num: ArrayLike,
    output_size: Size,
    spatial_scale: float = 1.0,
    *,
    name: str | None = None,
) -> jax.Array:
    """Fast R-CNN's pooling: rounds each box to pixels, and takes the maximum of each bin.

    The arguments are those of `roi_align`. A bin outside the map gives 0.
    """
    x, low, high, image, bins = _arguments(x, boxes, boxes_num, output_size)
    low, high = (_math.round(c * spatial_scale, half_to_even=False) for c in (low, high))
    inputs = widened(x), low.astype(jnp.float32), jnp.maximum(high - low + 1, 1).astype(jnp.float32)
    places = jnp.moveaxis(_greatest(bins, *lax.stop_gradient(inputs), image), -1, 1)
    channel = jnp.arange(x.shape[1])[None, :, None, None]
    return jnp.where(places < 0, 0, lax.collapse(x, 2)[image[:, None, None, None], channel, places])
