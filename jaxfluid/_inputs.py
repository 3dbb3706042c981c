"""Checks of a model's inputs: integers that JAX would wrap, and random keys."""

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError

_LONG_INTEGERS = (np.dtype(np.int64), np.dtype(np.uint64))


def check_integers(tree: PyTree, name: str = "input") -> None:
    """Refuse integers that JAX would wrap when it narrows them to 32 bits.

    Without this check the int64 id `2**32 + 3` reads row 3.
    """
    if not any(map(_would_wrap, _pytrees.leaves(tree))):
        return
    path, leaf = next(item for item in _pytrees.leaves_with_path(tree) if _would_wrap(item[1]))
    extreme = max(int(np.min(np.asarray(leaf))), int(np.max(np.asarray(leaf))), key=abs)
    raise ArgumentError(
        f"{name}{jax.tree_util.keystr(path)} holds {extreme}, which does not fit in JAX's 32-bit "
        "integers. Number the ids from 0, or turn on jax_enable_x64."
    )


def _would_wrap(leaf: object) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        if leaf.dtype.kind not in "iu" or leaf.dtype.itemsize < 8 or leaf.size == 0:
            return False
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
        return bool(leaf.min() < limits.min or leaf.max() > limits.max)
    if type(leaf) is int:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
        return not limits.min <= leaf <= limits.max
    # An array that was made under `jax.enable_x64()`, and is used outside it.
    if isinstance(leaf, jax.Array) and leaf.dtype in _LONG_INTEGERS:
        is_readable = not (jax.config.values["jax_enable_x64"] or isinstance(leaf, jax.core.Tracer))
        return is_readable and _would_wrap(np.asarray(leaf))
    return False


def check_key(key: jax.Array) -> jax.Array:
    """Return `key` if it is one JAX random key, typed or raw."""
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not ((typed and key.ndim == 0) or (not typed and dtype == np.uint32 and key.ndim == 1)):
        raise ArgumentTypeError(f"key must be one key, such as jax.random.key(0), not {key!r}.")
    return key
