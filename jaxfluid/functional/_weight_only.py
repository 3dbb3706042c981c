"""Matrices of 8 or 4 bits, in the order in which Paddle's CUDA kernels read them.

A matrix `[k, n]` is stored as int8 `[n * bits / 8, k]`. Its scales are `[n]`, or `[groups, n]` for
runs of `group_size` rows.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._gradients import with_gradient_of

_ROW_MAJOR = 70  # the GPU architecture that reads the rows as they are
_TILE = 64  # the others read this many rows of a few columns at once


def weight_quantize(
    x: jax.Array, algo: str, arch: int, group_size: int, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """The stored matrix and its scales, as `dtype`. The algorithm "llm.int8" only transposes."""
    bits = 4 if algo.endswith("4") else 8
    x, qmax = lax.stop_gradient(widened(x)), 2 ** (bits - 1) - 1
    (k, n), size = x.shape, group_size if group_size > 0 else x.shape[0]
    largest = jnp.pad(jnp.abs(x), [(0, -k % size), (0, 0)]).reshape(-1, size, n).max(1)
    scale = (largest / lax.optimization_barrier(jnp.float32(qmax))).astype(dtype)
    steps = _by_row(jnp.where(scale == 0, 1, scale), k, group_size)
    whole = jnp.clip(lax.round(x / lax.optimization_barrier(steps)), -qmax, qmax).astype(jnp.int8)
    stored = whole.T if algo == "llm.int8" else _packed(whole, bits, arch)
    return stored, scale if group_size > 0 else scale[0]


def weight_dequantize(
    stored: jax.Array, scale: jax.Array, bits: int, arch: int = 80, group_size: int = -1
) -> jax.Array:
    """The matrix `[k, n]`, in the dtype of its scales."""
    whole = _unpacked(stored, bits, arch)
    return (whole * _by_row(scale, whole.shape[0], group_size)).astype(scale.dtype)


def llm_int8_linear(
    x: jax.Array, weight: jax.Array, scale: jax.Array, threshold: float
) -> jax.Array:
    """`x @ (weight.T * scale)`, with each row of `x` rounded to 8 bits.

    A column of `x` that holds a magnitude over `threshold` is not rounded.
    """
    wide = widened(x)
    is_outlier = jnp.abs(wide) > threshold
    largest = jnp.where(is_outlier, 0, jnp.abs(wide)).max(-1, keepdims=True)
    rounded = lax.round(wide * 127 / jnp.where(largest == 0, 1, largest)) * largest / 127
    kept = is_outlier.any(tuple(range(x.ndim - 1)), keepdims=True)
    y = with_gradient_of(jnp.where(kept, wide, rounded), wide) @ weight.T.astype(wide.dtype)
    return (y * lax.stop_gradient(scale).reshape((1,) * (y.ndim - 1) + (-1,))).astype(x.dtype)


def _by_row(scale: jax.Array, k: int, group_size: int) -> jax.Array:
    scale = lax.stop_gradient(widened(scale)).reshape(-1, scale.shape[-1])
    return jnp.repeat(scale, group_size if group_size > 0 else k, 0)[:k]


def _shuffles(k: int, n: int, bits: int, arch: int) -> list[tuple[int, int, int, int]]:
    """The order, as views of the flat matrix whose two middle axes are swapped in turn."""
    pairs = 16 // bits  # in a word of 32 bits
    within_words = (-1, pairs, 2, 1)
    if arch == _ROW_MAJOR:
        return [within_words]
    if k % _TILE or n % pairs:
        raise ArgumentError(
            f"A packed matrix needs a multiple of {_TILE} rows and of {pairs} columns, not {k, n}."
        )
    return [(-1, pairs, 4, 2 * n), (1, k, n, 1), (-1, pairs, k // _TILE, _TILE), within_words]


def _packed(whole: jax.Array, bits: int, arch: int) -> jax.Array:
    k, n = whole.shape
    for view in _shuffles(k, n, bits, arch):
        whole = whole.reshape(view).swapaxes(1, 2)
    codes = (whole.astype(jnp.int32) + 2 ** (bits - 1)).astype(jnp.uint8).ravel()
    codes = codes if bits == 8 else codes[::2] | codes[1::2] << 4
    return codes.view(jnp.int8).reshape(-1, k)


def _unpacked(stored: jax.Array, bits: int, arch: int) -> jax.Array:
    n, k = stored.shape[0] * 8 // bits, stored.shape[1]
    codes = stored.view(jnp.uint8)
    codes = codes if bits == 8 else jnp.stack([codes & 15, codes >> 4], -1)
    for outer, first, second, inner in reversed(_shuffles(k, n, bits, arch)):
        codes = codes.reshape(outer, second, first, inner).swapaxes(1, 2)
    return codes.reshape(k, n).astype(jnp.float32) - 2 ** (bits - 1)
