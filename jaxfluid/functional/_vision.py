"""Resizing images, reading them at fractional places, and rearranging their pixels."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _spatial
from jaxfluid.functional._pool import adaptive_avg_pool
from jaxfluid.functional._spatial import Sizes, per_axis, to_channels_first

# The number of spatial axes that each mode takes; None is any.
_RANKS = {"nearest": None, "area": None, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_CUBIC = -0.75


def interpolate(
    x: ArrayLike,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    recompute_scale_factor: bool | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """Resize `[N, C, *spatial]` to `[N, C, *size]`, or by `scale_factor`, rounding down.

    Args:
        mode: "nearest", "area", "linear" (1D), "bilinear" or "bicubic" (2D), or "trilinear" (3D).
        align_corners: map the first and last elements of input and output onto each other.
        align_mode: for the linear modes without `align_corners`, output `i` reads the input at
            `(i + 0.5) / scale - 0.5` (0) or at `i / scale` (1).
        recompute_scale_factor: take `scale` from the rounded size, not from `scale_factor`.
    """
    options = mode, align_corners, align_mode, data_format, recompute_scale_factor
    return resize(x, size, scale_factor, *options, real=np.float32, trilinear_middle=True)


def resize(
    x: ArrayLike,
    size: int | Sequence[int] | None,
    scale_factor: float | Sequence[float] | None,
    mode: str,
    align_corners: bool,
    align_mode: int,
    data_format: str | None,
    recompute_scale_factor: bool | None,
    *,
    real: type[np.floating],
    trilinear_middle: bool,
) -> jax.Array:
    """`interpolate`, with the choices in which Paddle's releases differ.

    Args:
        real: the type of the scale. 90 times 0.7 rounds down to 63 in float32, and 62 in float64.
        trilinear_middle: whether "trilinear" reads the middle for an axis of one element.
    """
    mode = mode.lower()
    if mode not in _RANKS:
        raise ArgumentError(f"Unknown mode {mode!r}. Choose from {', '.join(_RANKS)}.")
    if align_mode not in (0, 1):
        raise ArgumentError(f"align_mode must be 0 or 1, not {align_mode!r}.")
    if align_corners and mode == "area":
        raise ArgumentError("mode='area' averages bins and has no corners: drop align_corners.")
    y = _spatial.to_channels_first(x, data_format, _RANKS[mode], f"{mode} interpolation")
    sizes, scales = _targets(y.shape[2:], size, scale_factor, real)
    if mode == "area":
        y = adaptive_avg_pool(len(sizes), y, sizes)
    elif sizes != y.shape[2:]:
        for axis, (out, scale) in enumerate(zip(sizes, scales, strict=True), 2):
            step = _step(y.shape[axis], out, not recompute_scale_factor and scale, align_corners)
            if align_corners or not (mode == "trilinear" and trilinear_middle):
                # For an output of one element, Paddle reads the first, not the middle.
                if _spatial.is_undecided(out, 1):
                    step = jnp.where(jnp.asarray(out) == 1, 0, step)
                elif out == 1:
                    step = 0.0
            places = jnp.arange(out, dtype=jnp.float32)
            centred = not align_corners and (mode == "bicubic" or align_mode == 0)
            if mode == "nearest" and not align_corners and _repeats(y.shape[axis], out, step):
                y = jnp.repeat(y, round(1 / step), axis)  # a broadcast, far cheaper than a gather
            elif mode == "nearest":
                source = (places * step + 0.5 * align_corners).astype(int)
                y = jnp.take(y, source, axis, mode="clip")
            else:
                places = (places + 0.5) * step - 0.5 if centred else places * step
                y = _blend(y, axis, places, cubic=mode == "bicubic")
    y = _spatial.from_channels_first(y, data_format)
    return y.astype(jnp.result_type(x)) if mode == "nearest" else y


def _images(x: ArrayLike, data_format: str) -> jax.Array:
    return jnp.moveaxis(x, -1 if _spatial.is_channels_last(data_format) else 1, 1)


def pixel_shuffle(
    x: ArrayLike, upscale_factor: int, data_format: str = "NCHW", *, name: str | None = None
) -> jax.Array:
    """Turn channels into pixels: `[N, C * r * r, H, W]` gives `[N, C, H * r, W * r]`."""
    (n, c, h, w), r = (x := _images(x, data_format)).shape, upscale_factor
    y = x.reshape(n, c // r**2, r, r, h, w).transpose(0, 1, 4, 2, 5, 3)
    return _spatial.from_channels_first(y.reshape(n, c // r**2, h * r, w * r), data_format)


def pixel_unshuffle(
    x: ArrayLike, downscale_factor: int, data_format: str = "NCHW", *, name: str | None = None
) -> jax.Array:
    """The inverse of `pixel_shuffle`."""
    (n, c, h, w), r = (x := _images(x, data_format)).shape, downscale_factor
    y = x.reshape(n, c, h // r, r, w // r, r).transpose(0, 1, 3, 5, 2, 4)
    return _spatial.from_channels_first(y.reshape(n, c * r**2, h // r, w // r), data_format)


def channel_shuffle(
    x: ArrayLike, groups: int, data_format: str = "NCHW", *, name: str | None = None
) -> jax.Array:
    """Interleave the channels of `groups` equal runs, as ShuffleNet does."""
    x = _images(x, data_format)
    y = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]).swapaxes(1, 2)
    return _spatial.from_channels_first(y.reshape(x.shape), data_format)


def unfold(
    x: ArrayLike,
    kernel_sizes: Sizes,
    strides: Sizes = 1,
    paddings: Sizes = 0,
    dilations: Sizes = 1,
    *,
    name: str | None = None,
) -> jax.Array:
    """The windows of `[N, C, H, W]`, as `[N, C * kh * kw, windows]`.

    Four `paddings` are top, left, bottom and right.
    """
    sides = per_axis(paddings, 4 if np.size(paddings) == 4 else 2, "paddings", least=0)
    x, kernel = to_channels_first(x, None, 2, "unfold"), per_axis(kernel_sizes, 2, "kernel_sizes")
    stride, dilation = per_axis(strides, 2, "strides"), per_axis(dilations, 2, "dilations")
    window = [gap * (size - 1) + 1 for size, gap in zip(kernel, dilation, strict=True)]
    pairs = tuple(zip(sides[:2], sides[-2:], strict=True))
    reach = _spatial.with_overhang(x.shape[2:], window, stride, pairs, "unfold")
    patches = jax.lax.conv_general_dilated_patches(
        x, kernel, stride, reach, rhs_dilation=dilation, precision=jax.lax.Precision.HIGHEST
    )
    return patches.reshape(*patches.shape[:2], math.prod(patches.shape[2:]))


def affine_grid(
    theta: ArrayLike,
    out_shape: Sequence[int],
    align_corners: bool = True,
    *,
    name: str | None = None,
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
    *,
    half_to_even: bool = True,
    name: str | None = None,
) -> jax.Array:
    """Read `[N, C, H, W]` at the places `grid` `[N, h, w, 2]`, giving `[N, C, h, w]`; also in 3D.

    Args:
        grid: `(x, y)` pairs, in which -1 and 1 are the image's edges.
        mode: "bilinear" or "nearest".
        padding_mode: what lies outside the image: "zeros", "border" or "reflection".
        align_corners: put the edges at the outer pixels' centres, not at their far sides.
        half_to_even: halfway between two, "nearest" reads the even one, as from Paddle 3.2.
    """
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
            place = jnp.round(place) if half_to_even else jax.lax.round(place)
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
    *,
    name: str | None = None,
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
    return _spatial.shifted(y.reshape(n, -1, *out), bias)


def _targets(
    sizes: Sequence[int], size: Any, scale_factor: Any, real: type[np.floating]
) -> tuple[tuple[int, ...], Sequence[float | None]]:
    rank = len(sizes)
    if not rank:
        raise ArgumentError("interpolate needs a spatial axis: [N, C, L] at the least.")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate takes either size or scale_factor: give exactly one.")
    if size is not None:
        return _spatial.per_axis(size, rank, "size"), [None] * rank
    scales = list(scale_factor) if np.ndim(scale_factor) else [scale_factor] * rank
    if len(scales) != rank or min(scales) <= 0:
        raise ArgumentError(
            f"scale_factor must be a positive number, or {rank} of them, not {scale_factor!r}."
        )
    scaled = [
        n * int(scale) if scale == int(scale) else int(real(n) * real(scale))
        for n, scale in zip(sizes, scales, strict=True)
    ]
    return _spatial.per_axis(scaled, rank, "The scaled size"), [float(real(s)) for s in scales]


def _step(n: int, out: int, scale: float | None, align_corners: bool) -> Any:
    """The distance in the input between neighbours in the output, in float32 as Paddle has it."""
    if out == 1 and align_corners:
        return 0.0
    above, below = (n - 1, out - 1) if align_corners else (1, scale) if scale else (n, out)
    if _spatial.is_static([above, below]):
        return np.float32(above / below)
    return jnp.asarray(above, jnp.float32) / jnp.asarray(below, jnp.float32)


def _repeats(n: int, out: int, step: Any) -> bool:
    """Whether each element is read the same number of times, with no rounding in float32."""
    return not isinstance(step, jax.Array) and any(
        step == 1 / times and out == n * times for times in (2, 4, 8, 16)
    )


def _blend(x: jax.Array, axis: int, places: jax.Array, cubic: bool) -> jax.Array:
    """`x` at the fractional `places` along `axis`; its edge values continue outside it."""
    left = jnp.floor(places)
    y = jnp.zeros((), x.dtype)
    for offset in (-1, 0, 1, 2) if cubic else (0, 1):
        distance = jnp.abs(places - left - offset)
        if not cubic:
            weight = 1 - distance
        elif offset in (0, 1):
            weight = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
        else:
            weight = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
        weight = jnp.expand_dims(weight, [a for a in range(x.ndim) if a != axis])
        y += weight.astype(x.dtype) * jnp.take(x, left.astype(int) + offset, axis, mode="clip")
    return y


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
