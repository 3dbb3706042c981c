"""Picking parameters by their keys, and giving them values of their own.

A pattern is a key, a layer's name or a glob.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax

from jaxfluid._pytrees import PyTree
from jaxfluid._repr import brief
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.sharding import is_row_sharded
from jaxfluid.sparse import is_selected_rows

Picked = str | Iterable[str] | Callable[[str], bool] | None
# The keys of such a dict are patterns, or tuples of them. Mapping is invariant in those.
ByPattern = Mapping[Any, Any]
_MOST_SHOWN = 4


class Picker:
    """Whether the argument `name`, which is patterns or a function of the key, picks a key."""

    def __init__(self, name: str, picked: Picked) -> None:
        self._name, self._test = name, picked if callable(picked) else None
        names = () if callable(picked) or picked is None else picked
        several = isinstance(names, Iterable) and not isinstance(names, str)
        patterns: tuple[Any, ...] = tuple(names) if several else (names,)
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise ArgumentTypeError(
                    f"{name} takes keys, layer names, globs or a function of the key, "
                    f"not {type(pattern).__name__}."
                )
        self._patterns = dict.fromkeys(patterns)

    def __call__(self, key: str) -> bool:
        if self._test is not None:
            return bool(self._test(key))
        return key in self._patterns or any(_matches(key, pattern) for pattern in self._patterns)

    def check(self, keys: Sequence[str]) -> None:
        known = set(keys)
        for pattern in self._patterns:
            if pattern not in known and not any(_matches(key, pattern) for key in keys):
                raise ArgumentError(
                    f"{self._name} names {pattern!r}, which matches no parameter. "
                    f"The keys are {', '.join(keys[:8])}{', ...' * (len(keys) > 8)}."
                )


class Table:
    """The value of the argument `name` for each key. It is one for all, or a dict by pattern.

    A key takes the first entry that matches it, or else `default`. `convert` checks each value.
    """

    def __init__(
        self, name: str, given: object, default: object, convert: Callable[[Any], Any]
    ) -> None:
        entries = given if isinstance(given, Mapping) else {}
        for patterns in entries:
            if not isinstance(patterns, str | tuple):
                raise ArgumentTypeError(
                    f"The keys of {name} must be keys, layer names, globs or tuples of them, "
                    f"not {type(patterns).__name__}."
                )
        self._name, self._patterns = name, list(entries)
        self._pickers = [Picker(name, patterns) for patterns in entries]
        self._entries: dict[str, int] = {}
        rest = default if isinstance(given, Mapping) else given
        self.values = [convert(value) for value in (*entries.values(), rest)]

    def __call__(self, key: str) -> Any:
        return self.values[self.entry(key)]

    def entry(self, key: str) -> int:
        """The index of the key's value among `values`."""
        if key not in self._entries:
            found = (index for index, picks in enumerate(self._pickers) if picks(key))
            self._entries[key] = next(found, len(self._pickers))
        return self._entries[key]

    def check(self, keys: Sequence[str]) -> None:
        taken = set(map(self.entry, keys))
        for index, (patterns, picker) in enumerate(zip(self._patterns, self._pickers, strict=True)):
            picker.check(keys)
            if index not in taken and patterns != "*":
                raise ArgumentError(
                    f"{self._name} names {patterns!r}, but earlier entries take all the parameters "
                    "that it matches. Put the narrower pattern first."
                )


def _matches(key: str, pattern: str) -> bool:
    if not ("*" in pattern or "?" in pattern or "[" in pattern):  # which needs no regex compiled
        return key == pattern or key.startswith(f"{pattern}.")
    return key == pattern or fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")


class Abridged:
    """A dict by pattern, as an optimizer's repr shows it."""

    def __init__(self, entries: ByPattern) -> None:
        self._entries = entries

    def __repr__(self) -> str:
        def cut(items: list[str]) -> str:
            return ", ".join(items[:_MOST_SHOWN] + ["..."] * (len(items) > _MOST_SHOWN))

        def name(patterns: Any) -> str:
            is_long = isinstance(patterns, tuple) and len(patterns) > _MOST_SHOWN
            return f"({cut(list(map(repr, patterns)))})" if is_long else repr(patterns)

        return "{" + cut([f"{name(k)}: {brief(v)}" for k, v in self._entries.items()]) + "}"


def by_key(function: Callable[[str], object], tree: PyTree) -> PyTree:
    """`function` of the dotted key of each parameter in `tree`."""
    return jax.tree.map_with_path(
        lambda path, _: function(dotted(path)),
        tree,
        is_leaf=lambda leaf: is_selected_rows(leaf) or is_row_sharded(leaf),
    )


def map_keys(function: Callable[..., object], tree: PyTree, *rest: PyTree) -> PyTree:
    """`function` of each parameter's key, and of what the trees have for it."""
    return jax.tree.map(function, by_key(str, tree), tree, *rest)


def only(picks: Callable[[str], bool], tree: PyTree) -> PyTree:
    """`tree` with None for each parameter that is not picked."""
    return map_keys(lambda key, leaf: leaf if picks(key) else None, tree)


def keys_of(tree: PyTree) -> list[str]:
    return jax.tree.leaves(by_key(str, tree))


def dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
