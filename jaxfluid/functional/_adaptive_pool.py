"""Pooling to a given output size, over one to three spatial axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.functional import _spatial

OutputSize = int | Sequence[int | None]


def adaptive_avg_pool(
    rank: int, x: ArrayLike, output_size: OutputSize, data_format: str | None = None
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
    rank: int, x: ArrayLike, output_size: OutputSize, return_mask: bool = False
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


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _spatial.for_ranks(
    adaptive_avg_pool, "adaptive_avg_pool{}d"
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _spatial.for_ranks(
    adaptive_max_pool, "adaptive_max_pool{}d"
)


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
