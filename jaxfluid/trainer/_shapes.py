"""Describes a tree's arrays, so that a saved state can be compared with this run's."""

from typing import Any

import jax

from jaxfluid.optimizer import Origin
from jaxfluid.sharding import is_row_sharded


def shapes(tree: Any) -> dict[str, str]:
    """The type and shape of every leaf, by its path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): _shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree, _is_leaf)
        if not isinstance(leaf, Origin)  # which says whose state it is, and is no part of its shape
    }


def first_difference(saved: dict[str, str], ours: dict[str, str]) -> str | None:
    """Puts into words how two results of `shapes` differ, if they do."""
    for name in {**ours, **saved}:
        if saved.get(name) != ours.get(name):
            return (
                f"{name!r} is {saved.get(name, 'missing')} there "
                f"and {ours.get(name, 'missing')} here"
            )
    return None


def _is_leaf(node: Any) -> bool:
    return is_row_sharded(node) or isinstance(node, Origin)


def _shape(leaf: Any) -> str:
    dtype = jax.dtypes.result_type(leaf.array if is_row_sharded(leaf) else leaf)
    return f"{dtype}{list(getattr(leaf, 'shape', ()))}"
