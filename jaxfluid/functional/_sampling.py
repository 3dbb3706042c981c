"""Reading images at fractional places: grid sampling and deformable convolution."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._spatial import Sizes, per_axis, per_channel, to_channels_first


def affine_grid(
    theta: ArrayLike, out_shape: Sequence[int], align_corners: bool = True
) -> jax.Array:
    """The `[N, H, W, 2]` grid of the maps `theta` `[N, 2, 3]`, for an output `[N, C, H, W]`.

    Maps `[N, 3, 4]` and `[N, C, D, H, W]` give `[N, D, H, W, 3]`.
    """
    theta, sizes = jnp.asarray(theta), out_shape[2:]
    if theta.shape[1:] != (len(sizes), len(sizes) + 1):
        raise ArgumentError(
            f"An output of shape {tuple(out_shape)} needs maps of shape "
            f"[N, {len(sizes)}, {len(sizes) + 1}], not {theta.shape}."
        )
    axes = [jnp.linspace(-1, 1, n) * (1 if align_corners else 1 - 1 / n) for n in sizes]
    places = jnp.meshgrid(*axes, indexing="ij")[::-1]
    base = jnp.stack([*places, jnp.ones(sizes)], -1).astype(theta.dtype)
    return jnp.einsum("...k,njk->n...j", base, theta, precision="highest")


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> jax.Array:
    """Read `[N, C, H, W]` at the places `grid` `[N, h, w, 2]`, giving `[N, C, h, w]`; also in 3D.

    Args:
        grid: `(x, y)` pairs, in which -1 and 1 are the image's edges.
        mode: "bilinear" or "nearest".
        padding_mode: what lies outside the image: "zeros", "border" or "reflection".
        align_corners: put the edges at the outer pixels' centres, not at their far sides.
    """
    return sample(x, grid, mode, padding_mode, align_corners, to_even=True)


def sample(
    x: ArrayLike, grid: ArrayLike, mode: str, padding_mode: str, align_corners: bool, to_even: bool
) -> jax.Array:
    """`grid_sample`. Halfway between two, "nearest" reads the even one, or that further from 0."""
    x, grid = to_channels_first(x, None, None, "grid_sample"), jnp.asarray(grid)
    if mode not in ("bilinear", "nearest") or padding_mode not in ("zeros", "border", "reflection"):
        raise ArgumentError(
            "grid_sample takes the mode 'bilinear' or 'nearest' and the padding_mode 'zeros', "
            f"'border' or 'reflection', not {mode!r} and {padding_mode!r}."
        )
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise ArgumentError(
            f"An input of shape {x.shape} needs a grid with {x.ndim} axes, of shape "
            f"[{x.shape[0]}, ..., {x.ndim - 2}], not {grid.shape}."
        )
    places = []
    for place, size in zip(jnp.unstack(grid, axis=-1)[::-1], x.shape[2:], strict=True):
        if padding_mode == "reflection":
            place = 1 - jnp.abs((place + 1) % 4 - 2)
        place = (place + 1) * (size - 1) / 2 if align_corners else ((place + 1) * size - 1) / 2
        place = place if padding_mode == "zeros" else jnp.clip(place, 0, size - 1)
        if mode == "nearest":
            place = jnp.round(place) if to_even else jax.lax.round(place)
        places.append(place)
    return jax.vmap(_read)(x, places)


def deform_conv2d(
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    deformable_groups: int = 1,
    groups: int = 1,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """`conv2d` of `[N, in, H, W]` whose taps are moved by `offset`, and scaled by `mask`.

    For an output `[N, out, h, w]`, `mask` is `[N, deformable_groups * kh * kw, h, w]`, and `offset`
    has twice those channels: down and across for each tap.
    """
    x, weight = to_channels_first(x, None, 2, "deform_conv2d"), jnp.asarray(weight)
    n, kernel, starts = x.shape[0], weight.shape[2:], []
    steps = per_axis(stride, 2, "stride"), per_axis(dilation, 2, "dilation")
    for size, k, s, d, p in zip(
        x.shape[2:], kernel, *steps, per_axis(padding, 2, "padding", least=0), strict=True
    ):
        count = (size + 2 * p - d * (k - 1) - 1) // s + 1
        starts.append(jnp.arange(k)[:, None] * d + jnp.arange(count)[None] * s - p)
    out = starts[0].shape[1], starts[1].shape[1]
    wanted = (n, 2 * deformable_groups * math.prod(kernel), *out)
    if jnp.shape(offset) != wanted or x.shape[1] != weight.shape[1] * groups:
        raise ArgumentError(
            f"deform_conv2d with a weight of shape {weight.shape} takes {weight.shape[1] * groups} "
            f"channels and offsets of shape {wanted}, not {x.shape[1]} and {jnp.shape(offset)}."
        )
    down, across = jnp.unstack(jnp.reshape(offset, (-1, *kernel, 2, *out)), axis=3)
    places = [down + starts[0][None, :, None, :, None], across + starts[1][None, None, :, None]]
    taps = jax.vmap(_read)(x.reshape(n * deformable_groups, -1, *x.shape[2:]), places)
    if mask is not None:
        taps *= jnp.reshape(mask, (-1, 1, *kernel, *out))
    grouped = weight.reshape(groups, weight.shape[0] // groups, -1)
    y = jnp.einsum("goi,ngihw->ngohw", grouped, taps.reshape(n, groups, -1, *out))
    y = y.reshape(n, -1, *out)
    return y if bias is None else y + per_channel(bias, y, "bias")


@jax.jit
def _read(image: jax.Array, places: Sequence[jax.Array]) -> jax.Array:
    """`[C, *spatial]`, with zeros around it, interpolated at one array of places for each axis."""
    rank, index, weight = len(places), [], jnp.ones((), image.dtype)
    for axis, (place, size) in enumerate(zip(places, image.shape[1:], strict=True)):
        # Each axis gets a leading axis of its own, for the two neighbours along it.
        place = place[(None,) * rank]
        side = np.arange(2).reshape([-1 if a == axis else 1 for a in range(place.ndim)])
        left = jnp.floor(place)
        neighbour, fraction = left + side, place - left
        inside = (neighbour >= 0) & (neighbour < size)
        weight *= inside * jnp.where(side, fraction, 1 - fraction)
        index.append(jnp.clip(neighbour, 0, size - 1).astype(int))
    return (weight[None] * image[:, *index]).sum(range(1, rank + 1)).astype(image.dtype)
