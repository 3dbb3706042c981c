"""One rule for arguments and results: arrays are traced, the rest is static."""

import dataclasses
from typing import Any

import jax
import numpy as np

_ARRAY_TYPES = (jax.Array, np.ndarray, np.number, np.bool_, jax.ShapeDtypeStruct)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays. `statics` has each other leaf, and None for each array."""

    structure: Any
    statics: tuple[Any, ...]
    # 1, 1.0 and True are equal, but trace to different programs.
    types: tuple[type, ...]


def split(tree: Any) -> tuple[list[Any], Skeleton]:
    """The arrays of `tree`, and the rest."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAY_TYPES)]
    statics = tuple(None if isinstance(leaf, _ARRAY_TYPES) else leaf for leaf in leaves)
    return arrays, Skeleton(structure, statics, tuple(map(type, statics)))


def join(arrays: list[Any], skeleton: Skeleton) -> Any:
    """The inverse of `split`."""
    rest = iter(arrays)
    return skeleton.structure.unflatten(
        [next(rest) if leaf is None else leaf for leaf in skeleton.statics]
    )
