"""Resizing the spatial axes, one at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _spatial
from jaxfluid.functional._adaptive_pool import adaptive_avg_pool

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
            if out == 1 and not (mode == "trilinear" and trilinear_middle):
                step = 0.0  # Paddle reads the first element, not the middle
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
