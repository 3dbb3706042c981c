"""Fluid's hashing of ids into a table, by the XXH64 algorithm."""

import jax
import jax.numpy as jnp
import numpy as np

_P1, _P2, _P3, _P4, _P5 = np.array(
    [
        0x9E3779B185EBCA87,
        0xC2B2AE3D27D4EB4F,
        0x165667B19E3779F9,
        0x85EBCA77C2B2AE63,
        0x27D4EB2F165667C5,
    ],
    np.uint64,
)


def hash_rows(x: jax.Array, hash_size: int, num_hash: int) -> jax.Array:
    """`[..., num_hash, 1]`: the bytes along the last axis of `x`, hashed with seeds from 0.

    `x` is int32 or int64, and JAX must be in 64-bit mode.
    """
    halves = jax.lax.bitcast_convert_type(x, jnp.uint32).astype(jnp.uint64)
    count = x.shape[-1] * x.dtype.itemsize // 4
    halves = jnp.moveaxis(halves.reshape(*x.shape[:-1], count), -1, 0)[..., None]
    words = [halves[i] | halves[i + 1] << 32 for i in range(0, count - 1, 2)]
    seeds = jnp.broadcast_to(jnp.arange(num_hash, dtype=jnp.uint64), (*x.shape[:-1], num_hash))
    striped, h = len(words) // 4 * 4, seeds + _P5
    if striped:
        lanes = [seeds + _P1 + _P2, seeds + _P2, seeds, seeds - _P1]
        for index, word in enumerate(words[:striped]):
            lanes[index % 4] = _round(lanes[index % 4], word)
        h = jnp.stack(list(map(_rotated, lanes, (1, 7, 12, 18)))).sum(0)
        for lane in lanes:
            h = (h ^ _round(0, lane)) * _P1 + _P4
    h += 4 * count
    for word in words[striped:]:
        h = _rotated(h ^ _round(0, word), 27) * _P1 + _P4
    if count % 2:
        h = _rotated(h ^ halves[-1] * _P1, 23) * _P2 + _P3
    h = (h ^ h >> 33) * _P2
    h = (h ^ h >> 29) * _P3
    return ((h ^ h >> 32) % hash_size).astype(x.dtype)[..., None]


def _round(state: jax.Array | int, word: jax.Array) -> jax.Array:
    return _rotated(state + word * _P2, 31) * _P1


def _rotated(x: jax.Array, bits: int) -> jax.Array:
    return x << bits | x >> (64 - bits)
