"""The items' ids, by which users know them, and their numbers, by which the model does."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.tdm.log import Log
from jaxfluid.tdm.recommender._histories import Histories

Id = str | int

_IDS = "Put even a single id in one, as in ['a17']."
_HISTORIES = "Histories are lists of ids within a list, as in [['a17', 'b4'], ['c9']]."


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    """Item `i` has the id `ids[i]`."""

    ids: tuple[str, ...]

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return {item: number for number, item in enumerate(self.ids)}

    def numbers_in(self, log: Log) -> np.ndarray:
        """Our number for each of the log's items, or -1."""
        return np.array([self.numbers.get(item, -1) for item in log.items], np.int32)

    def of_lists(self, histories: Iterable[Iterable[Id]]) -> Histories:
        """Lists of ids in our numbers. Unknown items are skipped, with one warning."""
        given = _listed(histories, "histories", _HISTORIES)
        lists = [_as_ids(history, "A history", _HISTORIES) for history in given]
        unknown = dict.fromkeys(i for ids in lists for i in ids if i not in self.numbers)
        warn_of_unknown(unknown, stacklevel=4)
        return Histories.of([[self.numbers[i] for i in ids if i not in unknown] for ids in lists])

    def allowed(self, allow: Iterable[Id] | None, deny: Iterable[Id] | None) -> np.ndarray | None:
        """A flag for each item, or None for all. Ids that are not known change nothing."""
        if allow is None and deny is None:
            return None
        flags = np.full(len(self.ids), allow is None)
        for given, name in ((allow, "allow"), (deny, "deny")):
            ids = [] if given is None else _as_ids(given, name)
            known = [self.numbers[item] for item in ids if item in self.numbers]
            if ids and not known and name == "allow":
                raise ArgumentError(
                    f"The model has none of the items in allow, such as {first_few(ids)}. Its own "
                    f"are like {first_few(self.ids)}, and ids are compared as text."
                )
            flags[known] = name == "allow"
        return flags

    def numbers_of(self, items: Iterable[Id], what: str) -> list[int]:
        """The numbers of `items`, which must all be known."""
        ids = _as_ids(items, what)
        if unknown := [item for item in ids if item not in self.numbers]:
            raise ArgumentError(
                f"{what} names {first_few(unknown)}, which the model does not have."
            )
        return [self.numbers[item] for item in ids]

    def new_items(self, similar: Mapping[Id, Iterable[Id]] | None) -> dict[str, list[int]]:
        """The keys of `similar`, which must be new, with the numbers of the items like each."""
        if not isinstance(similar, Mapping):
            raise ArgumentTypeError(
                "A new item has no events to learn from, so name known items that are like it: "
                "add_items({'new': ['a17', 'b4']}). Or pass item_features."
            )
        new = _as_ids(list(similar), "similar")
        if known := [item for item in new if item in self.numbers]:
            raise ArgumentError(f"The model already has {first_few(known)}. Add only new items.")
        if len(set(new)) < len(new):
            raise ArgumentError("Two of the new ids are the same text. Give each once.")
        lists = [self.numbers_of(items, f"similar[{key!r}]") for key, items in similar.items()]
        if empty := [item for item, numbers in zip(new, lists, strict=True) if not numbers]:
            raise ArgumentError(f"Name at least one similar item for {first_few(empty)}.")
        return dict(zip(new, lists, strict=True))


def warn_of_unknown(unknown: Collection[str], stacklevel: int) -> None:
    if unknown:
        warnings.warn(
            f"Skipped {len(unknown):,} unknown item(s) in the histories: {first_few(unknown)}. "
            "Ids are compared as text. Use update or add_items for new ones.",
            JaxfluidWarning,
            stacklevel=stacklevel,
        )


def in_chunks(histories: Iterable[Iterable[Id]], size: int) -> Iterator[list[Iterable[Id]]]:
    if not isinstance(histories, Iterator):
        histories = iter(_checked(histories, "histories", _HISTORIES))
    return iter(lambda: list(itertools.islice(histories, size)), [])


def make_catalog(log: Log, histories: Histories, seed: int) -> tuple[Catalog, Histories]:
    """Numbers the items at random, since a file's order can hint at its later events."""
    counts = np.bincount(histories.items, minlength=len(log.items))
    if np.count_nonzero(counts) < 2 or histories.lengths.max() < 2:
        raise ArgumentError(
            f"{log} has nothing to learn from. It needs two different items, and a user with two "
            "events besides any that is held out. Check which columns were taken for user and item."
        )
    present = sorted(np.flatnonzero(counts).tolist(), key=log.items.__getitem__)
    old = np.random.default_rng(seed).permutation(present)
    new = np.zeros(len(counts), np.int32)
    new[old] = np.arange(len(old))
    return Catalog(tuple(log.items[i] for i in old)), histories.renumbered(new)


def first_few(ids: Iterable[str]) -> str:
    """The first three, for a message."""
    first = list(itertools.islice(ids, 4))
    return ", ".join(map(repr, first[:3])) + ", ..." * (len(first) > 3)


def _as_ids(items: object, what: str, advice: str = _IDS) -> list[str]:
    """Ids as text. A whole number stands for its digits."""
    ids = _listed(items, what, advice)
    if all(type(item) is str for item in ids):
        return ids  # type: ignore[return-value]
    ids = [_on_host(item) for item in ids]
    for item in ids:
        if not isinstance(item, str | Integral) or isinstance(item, bool):
            raise ArgumentTypeError(f"{what} holds {item!r}, but an id is text or a whole number.")
    return list(map(str, ids))


def _listed(values: object, what: str, advice: str) -> list[object]:
    return list(_checked(values, what, advice))


def _checked(values: object, what: str, advice: str) -> Iterable[Any]:
    values = _on_host(values)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{what} must be a list, not {values!r:.40}. {advice}")
    return sorted(values, key=str) if isinstance(values, Set) else values


def _on_host(value: object) -> object:
    """An array, of JAX or NumPy, as Python's lists and numbers."""
    return value.tolist() if isinstance(value, jax.Array | np.ndarray) else value
