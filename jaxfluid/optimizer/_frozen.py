"""Choosing parameters by their keys, and leaving the frozen ones out."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.sharding import is_row_sharded
from jaxfluid.sparse import SelectedRows, is_selected_rows

Frozen = str | Iterable[str] | Callable[[str], bool] | None


def dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_key(function: Callable[[str], Any], tree: Any) -> Any:
    """`function` of the dotted key of each parameter in `tree`."""
    return jax.tree.map_with_path(
        lambda path, _: function(dotted(path)),
        tree,
        is_leaf=lambda leaf: is_selected_rows(leaf) or is_row_sharded(leaf),
    )


def keys_of(tree: Any) -> list[str]:
    return jax.tree.leaves(by_key(str, tree))


class Freezer:
    """`frozen` is a function of a key, or keys, layer names (`"features"`) and globs."""

    def __init__(self, frozen: Frozen) -> None:
        self._test = frozen if callable(frozen) else None
        names = () if callable(frozen) or frozen is None else frozen
        several = isinstance(names, Iterable) and not isinstance(names, str)
        self._patterns: tuple[Any, ...] = tuple(names) if several else (names,)
        for pattern in self._patterns:
            if not isinstance(pattern, str):
                raise ArgumentTypeError(
                    "frozen takes keys, layer names, globs or a function of the key, "
                    f"not {type(pattern).__name__}."
                )

    def __call__(self, key: str) -> bool:
        if self._test is not None:
            return bool(self._test(key))
        return any(_matches(key, pattern) for pattern in self._patterns)

    def check(self, params: Any) -> None:
        keys = keys_of(params)
        for pattern in self._patterns:
            if not any(_matches(key, pattern) for key in keys):
                raise ArgumentError(
                    f"frozen names {pattern!r}, which matches no parameter. "
                    f"The keys are {', '.join(keys[:8])}{', ...' * (len(keys) > 8)}."
                )

    def drop(self, tree: Any) -> Any:
        """`tree` with None for each frozen parameter, which so gets no moments and no decay."""
        return jax.tree.map(lambda frozen, leaf: None if frozen else leaf, by_key(self, tree), tree)

    def restore(self, updates: Any, grads: Any) -> Any:
        """`updates` with an update of nothing for each frozen parameter."""

        def fill(frozen: bool, update: Any, grad: Any) -> Any:
            if frozen and is_selected_rows(grad):
                return SelectedRows(grad.rows[:0], grad.values[:0], grad.height)
            return -jnp.zeros_like(grad) if frozen else update  # x + -0.0 is x, bit for bit

        return jax.tree.map(fill, by_key(self, grads), updates, grads)


def _matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")
