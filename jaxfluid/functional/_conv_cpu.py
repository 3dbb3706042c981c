"""Convolutions for XLA:CPU, for the shapes on which its own is slow.

Each takes and returns the channels first, and moves them where it needs them. XLA fuses those moves
with the element-wise work between two layers, where they cancel.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfluid.functional._depthwise_cpu import depthwise
from jaxfluid.functional._fusion import stored, weighted_sum
from jaxfluid.functional._precision import chosen_precision, widened
from jaxfluid.functional._spatial import Steps, is_static, shifted

# From `[N, in, *spatial]`, `[out, in / groups, *kernel]` and `[out]` to `[N, out, *spatial]`.
Lowering = Callable[[jax.Array, jax.Array, jax.Array | None, Steps], jax.Array]

_MOST_CHANNELS = 8
_MOST_SLICES = 32  # each is one more to compile
_MOST_DEPTHWISE_SLICES = 81
_LEAST_WEIGHTS = 2**19  # from which XLA's reordering of the weight on each call is what costs
# The gradient needs as much again, and past 32 MB of temporaries every call page-faults.
_MOST_ELEMENTS = 2**21


def convolve(x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps) -> jax.Array:
    """The `Lowering` that picks the fastest of the others for these shapes."""
    channels, kernel = x.shape[1], weight.shape[2:]
    if not is_static([channels, *weight.shape]) or 0 in (*x.shape, *weight.shape):
        return _channels_last(x, weight, bias, steps)
    is_grouped = channels != weight.shape[1]
    if is_grouped and weight.shape[1] == 1 and math.prod(kernel) <= _MOST_DEPTHWISE_SLICES:
        return shifted(depthwise(x, weight, steps), bias)
    if not is_grouped and math.prod(kernel) == 1:
        return _by_pixel(x, weight, bias, steps)
    lowering: Lowering = _channels_last
    if is_static(x.shape) and sum(kernel) <= _MOST_SLICES:
        patches = math.prod([len(x), channels, *kernel, *steps.output_sizes(x.shape[2:], kernel)])
        if is_grouped or weight.size >= _LEAST_WEIGHTS:
            lowering = _by_wide_patches if patches <= 2 * _MOST_ELEMENTS else lowering
        elif channels <= _MOST_CHANNELS and patches <= _MOST_ELEMENTS:
            lowering = _by_narrow_patches
    if not is_grouped and channels * math.prod(kernel) <= _MOST_SLICES:
        return _by_tap(x, weight, bias, steps, lowering, chosen_precision())
    return lowering(x, weight, bias, steps)


def by_tiles(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The transposed convolution with `[in, out, *kernel]` whose stride is the kernel's size."""
    rank, matrix = x.ndim - 2, jnp.moveaxis(weight, 1, -1)
    tiles = jnp.tensordot(jnp.moveaxis(x, 1, -1), matrix, 1)  # [N, *spatial, *kernel, out]
    paired = [axis for first in range(1, rank + 1) for axis in (first, first + rank)]
    sizes = [n * k for n, k in zip(x.shape[2:], weight.shape[2:], strict=True)]
    y = tiles.transpose(0, *paired, -1).reshape(x.shape[0], *sizes, weight.shape[1])
    return jnp.moveaxis(y, -1, 1)


def _channels_last(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps
) -> jax.Array:
    """XLA's own convolution, in the order of axes that it runs in."""
    spatial = range(x.ndim - 2)
    image = (0, x.ndim - 1, *(axis + 1 for axis in spatial))
    y = lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1),
        jnp.moveaxis(weight, (0, 1), (-1, -2)),
        steps.stride,
        steps.pairs,
        rhs_dilation=steps.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(
            image, (x.ndim - 1, x.ndim - 2, *spatial), image
        ),
        feature_group_count=x.shape[1] // weight.shape[1],
    )
    return shifted(jnp.moveaxis(y, -1, 1), bias)


def _by_pixel(x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps) -> jax.Array:
    """A window of one element, as a matrix product."""
    pixels = jnp.pad(jnp.moveaxis(x, 1, -1), ((0, 0), *steps.pairs, (0, 0)))
    pixels = lax.slice(pixels, (0,) * x.ndim, pixels.shape, (1, *steps.stride, 1))
    return shifted(jnp.moveaxis(pixels @ weight.reshape(weight.shape[:2]).T, -1, 1), bias)


@partial(jax.custom_jvp, nondiff_argnums=(3, 4, 5))
def _by_tap(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    steps: Steps,
    other: Lowering,
    precision: str | None,
) -> jax.Array:
    """A first layer's few taps, in one loop. Gradients go by `other`, which is faster."""
    padded = stored(jnp.pad(widened(x), ((0, 0), (0, 0), *steps.pairs)))
    taps = [padded[:, channel] for channel in range(x.shape[1])]
    for axis, size in enumerate(weight.shape[2:]):
        taps = [part for tap in taps for part in steps.taps(tap, axis + 1, [size], axis)]
    y = weighted_sum([tap[..., None] for tap in taps], jnp.moveaxis(widened(weight), 0, -1))
    return shifted(jnp.moveaxis(y, -1, 1).astype(x.dtype), bias)


@_by_tap.defjvp
def _by_tap_jvp(
    steps: Steps, other: Lowering, precision: str | None, primals: Any, tangents: Any
) -> Any:
    with jax.default_matmul_precision(precision):
        return jax.jvp(lambda x, weight, bias: other(x, weight, bias, steps), primals, tangents)


def _by_wide_patches(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps
) -> jax.Array:
    """One product for each group, over patches in the weight's own order."""
    patches = jnp.pad(jnp.moveaxis(x, 0, -1), ((0, 0), *steps.pairs, (0, 0)))
    for done, axis in enumerate(reversed(range(x.ndim - 2))):
        taps = steps.taps(patches, done + axis + 1, [weight.shape[axis + 2]], axis)
        patches = jnp.stack(taps, 1)
    groups, depth = x.shape[1] // weight.shape[1], math.prod(weight.shape[1:])
    y = weight.reshape(groups, -1, depth) @ patches.reshape(groups, depth, -1)
    return shifted(jnp.moveaxis(y.reshape(-1, *patches.shape[1 - x.ndim :]), -1, 0), bias)


def _by_narrow_patches(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps
) -> jax.Array:
    """One product over the patches, with the batch innermost so that slices are long runs."""
    patches = jnp.pad(jnp.moveaxis(x, 0, -1), ((0, 0), *steps.pairs, (0, 0)))
    matrix = jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1)
    # One axis at a time takes sum(kernel) slices, where all at once would take prod(kernel).
    for axis in reversed(range(x.ndim - 2)):
        taps = steps.taps(patches, axis + 1, [weight.shape[axis + 2]], axis)
        if axis == 0 and bias is not None:
            # As a row of the product. Added afterwards, its gradient costs a transposed copy of y.
            taps.append(jnp.ones_like(taps[0][:1]))
            matrix = jnp.concatenate([matrix, bias[:, None]], 1)
        patches = jnp.concatenate(taps)
    y = matrix @ patches.reshape(len(patches), -1)
    return jnp.moveaxis(y.reshape(-1, *patches.shape[1:]), -1, 0)
