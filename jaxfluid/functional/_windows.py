"""More ways with an image's windows: folding, unpooling, and fractional and power pooling."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _spatial
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._gradients import with_gradient_of
from jaxfluid.functional._indexing import checked_ids
from jaxfluid.functional._pool import avg_pool, max_pool
from jaxfluid.functional._spatial import Padding, Sizes, per_axis


def fold(
    x: ArrayLike,
    output_sizes: Sizes,
    kernel_sizes: Sizes,
    strides: Sizes = 1,
    paddings: Sizes = 0,
    dilations: Sizes = 1,
    *,
    name: str | None = None,
) -> jax.Array:
    """Add up the windows `[N, C * kh * kw, windows]` of `unfold` into `[N, C, *output_sizes]`.

    Four `paddings` are top, left, bottom and right.
    """
    x = jnp.asarray(x)
    sizes, kernel = per_axis(output_sizes, 2, "output_sizes"), per_axis(kernel_sizes, 2, "kernel")
    sides = per_axis(paddings, 4 if np.size(paddings) == 4 else 2, "paddings", least=0)
    pairs = tuple(zip(sides[:2], sides[-2:], strict=True))
    steps = _spatial.Steps(
        per_axis(strides, 2, "strides"), pairs, per_axis(dilations, 2, "dilation")
    )
    window = [reach + 1 for reach in steps.reach(kernel)]
    reach = _spatial.with_overhang(sizes, window, steps.stride, pairs, "fold")
    counts = _spatial.Steps(steps.stride, reach, steps.dilation).output_sizes(sizes, kernel)
    if x.ndim != 3 or x.shape[1] % math.prod(kernel) or x.shape[2] != math.prod(counts):
        raise ArgumentError(
            f"fold takes [N, C * {math.prod(kernel)}, {math.prod(counts)}] for these sizes, not "
            f"{x.shape}."
        )
    x = x.reshape(x.shape[0], x.shape[1] // math.prod(kernel), *kernel, *counts)
    y = zero = jnp.zeros((), x.dtype)
    for tap in itertools.product(*map(range, kernel)):
        spread = [(0, 0, 0)] * 2
        for axis, step in enumerate(steps.stride):
            first = tap[axis] * steps.dilation[axis] - pairs[axis][0]
            spread.append((first, sizes[axis] - first - (counts[axis] - 1) * step - 1, step - 1))
        y += jax.lax.pad(x[:, :, *tap], zero, spread)
    return y


def max_unpool(
    rank: int,
    x: ArrayLike,
    indices: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    data_format: str | None = None,
    output_size: Sequence[int] | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """Put maxima `[N, C, *spatial]` back among zeros, at the positions that max pooling returned.

    `output_size` is by default the smallest input that pools to that shape. Of several values for
    one position the last stays, and each gets the gradient.
    """
    x = _spatial.to_channels_first(x, data_format, rank, f"max_unpool{rank}d")
    if output_size is None:
        kernel = per_axis(kernel_size, rank, "kernel_size")
        steps = kernel if stride is None else per_axis(stride, rank, "stride")
        axes = zip(x.shape[2:], kernel, steps, per_axis(padding, rank, "padding", 0), strict=True)
        output_size = [(n - 1) * s + k - 2 * p for n, k, s, p in axes]
    sizes = per_axis(output_size[-rank:], rank, "output_size")
    places = checked_ids(indices, math.prod(sizes), "position")
    places = jnp.moveaxis(places, -1, 1) if _spatial.is_channels_last(data_format) else places
    if places.shape != x.shape:
        raise ArgumentError(f"The positions need the input's shape, not {jnp.shape(indices)}.")

    def spread(values: jax.Array, places: jax.Array) -> jax.Array:
        last = jnp.full(math.prod(sizes), -1).at[places].max(jnp.arange(values.size), mode="drop")
        added = jnp.zeros(last.shape, values.dtype).at[places].add(values, mode="drop")
        return with_gradient_of(jnp.where(last < 0, 0, values[last]), added)

    flat = *x.shape[:2], math.prod(x.shape[2:])
    y = jax.vmap(jax.vmap(spread))(x.reshape(flat), places.reshape(flat))
    return _spatial.from_channels_first(y.reshape(*x.shape[:2], *sizes), data_format)


def lp_pool(
    rank: int,
    x: ArrayLike,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    data_format: str | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """`sum(x ** norm_type) ** (1 / norm_type)` over each window; sizes are as for max pooling.

    As in Paddle, no absolute value is taken, and an infinite `norm_type` gives the maximum.
    """
    if norm_type == 0:
        raise ArgumentError("norm_type cannot be 0.")
    window = kernel_size, stride, padding
    options: dict[str, Any] = {"ceil_mode": ceil_mode, "data_format": data_format}
    if norm_type == math.inf:
        return max_pool(rank, x, *window, **options)
    powers = widened(x) ** (int(norm_type) if norm_type % 1 == 0 else norm_type)
    options |= {"exclusive": False, "count_overhang": True, "divisor_override": 1}
    sums = avg_pool(rank, powers, *window, **options)
    roots = jnp.where(sums == 0, 0, jnp.where(sums == 0, 1, sums) ** (1 / norm_type))
    return (sums if norm_type == 1 else roots).astype(jnp.result_type(x, float))


def fractional_max_pool(
    rank: int,
    x: ArrayLike,
    output_size: Sizes,
    kernel_size: Sizes | None = None,
    random_u: float | None = None,
    return_mask: bool = False,
    *,
    key: jax.Array | None = None,
    name: str | None = None,
) -> Any:
    """Pool `[N, C, *spatial]` to `[N, C, *output_size]` over windows of pseudo-random sizes.

    Args:
        kernel_size: gives windows of that size, which may overlap, in place of disjoint ones.
        random_u: a number between 0 and 1 that fixes the windows. Otherwise `key` draws it.
        return_mask: give `(y, positions)`, with each maximum's position in the flattened spatial
            axes of `x`.
    """
    y = _spatial.to_channels_first(x, None, rank, f"fractional_max_pool{rank}d")
    if not (key is not None if random_u is None else 0 < random_u < 1):
        raise ArgumentError("Give a random_u between 0 and 1, or key=jax.random.key(0).")
    u: Any = np.float32(random_u) if key is None or random_u else jax.random.uniform(key, (), "f4")
    sizes = per_axis(output_size, rank, "output_size")
    kernel = per_axis(kernel_size or 0, rank, "kernel_size", least=0)
    positions = jnp.broadcast_to(jnp.arange(math.prod(y.shape[2:])).reshape(y.shape[2:]), y.shape)
    for axis in range(rank + 1, 1, -1):  # so that the first of equal maxima is the row-major one
        slots = _fractional_windows(y.shape[axis], sizes[axis - 2], kernel[axis - 2], u)
        values, places = (jnp.take(z, slots, axis, mode="clip") for z in (y, positions))
        best = values.argmax(axis + 1, keepdims=True)
        y, positions = (
            jnp.take_along_axis(z, best, axis + 1).squeeze(axis + 1) for z in (values, places)
        )
    return (y, positions) if return_mask else y


max_unpool1d, max_unpool2d, max_unpool3d = _spatial.for_ranks(max_unpool, "max_unpool{}d")
lp_pool1d, lp_pool2d = _spatial.for_ranks(lp_pool, "lp_pool{}d")[:2]
fractional_max_pool2d, fractional_max_pool3d = _spatial.for_ranks(
    fractional_max_pool, "fractional_max_pool{}d"
)[1:]


def _fractional_windows(n: int, out: int, kernel: int, u: Any) -> jax.Array:
    """The elements `[out, widest]` of each window; a narrower one repeats its last."""
    if out + max(kernel - 1, 0) > n:
        raise ArgumentError(f"An axis of {n} elements is too short for {out} such windows.")
    # In float32 as in Paddle, since the edges are rounded down.
    xp = jnp if isinstance(u, jax.Array) else np
    step = np.float32(n - kernel) / np.float32(max(out - (kernel > 0), 1))
    if not kernel:
        low = n // out
        u = u * min(np.float32(low + 2) / step - 1, np.float32(n + 1 - low) / step - (out - 1))
    edges = ((xp.arange(out + 1, dtype=np.float32) + u) * step).astype(np.int32)
    edges = (edges - edges[0])[:, None]
    stops = xp.minimum(edges[:-1] + kernel if kernel else edges[1:], n)
    return xp.minimum(edges[:-1] + xp.arange(kernel or n // out + 2)[None], stops - 1)
