"""Steering which element-wise work XLA:CPU fuses into one loop."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

_BEYOND = np.iinfo(np.int32).max - np.arange(2, dtype=np.int32)


def stored(x: jax.Array) -> jax.Array:
    """`x`, computed once into memory instead of anew inside each loop that reads it.

    JAX 0.10 fuses across an `optimization_barrier`, but never across a scatter. This one works in
    place and writes nothing. It has two indices, since XLA rewrites a scatter of one as a slice.
    """
    if 0 in x.shape:
        return x
    places, axes = np.zeros((2, x.ndim), np.int32), tuple(range(x.ndim))
    places[:, min(1, x.ndim - 1)] = _BEYOND
    numbers = lax.ScatterDimensionNumbers((), axes, axes)
    return lax.scatter(x, places, np.zeros(2, x.dtype), numbers, mode="drop")


def after(earlier: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, which what reads it can have only once `earlier` is computed.

    XLA starts at once all that needs only the weights, and then holds all those results in memory.
    """
    return x.at[_BEYOND - (earlier[(0,) * earlier.ndim] > 0)].set(0, mode="drop")


def pairwise_sum(terms: Sequence[jax.Array]) -> jax.Array:
    """In a chain, each addition would wait for the one before it."""
    if len(terms) <= 4:
        return functools.reduce(lax.add, terms)
    half = len(terms) // 2
    return lax.add(pairwise_sum(terms[:half]), pairwise_sum(terms[half:]))
