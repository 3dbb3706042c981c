"""Digests of arrays, by which a resume recognises its data. Checkpoints hold their values."""

import math
import re

import jax
import numpy as np
import xxhash

from jaxfluid import _pytrees
from jaxfluid._files import bytes_of
from jaxfluid._pytrees import PyTree
from jaxfluid.sharding import is_row_sharded

_CHUNK_VALUES = 1 << 22


def combined(*parts: object) -> str:
    """One digest for strings, numbers and lists of them."""
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def tree_digest(tree: PyTree) -> str:
    """Of the values that JAX would see and their paths, whatever the order of a dict."""
    leaves = _pytrees.leaves_with_path(tree, is_row_sharded)
    return combined(sorted((jax.tree_util.keystr(p), _array_digest(leaf)) for p, leaf in leaves))


def rows_digest(batch: PyTree) -> int:
    """A number whose sum over batches is the same however their samples are shuffled or split."""
    leaves = sorted(_pytrees.leaves_with_path(batch), key=lambda pair: str(pair[0]))
    arrays = [narrowed(np.asarray(x)) for _, x in leaves if _has_plain_rows(x)]
    if len(arrays) < len(leaves) or len({len(array) for array in arrays}) != 1:
        return int(tree_digest(batch), 16)
    rows = np.hstack([np.frombuffer(bytes_of(a), np.uint8).reshape(len(a), -1) for a in arrays])
    return sum(map(xxhash.xxh3_64_intdigest, rows))


def _has_plain_rows(leaf: PyTree) -> bool:
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
        return False
    is_array = getattr(leaf, "ndim", 0) > 0 and math.prod(leaf.shape) > 0
    return is_array and getattr(leaf.dtype, "kind", "") not in ("O", "S", "U")


def narrowed(array: np.ndarray) -> np.ndarray:
    """`array` in the type that JAX gives it."""
    with np.errstate(over="ignore"):
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _array_digest(leaf: PyTree) -> str:
    stored = leaf.array if is_row_sharded(leaf) else leaf
    if isinstance(stored, jax.Array):
        if not (stored.is_fully_addressable or stored.is_fully_replicated):
            return combined(leaf.shape)
        if jax.dtypes.issubdtype(stored.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(stored)
    array = np.atleast_1d(np.asarray(leaf))
    if array.dtype.kind in "OSU":
        return combined(stable_repr(leaf))
    hasher, rows = xxhash.xxh3_64(), max(1, _CHUNK_VALUES // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), rows):  # A mapped array may not fit in memory.
        hasher.update(bytes_of(narrowed(array[start : start + rows])))
    return combined(str(narrowed(array[:0]).dtype), array.shape, hasher.hexdigest())


def abstract(tree: PyTree) -> PyTree:
    """The shapes and types of the arrays and numbers in `tree`, on no device."""

    def describe(leaf: PyTree) -> PyTree:
        if hasattr(leaf, "dtype") or isinstance(leaf, int | float):
            dtype = jax.dtypes.result_type(leaf.array if is_row_sharded(leaf) else leaf)
            return jax.ShapeDtypeStruct(getattr(leaf, "shape", ()), dtype)
        return leaf

    return _pytrees.tree_map(describe, tree, is_leaf=is_row_sharded)


def stable_repr(value: object) -> str:
    """`repr` without memory addresses, which differ from run to run."""
    return re.sub(r"0x[0-9a-f]+", "", repr(value))
