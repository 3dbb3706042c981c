"""Control over what XLA:CPU fuses into one loop."""

from collections.abc import Sequence

import jax
import numpy as np


def stored(x: jax.Array) -> jax.Array:
    """`x`, computed once into memory instead of anew inside each loop that reads it.

    JAX 0.10 fuses across an `optimization_barrier`, but never across a scatter. This one works in
    place and writes nothing. It has two indices, since XLA rewrites a scatter of one as a slice.
    """
    if 0 in x.shape:
        return x
    beyond = np.iinfo(np.int32).max - np.arange(2, dtype=np.int32)
    return x.at[(0, beyond, *(0,) * (x.ndim - 2)) if x.ndim > 1 else beyond].set(0, mode="drop")


def weighted_sum(taps: Sequence[jax.Array], weight: jax.Array) -> jax.Array:
    """The sum of each `[..., C or 1]` tap times its row of `[*taps, C]`, as a loop of its own."""
    rows = stored(weight.reshape(len(taps), *(1,) * (taps[0].ndim - 1), weight.shape[-1]))
    return stored(_pairwise_sum([tap * rows[i] for i, tap in enumerate(taps)]))


def _pairwise_sum(terms: Sequence[jax.Array]) -> jax.Array:
    """In a chain, each addition would wait for the one before it."""
    if len(terms) <= 4:
        return sum(terms[1:], terms[0])
    half = len(terms) // 2
    return _pairwise_sum(terms[:half]) + _pairwise_sum(terms[half:])
