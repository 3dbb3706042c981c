"""Winograd's F(4x4, 3x3) convolution, which takes a quarter of the multiplications.

A tile of 4x4 outputs is a product of two polynomials along each axis. Both are evaluated at five
points and at infinity, multiplied there, and interpolated. With these points, the error in float32
is about 2e-6 of the largest output.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfluid.functional._loops_cpu import after, pairwise_sum, stored
from jaxfluid.functional._spatial import Pairs, Steps

_POINTS = np.array([0, 1, -1, 2, -0.5])
_TILE, _PATCH = 4, 6
_LEAST_CHANNELS = 64  # or transforming the images is what costs
_LEAST_TILES = 48  # or transforming the weight is
_MOST_ELEMENTS = 2**21  # of the input or the output, since the temporaries are five times that


def _evaluation(terms: int) -> np.ndarray:
    """From the coefficients of a polynomial to its six values."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT = np.linalg.inv(_evaluation(_PATCH)).T.astype(np.float32)
_WEIGHT = np.einsum("ri,cj->crij", *[_evaluation(3)] * 2).reshape(-1, 9).astype(np.float32)
_OUTPUT = _evaluation(_TILE).T.astype(np.float32)


def is_faster(x: tuple[int, ...], weight: tuple[int, ...], steps: Steps) -> bool:
    """For the shapes `[N, H, W, in]` and `[3, 3, in, out]`; False for any other convolution."""
    if weight[:-1] != (3, 3, x[-1]) or max(*steps.stride, *steps.dilation) > 1:
        return False
    sizes = steps.output_sizes(x[1:3], (3, 3))
    tiles, pixels = x[0] * math.prod(-(-n // _TILE) for n in sizes), x[0] * math.prod(sizes)
    return (
        min(weight[2:]) >= _LEAST_CHANNELS
        and _LEAST_TILES <= tiles <= pixels / 10
        and max(pixels * max(weight[2:]), math.prod(weight)) <= _MOST_ELEMENTS
    )


def convolve(x: jax.Array, weight: jax.Array, pairs: Pairs) -> jax.Array:
    """`[N, H, W, in]` with `[3, 3, in, out]`, once `x` is padded by `pairs`."""
    sizes = [n + sum(pair) - 2 for n, pair in zip(x.shape[1:3], pairs, strict=True)]
    rows, columns = (-(-n // _TILE) for n in sizes)
    edges = [(a, b + -n % _TILE, 0) for n, (a, b) in zip(sizes, pairs, strict=True)]
    padded = stored(lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)]))
    by_tile = Steps((_TILE,), ((0, 0),), (1,))
    # Each new axis lies where the loop finds its operands in the cache as it reads them again.
    across = _mixed(_INPUT, by_tile.taps(padded, 2, [_PATCH]), 2)  # [N, H, 6, columns, in]
    patches = _mixed(_INPUT, by_tile.taps(jnp.moveaxis(across, 2, 0), 2, [_PATCH]), 1)
    kernels = weight.transpose(3, 2, 0, 1).reshape(-1, 9)  # Paddle's order, so nothing moves
    matrices = (after(patches, jnp.asarray(_WEIGHT)) @ kernels.T).reshape(_PATCH**2, -1, x.shape[3])
    y = jnp.einsum("ptc,pkc->ptk", patches.reshape(_PATCH**2, -1, x.shape[3]), matrices)
    y = y.reshape(_PATCH, _PATCH, len(x), rows, columns, -1)
    y = _mixed(_OUTPUT, [y[:, i] for i in range(_PATCH)], 3)  # [6, N, rows, 4, columns, out]
    y = _mixed(_OUTPUT, list(y), 4)
    return y.reshape(len(x), rows * _TILE, columns * _TILE, -1)[:, : sizes[0], : sizes[1]]


def _mixed(matrix: np.ndarray, parts: list[jax.Array], axis: int) -> jax.Array:
    """A weighted sum of `parts` for each row of `matrix`, along a new `axis`, in one loop."""
    shape = [-1 if i == axis else 1 for i in range(parts[0].ndim + 1)]
    pairs = zip(matrix.T, parts, strict=True)
    return stored(pairwise_sum([c.reshape(shape) * jnp.expand_dims(x, axis) for c, x in pairs]))
