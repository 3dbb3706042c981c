"""Padding, flattening and joining."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._spatial import is_channels_last, per_axis

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(
    x: ArrayLike,
    pad: Sequence[int],
    mode: str = "constant",
    value: float = 0.0,
    data_format: str | None = None,
) -> jax.Array:
    """Extend the axes of `x` by `(before, after)` amounts, listed flat in `pad`.

    Amounts for the spatial axes of `[N, C, *spatial]` start at the last one:
    `[left, right, top, bottom]`. Amounts for all the axes start at the first.
    `mode` is "constant" (filled with `value`), "reflect", "replicate" or "circular".
    """
    x = jnp.asarray(x)
    if mode not in _MODES:
        raise ArgumentError(f"Unknown padding mode {mode!r}. Choose from {', '.join(_MODES)}.")
    if len(pad) not in (2 * x.ndim, 2 * x.ndim - 4):
        raise ArgumentError(
            f"pad has {len(pad)} amounts for an input of shape {x.shape}. Give two for each "
            "spatial axis, or two for every axis."
        )
    amounts = per_axis(pad, len(pad), "pad", least=0)
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    if len(pairs) < x.ndim:
        pairs = [(0, 0), *reversed(pairs)]
        pairs.insert(len(pairs) if is_channels_last(data_format) else 1, (0, 0))
    if mode == "constant":
        return jnp.pad(x, pairs, constant_values=value)
    for size, pair in zip(x.shape, pairs, strict=True):
        if mode == "reflect" and isinstance(size, int) and max(pair) >= max(size, 1):
            raise ArgumentError(
                f"Cannot reflect {max(pair)} elements of an axis of {size}. Pad by less than the "
                "size, or use mode='replicate'."
            )
    return jnp.pad(x, pairs, _MODES[mode])


def flatten(x: ArrayLike, start_axis: int = 0, stop_axis: int = -1) -> jax.Array:
    """Merge the axes from `start_axis` to `stop_axis`, both included, into one.

    `[2, 3, 4, 5]` with 1 and 2 gives `[2, 12, 5]`.
    """
    x = jnp.atleast_1d(x)
    start, stop = (axis + x.ndim if axis < 0 else axis for axis in (start_axis, stop_axis))
    if not 0 <= start <= stop < x.ndim:
        raise ArgumentError(
            f"Cannot flatten axes {start_axis} to {stop_axis} of shape {x.shape}. "
            "Both must exist, in that order."
        )
    return x.reshape(*x.shape[:start], math.prod(x.shape[start : stop + 1]), *x.shape[stop + 1 :])


def concat(x: Sequence[ArrayLike], axis: int = 0) -> jax.Array:
    """Join arrays whose shapes differ only on `axis`.

    On CPU this beats `jnp.concatenate` on the channels of `[N, C, H, W]` between convolutions,
    because it keeps the order of axes that they compute in.
    """
    arrays = [jnp.asarray(part) for part in x]
    if axis in (1, -3) and {part.ndim for part in arrays} == {4}:
        return _join_channels(*arrays)
    return jnp.concatenate(arrays, axis)


@jax.jit
def _join_channels(*images: jax.Array) -> jax.Array:
    def channels_last(*images: jax.Array) -> jax.Array:
        return jnp.moveaxis(jnp.concatenate([jnp.moveaxis(x, 1, -1) for x in images], -1), -1, 1)

    return jax.lax.platform_dependent(
        *images, cpu=channels_last, default=lambda *images: jnp.concatenate(images, 1)
    )
