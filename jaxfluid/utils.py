"""Small functions on lists and arrays."""

from typing import Any

import jax
import numpy as np

from jaxfluid.errors import ArgumentError, ArgumentTypeError

# The `jax.named_scope` by which `F.embedding` marks the lookups that `value_and_grad` keeps sparse.
SPARSE_LOOKUP_SCOPE = "jaxfluid_sparse_lookup"


def check_integers(tree: Any, name: str = "input") -> None:
    """Refuse host integers that JAX would wrap when it narrows them to 32 bits.

    Without this check the int64 id `2**32 + 3` reads row 3.
    """
    if not any(map(_would_wrap, jax.tree.leaves(tree))):
        return
    path, leaf = next(item for item in jax.tree.leaves_with_path(tree) if _would_wrap(item[1]))
    extreme = max(int(np.min(leaf)), int(np.max(leaf)), key=abs)
    raise ArgumentError(
        f"{name}{jax.tree_util.keystr(path)} holds {extreme}, which does not fit in JAX's 32-bit "
        "integers. Number the ids from 0, or turn on jax_enable_x64."
    )


def _would_wrap(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        if leaf.dtype.kind not in "iu" or leaf.dtype.itemsize < 8 or leaf.size == 0:
            return False
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
        return bool(leaf.min() < limits.min or leaf.max() > limits.max)
    if type(leaf) is int:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
        return not limits.min <= leaf <= limits.max
    return False


def check_key(key: Any) -> Any:
    """Return `key` if it is one JAX random key, typed or raw."""
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not ((typed and key.ndim == 0) or (not typed and dtype == np.uint32 and key.ndim == 1)):
        raise ArgumentTypeError(f"key must be one key, such as jax.random.key(0), not {key!r}.")
    return key
