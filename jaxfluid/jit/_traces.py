"""Counting a program's traces, and saying what caused each."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxfluid import _pytrees
from jaxfluid._repr import array_type
from jaxfluid.errors import JaxfluidWarning

_SUSPICIOUS = 8


class TraceLog:
    """`reasons` has a line for each trace after the first."""

    def __init__(self, name: str, argument_names: Sequence[str]) -> None:
        self.count = 0
        self.reasons: list[str] = []
        self._name, self._argument_names = name, argument_names
        self._seen: list[dict[str, str]] = []

    def record(self, args: Sequence[Any], named: dict[str, Any], read: dict[str, str]) -> None:
        """Notes a trace for these arguments; `read` shows the globals and such that it read."""
        names = [*self._argument_names[: len(args)]]
        names += [f"args[{position}]" for position in range(len(names), len(args))]
        signature = {
            name + jax.tree_util.keystr(path): _describe(leaf)
            for name, value in (dict(zip(names, args, strict=True)) | named).items()
            for path, leaf in _pytrees.leaves_with_path(value, lambda node: node is None)
        }
        signature |= {name: text for name, text in read.items() if name not in signature}
        if self._seen:
            # Against the most alike of the recent ones, so that only the cause is named.
            changes = min((_changes(old, signature) for old in reversed(self._seen)), key=len)
            self.reasons.append(
                "; ".join(changes[:3]) or "a container, an object or a JAX setting changed"
            )
        self._seen = [*self._seen[-_SUSPICIOUS:], signature]
        self.count += 1
        if self.count == _SUSPICIOUS:
            warnings.warn(
                f"{self._name} has been traced {self.count} times, last because "
                f"{self.reasons[-1]}. Pad inputs to a few shapes, and pass changing numbers "
                "as arrays.",
                JaxfluidWarning,
                stacklevel=2,
            )


def _changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    if old == new and list(old) != list(new):
        moved = next(a for a, b in zip(new, old, strict=True) if a != b)
        return [f"{moved} changed its place"]
    return [
        f"{name} changed from {old.get(name, 'absent')} to {new.get(name, 'absent')}"
        for name in new | old
        if old.get(name) != new.get(name)
    ]


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, jax.Array):
        return repr(leaf)
    return "weak " * jax.typeof(leaf).weak_type + array_type(leaf)
