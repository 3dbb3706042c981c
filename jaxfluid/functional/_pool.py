"""Max and average pooling, by a sliding window or to a given size, over one to three axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _spatial
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._loops_cpu import stored
from jaxfluid.functional._spatial import Padding, Pairs, Sizes, Steps, is_static, per_axis

OutputSize = int | Sequence[int | None]
_MOST_TAPS = 25


class _Windows(NamedTuple):
    """Where the windows lie. `reach` is `padding` plus what the last one has over the end."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Pairs
    reach: Pairs

    def reduce(self, x: jax.Array, start: float, combine: Any) -> jax.Array:
        def with_channels_at(axis: int, x: jax.Array) -> jax.Array:
            def all_axes(spatial: tuple[Any, ...], neutral: Any) -> tuple[Any, ...]:
                return (neutral, *spatial[: axis - 1], neutral, *spatial[axis - 1 :])

            window = (
                all_axes(self.kernel, 1),
                all_axes(self.stride, 1),
                all_axes(self.reach, (0, 0)),
            )
            y = lax.reduce_window(
                jnp.moveaxis(x, 1, axis), np.array(start, x.dtype), combine, *window
            )
            return jnp.moveaxis(y, axis, 1)

        # On CPU the channels stay last, where a convolution has left them.
        last, first = partial(with_channels_at, x.ndim - 1), partial(with_channels_at, 1)
        return lax.platform_dependent(x, cpu=last, default=first)


def max_pool(
    rank: int,
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str | None = None,
    *,
    name: str | None = None,
) -> Any:
    """The maximum of each window of `[N, C, *spatial]`; the first of equals gets the gradient.

    An axis of size `n` becomes `(n + padding - kernel_size) / stride + 1`, rounded down, or up with
    `ceil_mode`; a window that is too large by less than a stride gives 1. `stride` defaults to
    `kernel_size`. `return_mask` gives `(y, positions)`, with each maximum's position in the
    flattened spatial axes of `x`.
    """
    x = _spatial.to_channels_first(x, data_format, rank, f"max_pool{rank}d")
    windows = _place(x, kernel_size, stride, padding, ceil_mode, data_format)
    y = _spatial.from_channels_first(_maximum(x, windows), data_format)
    if return_mask:
        return y, _spatial.from_channels_first(_positions(x, windows), data_format)
    return y


def avg_pool(
    rank: int,
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str | None = None,
    count_overhang: bool = False,
    name: str | None = None,
) -> jax.Array:
    """The mean of each window of `[N, C, *spatial]`; sizes are as for max pooling.

    `exclusive` leaves the padding out of the divisor. Without it, as much counts after an axis as
    is padded before it, as in Paddle 2+; `count_overhang` counts the whole window, as Fluid does.
    `divisor_override` scales the mean by `prod(kernel_size) / divisor_override`.
    """
    x = _spatial.to_channels_first(x, data_format, rank, f"avg_pool{rank}d")
    if divisor_override is not None and divisor_override <= 0:
        raise ArgumentError(f"divisor_override must be positive or None, not {divisor_override}.")
    windows = _place(x, kernel_size, stride, padding, ceil_mode, data_format)
    counted = windows.reach if count_overhang else tuple((a, a) for a, _ in windows.padding)
    y = _average(x, windows, ((0, 0),) * rank if exclusive else counted)
    if divisor_override is not None:
        y = y * (math.prod(windows.kernel) / divisor_override)
    return _spatial.from_channels_first(y, data_format)


def adaptive_avg_pool(
    rank: int,
    x: ArrayLike,
    output_size: OutputSize,
    data_format: str | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """Average `[N, C, *spatial]` down to `[N, C, *output_size]`; None keeps an axis as it is.

    Bin `i` of an axis spans from `floor(i * n / out)` up to `ceil((i + 1) * n / out)`.
    """
    y = _spatial.to_channels_first(x, data_format, rank, f"adaptive_avg_pool{rank}d")
    resized = _resized_axes(y, output_size)
    if whole := tuple(axis - 1 for axis, size in resized if size == 1):
        # In one pass, and with the channels last, where a convolution has left them.
        y = jnp.moveaxis(jnp.moveaxis(y, 1, -1).mean(whole, keepdims=True), -1, 1)
    for axis, size in resized:
        if size != 1:
            values, inside = _bins(y, axis, size)
            y = jnp.moveaxis(values.mean(-1, where=inside), -1, axis)
    return _spatial.from_channels_first(y, data_format)


def adaptive_max_pool(
    rank: int,
    x: ArrayLike,
    output_size: OutputSize,
    return_mask: bool = False,
    *,
    name: str | None = None,
) -> Any:
    """The maximum of each bin, from `[N, C, *spatial]` to `[N, C, *output_size]`.

    The bins are those of adaptive average pooling. `return_mask` gives `(y, positions)`, with each
    maximum's position in the flattened spatial axes of `x`.
    """
    y = _spatial.to_channels_first(x, None, rank, f"adaptive_max_pool{rank}d")
    flat = jnp.arange(math.prod(y.shape[2:])).reshape(y.shape[2:])
    positions = jnp.broadcast_to(flat, y.shape)
    for axis, size in _resized_axes(y, output_size):
        values, inside = _bins(y, axis, size)
        ranked = jnp.maximum(values, jnp.finfo(y.dtype).min)
        best = (ranked if inside is None else jnp.where(inside, ranked, -jnp.inf)).argmax(-1)
        y, positions = (
            jnp.moveaxis(jnp.take_along_axis(binned, best[..., None], -1)[..., 0], -1, axis)
            for binned in (values, _bins(positions, axis, size)[0])
        )
    return (y, positions) if return_mask else y


max_pool1d, max_pool2d, max_pool3d = _spatial.for_ranks(max_pool, "max_pool{}d")
avg_pool1d, avg_pool2d, avg_pool3d = _spatial.for_ranks(avg_pool, "avg_pool{}d")


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _spatial.for_ranks(
    adaptive_avg_pool, "adaptive_avg_pool{}d"
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _spatial.for_ranks(
    adaptive_max_pool, "adaptive_max_pool{}d"
)


def pool2d(
    x: ArrayLike,
    pool_size: Sizes = -1,
    pool_type: str = "max",
    pool_stride: Sizes = 1,
    pool_padding: Padding = 0,
    global_pooling: bool = False,
    *,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str | None = None,
) -> jax.Array:
    """Fluid's "max" or "avg" pooling of `[N, C, H, W]`, whose stride defaults to 1.

    `global_pooling` gives `[N, C, 1, 1]`, whatever the size, stride and padding.
    """
    if pool_type not in ("max", "avg"):
        raise ArgumentError(f"pool_type must be 'max' or 'avg', not {pool_type!r}.")
    if global_pooling:
        x = _spatial.to_channels_first(x, data_format, 2, "pool2d")
        y = adaptive_max_pool(2, x, 1) if pool_type == "max" else adaptive_avg_pool(2, x, 1)
        return _spatial.from_channels_first(y, data_format)
    window = per_axis(pool_size, 2, "Without global_pooling, pool_size"), pool_stride, pool_padding
    pool = max_pool2d if pool_type == "max" else avg_pool2d
    divisor = {} if pool_type == "max" else {"exclusive": exclusive, "count_overhang": True}
    return pool(x, *window, ceil_mode=ceil_mode, data_format=data_format, **divisor)


def _place(
    x: jax.Array,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    ceil_mode: bool,
    data_format: str | None,
) -> _Windows:
    sizes = x.shape[2:]
    kernel = per_axis(kernel_size, len(sizes), "kernel_size")
    stride = kernel if stride is None else per_axis(stride, len(sizes), "stride")
    pairs = _spatial.padding_pairs(padding, sizes, kernel, stride, data_format)
    reach = _spatial.with_overhang(
        sizes, kernel, stride, pairs, "A pool", ceil_mode=ceil_mode, least=0
    )
    return _Windows(kernel, stride, pairs, reach)


@partial(jax.jit, static_argnums=1)
def _maximum(x: jax.Array, windows: _Windows) -> jax.Array:
    def native(x: jax.Array) -> jax.Array:
        return windows.reduce(x, -np.inf, lax.max)

    is_unpadded = not any(side != 0 for pair in windows.reach for side in pair)
    on_cpu: Callable[[jax.Array], jax.Array] = native
    if is_unpadded and windows.kernel == windows.stride and is_static(x.shape[2:]):
        on_cpu = partial(_max_of_tiles, kernel=windows.kernel)
    is_small = is_static(x.shape) and math.prod(windows.kernel) <= _MOST_TAPS
    if is_small and x.dtype == np.float32 and x.size and jax.eval_shape(native, x).size:
        by_taps = jax.custom_jvp(partial(_max_of_taps, windows=windows))
        by_taps.defjvp(partial(jax.jvp, on_cpu))
        on_cpu = by_taps
    y = native(x) if on_cpu is native else lax.platform_dependent(x, cpu=on_cpu, default=native)
    if is_unpadded:
        return y
    # A window that holds only padding gives the lowest finite float32, as in Paddle.
    lowest = jnp.finfo(np.float32 if x.dtype == np.float64 else x.dtype).min
    return jnp.where(_counts(x, y, windows, ((0, 0),) * (x.ndim - 2)), y, lowest)


@partial(jax.jit, static_argnums=(1, 2))
def _average(x: jax.Array, windows: _Windows, counted: Pairs) -> jax.Array:
    sums = windows.reduce(widened(x), 0, lax.add)
    counts = jnp.maximum(_counts(x, sums, windows, counted), 1)
    return (sums / counts.astype(sums.dtype)).astype(x.dtype)


def _counts(x: jax.Array, y: jax.Array, windows: _Windows, counted: Pairs) -> jax.Array:
    """How many elements of each window lie in `x` or within `counted` of it: `[1, 1, *out]`."""
    counts = jnp.ones((1,) * x.ndim, int)
    for axis, (before, after) in enumerate(counted):
        places = lax.broadcasted_iota(int, (1, 1, *y.shape[2:]), axis + 2)
        start = places * windows.stride[axis] - windows.padding[axis][0]
        stop = jnp.minimum(start + windows.kernel[axis], x.shape[axis + 2] + after)
        counts *= jnp.maximum(stop - jnp.maximum(start, -before), 0)
    return counts


@partial(jax.jit, static_argnums=1)
def _positions(x: jax.Array, windows: _Windows) -> jax.Array:
    """The flat spatial position of each window's first maximum; -1 if it holds only padding."""
    steps = Steps(windows.stride, windows.reach, (1,) * len(windows.kernel))
    if 0 in (shape := jax.eval_shape(partial(_maximum, windows=windows), x).shape):
        return jnp.zeros(shape, int)

    def taps(array: jax.Array, fill: float) -> jax.Array:
        array = jnp.pad(array, ((0, 0), (0, 0), *windows.reach), constant_values=fill)
        return jnp.stack(steps.taps(array, 2, windows.kernel))

    flat = jnp.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    best = taps(jnp.maximum(x, jnp.finfo(x.dtype).min), -np.inf).argmax(0, keepdims=True)
    return jnp.take_along_axis(taps(flat, -1), best, 0)[0]


def _resized_axes(x: jax.Array, output_size: OutputSize) -> list[tuple[int, int]]:
    """`(axis, size)`, last axis first, so that the first of equal maxima is the row-major one."""
    sizes: Any = output_size
    if isinstance(sizes, Sequence) and len(sizes) == x.ndim - 2:
        sizes = [n if size is None else size for n, size in zip(x.shape[2:], sizes, strict=True)]
    wanted = enumerate(_spatial.per_axis(sizes, x.ndim - 2, "output_size"), 2)
    return [(axis, size) for axis, size in wanted if size != x.shape[axis]][::-1]


def _bins(x: jax.Array, axis: int, size: int) -> tuple[jax.Array, jax.Array | None]:
    """`axis` moved to the end as `[size, width]`, and which slots are in their bin (None: all)."""
    x, n = jnp.moveaxis(x, axis, -1), x.shape[axis]
    if n % size == 0:
        return x.reshape(*x.shape[:-1], size, n // size), None
    bins = jnp.arange(size)[:, None]
    slots = bins * n // size + jnp.arange(n // size + 2)[None]
    inside = slots * size < (bins + 1) * n
    values = jnp.take(x, slots, axis=-1, mode="clip")
    return values, jnp.broadcast_to(inside, values.shape)


def _max_of_taps(x: jax.Array, windows: _Windows) -> jax.Array:
    """The maximum of shifted slices, with the channels last. XLA:CPU's own is not vectorised."""
    steps = Steps(windows.stride, windows.reach, (1,) * len(windows.kernel))
    edges = [(0, 0, 0), *((*pair, 0) for pair in windows.reach), (0, 0, 0)]
    padded = stored(lax.pad(jnp.moveaxis(x, 1, -1), np.float32(-np.inf), edges))
    return jnp.moveaxis(stored(reduce(lax.max, steps.taps(padded, 1, windows.kernel))), -1, 1)


def _max_of_tiles(x: jax.Array, kernel: Sequence[int]) -> jax.Array:
    """The maximum of each tile, with the batch innermost. XLA:CPU's own has a slow gradient."""
    counts = [n // k for n, k in zip(x.shape[2:], kernel, strict=True)]
    whole = [slice(count * k) for count, k in zip(counts, kernel, strict=True)]
    split = [size for pair in zip(counts, kernel, strict=True) for size in pair]
    tiles = jnp.moveaxis(x, 0, -1)[:, *whole].reshape(x.shape[1], *split, x.shape[0])
    return jnp.moveaxis(_first_maximum(tiles), -1, 0)


def _window_axes(tiles: jax.Array) -> tuple[int, ...]:
    return tuple(range(2, tiles.ndim - 1, 2))


@jax.custom_jvp
def _first_maximum(tiles: jax.Array) -> jax.Array:
    """`jnp.max` shares the gradient among equal maxima; Paddle and XLA give it to the first."""
    return tiles.max(_window_axes(tiles))


@_first_maximum.defjvp
def _first_maximum_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (tiles,), (tangent,) = primals, tangents
    axes, y = _window_axes(tiles), _first_maximum(tiles)
    window = [size if axis in axes else 1 for axis, size in enumerate(tiles.shape)]
    # Float arithmetic, which XLA:CPU vectorises; with a comparison the gradient is much slower.
    places = np.arange(math.prod(window), dtype=np.float32).reshape(window)
    first = jnp.where(tiles == jnp.expand_dims(y, axes), places, np.inf).min(axes, keepdims=True)
    chosen = jnp.maximum(1 - jnp.abs(places - first), 0)
    return y, (chosen.astype(tangent.dtype) * tangent).sum(axes)
