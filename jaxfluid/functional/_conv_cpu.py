"""A convolution for XLA:CPU, whose own is slow when there are few channels.

It is one matrix product over the input's patches. The batch is the innermost axis meanwhile, so
every slice is made of long contiguous runs, and JAX derives the gradients from the same steps.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfluid.functional._spatial import Pairs, is_static

_MOST_CHANNELS = 8
_MOST_TAPS = 32  # summed over the axes; each is a slice to compile
# The gradient needs as much again, and past 32 MB of temporaries every call page-faults.
_MOST_ELEMENTS = 2**21


def suits(x_shape: Sequence[int], weight_shape: Sequence[int], y_shape: Sequence[int]) -> bool:
    """Whether `by_patches` is the faster way from `x_shape` to `y_shape`."""
    if not is_static([*x_shape, *weight_shape]) or x_shape[1] != weight_shape[1]:
        return False
    patches = math.prod([y_shape[0], *weight_shape[1:], *y_shape[2:]])
    narrow = x_shape[1] <= _MOST_CHANNELS and sum(weight_shape[2:]) <= _MOST_TAPS
    return narrow and 0 < patches <= _MOST_ELEMENTS


def by_patches(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    stride: Sequence[int],
    pairs: Pairs,
    dilation: Sequence[int],
) -> jax.Array:
    """The ungrouped convolution of `[N, in, *spatial]` with `[out, in, *kernel]`, plus `[out]`."""
    patches = jnp.pad(jnp.moveaxis(x, 0, -1), ((0, 0), *pairs, (0, 0)))
    matrix = jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1)
    # One axis at a time takes sum(kernel) slices, where all at once would take prod(kernel).
    for axis in range(x.ndim - 2, 0, -1):
        size, step, gap = weight.shape[axis + 1], stride[axis - 1], dilation[axis - 1]
        span = patches.shape[axis] - gap * (size - 1)
        taps = [lax.slice_in_dim(patches, i * gap, i * gap + span, step, axis) for i in range(size)]
        if axis == 1 and bias is not None:
            # As a row of the product. Added afterwards, its gradient costs a transposed copy of y.
            taps.append(jnp.ones_like(taps[0][:1]))
            matrix = jnp.concatenate([matrix, bias[:, None]], 1)
        patches = jnp.concatenate(taps)
    y = matrix @ patches.reshape(len(patches), -1)
    return jnp.moveaxis(y.reshape(-1, *patches.shape[1:]), -1, 0)
