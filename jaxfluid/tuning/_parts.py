"""Naming parts of a model, as an optimizer's `frozen=` does."""

import collections
import dataclasses
import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from jaxfluid.errors import ArgumentError, ArgumentTypeError

# Keys, layer names or globs; or a function of the key.
Patterns = str | Iterable[str] | Callable[[str], bool]


@dataclasses.dataclass(frozen=True)
class Parts:
    """The value of the argument `what`: its `patterns`, or else its `test`."""

    what: str
    patterns: tuple[str, ...] = ()
    test: Callable[[str], bool] | None = None

    @classmethod
    def of(cls, what: str, given: Patterns) -> "Parts":
        if callable(given):
            return cls(what, test=given)
        several = isinstance(given, Iterable) and not isinstance(given, str)
        patterns = []
        for pattern in given if several else [given]:
            if not isinstance(pattern, str):
                raise ArgumentTypeError(
                    f"{what} takes keys, layer names, globs or a function of the key, "
                    f"not {type(pattern).__name__}."
                )
            patterns.append(pattern)
        return cls(what, tuple(patterns))

    def __bool__(self) -> bool:
        return bool(self.patterns) or self.test is not None

    def __repr__(self) -> str:
        return f"{self.what}={self.test or list(self.patterns)!r}"

    def each(self) -> list["Parts"]:
        """One for each pattern."""
        return [self] if self.test else [Parts(self.what, (p,)) for p in self.patterns]

    def has_key(self, key: str) -> bool:
        return bool(self.test(key)) if self.test else self.has_name(key)

    def has_name(self, name: str) -> bool:
        """Whether a pattern matches `name`, or a layer above it. A function knows only keys."""
        return any(
            name == p or fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in self.patterns
        )

    def has_layer(self, path: str, keys: Sequence[str]) -> bool:
        """Whether the layer at `path`, which has these `keys` in and below it, is named.

        A key stands for its layer, unless that has sub-layers with keys.
        """
        if not path:
            return False
        if keys and all(key.rpartition(".")[0] == path for key in keys):
            return self.has_name(path) or any(map(self.has_key, keys))
        return self.has_name(path) or bool(self.test and keys and all(map(self.test, keys)))

    def check(self, keys: Collection[str], names: Collection[str] = (), kind: str = "key") -> None:
        """Refuses a pattern that matches none of the `keys` and other `names`."""
        for part in self.each():
            if not (any(map(part.has_key, keys)) or any(map(part.has_name, names))):
                near = difflib.get_close_matches("".join(part.patterns), [*keys, *names], 4, 0)
                given = (
                    f"names {part.patterns[0]!r}, which" if part.patterns else "is a function that"
                )
                raise ArgumentError(
                    f"{self.what} {given} matches no {kind}."
                    + f" The nearest are {', '.join(near)}." * bool(near)
                )


def keys_by_layer(keys: Iterable[str]) -> Mapping[str, list[str]]:
    """From each layer's path to the keys in and below it. Any other path has none."""
    found = collections.defaultdict(list)
    for key in keys:
        for end in (0, *(i for i, letter in enumerate(key) if letter == ".")):
            found[key[:end]].append(key)
    return found
