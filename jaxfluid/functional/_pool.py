"""Max and average pooling with a sliding window, over one to three spatial axes."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _pool_cpu, _spatial
from jaxfluid.functional._adaptive_pool import adaptive_avg_pool, adaptive_max_pool
from jaxfluid.functional._precision import widened
from jaxfluid.functional._spatial import Padding, Pairs, Sizes, Steps, per_axis


class _Windows(NamedTuple):
    """Where the windows lie. `reach` is `padding` plus what `ceil_mode` lets hang over the end."""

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
) -> Any:
    """The maximum of each window of `[N, C, *spatial]`; the first of equals gets the gradient.

    An axis of size `n` becomes `(n + padding - kernel_size) / stride + 1`, rounded down, or up with
    `ceil_mode`. `stride` defaults to `kernel_size`. `return_mask` gives `(y, positions)`, with
    each maximum's position in the flattened spatial axes of `x`.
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


max_pool1d, max_pool2d, max_pool3d = _spatial.for_ranks(max_pool, "max_pool{}d")
avg_pool1d, avg_pool2d, avg_pool3d = _spatial.for_ranks(avg_pool, "avg_pool{}d")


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
    reach = pairs = _spatial.padding_pairs(padding, sizes, kernel, stride, data_format)
    if ceil_mode:
        reach = tuple(
            (before, after + (k - n - before - after) % s)
            for n, k, s, (before, after) in zip(sizes, kernel, stride, pairs, strict=True)
        )
    _spatial.check_fits(sizes, kernel, reach, "A pool")
    return _Windows(kernel, stride, pairs, reach)


@partial(jax.jit, static_argnums=1)
def _maximum(x: jax.Array, windows: _Windows) -> jax.Array:
    def native(x: jax.Array) -> jax.Array:
        return windows.reduce(x, -np.inf, lax.max)

    if _pool_cpu.suits(x.shape, windows.kernel, windows.stride, windows.reach):
        tiled = partial(_pool_cpu.max_of_tiles, kernel=windows.kernel)
        return lax.platform_dependent(x, cpu=tiled, default=native)
    if not any(side != 0 for pair in windows.reach for side in pair):
        return native(x)
    # A window that holds only padding gives the lowest finite number, as in Paddle.
    y = native(x)
    return jnp.where(_counts(x, y, windows, ((0, 0),) * (x.ndim - 2)), y, jnp.finfo(x.dtype).min)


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

    def taps(array: jax.Array, fill: float) -> jax.Array:
        array = jnp.pad(array, ((0, 0), (0, 0), *windows.reach), constant_values=fill)
        return jnp.stack(steps.taps(array, 2, windows.kernel))

    flat = jnp.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    best = taps(jnp.maximum(x, jnp.finfo(x.dtype).min), -np.inf).argmax(0, keepdims=True)
    return jnp.take_along_axis(taps(flat, -1), best, 0)[0]
