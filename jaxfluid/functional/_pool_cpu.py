"""Max pooling for XLA:CPU, whose own has a slow gradient, where the windows tile the input."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.functional._spatial import Pairs, is_static


def suits(shape: Sequence[int], kernel: Sequence[int], stride: Sequence[int], pairs: Pairs) -> bool:
    """Whether the windows neither overlap, nor leave gaps, nor hold padding."""
    return is_static(shape[2:]) and kernel == stride and not any(map(any, pairs))


def max_of_tiles(x: jax.Array, kernel: Sequence[int]) -> jax.Array:
    """The maximum of each tile of `[N, C, *spatial]`, with the batch innermost as in _conv_cpu."""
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
