"""The items' ids and popularity: everything about a log that is not in the weights."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.tdm.log import Log
from jaxfluid.tdm.recommender._events import Histories

_IDS = "Put even a single id in one, as in ['a17']."
_HISTORIES = "Histories are lists of ids within a list, as in [['a17', 'b4'], ['c9']]."


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    """Item `i` has the id `ids[i]`, and had `counts[i]` events."""

    ids: tuple[str, ...]
    counts: np.ndarray

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return {item: number for number, item in enumerate(self.ids)}

    @functools.cached_property
    def by_popularity(self) -> list[int]:
        return np.argsort(-self.counts, kind="stable").tolist()

    @functools.cached_property
    def log_shares(self) -> np.ndarray:
        return np.log((self.counts + 1) / (self.counts.sum() + len(self.ids)))

    def of_log(self, log: Log) -> Histories:
        """The log's histories in our numbers, with -1 for an unknown item."""
        numbers = np.array([self.numbers.get(item, -1) for item in log.items], np.int32)
        return Histories(log.offsets, numbers[log.events])

    def of_lists(self, histories: Iterable[Iterable[Any]]) -> Histories:
        """Lists of ids in our numbers. Unknown items are skipped, with one warning."""
        given = _listed(histories, "histories", _HISTORIES)
        lists = [as_ids(history, "A history", _HISTORIES) for history in given]
        unknown = dict.fromkeys(i for ids in lists for i in ids if i not in self.numbers)
        if unknown:
            warnings.warn(
                f"Skipped {len(unknown):,} unknown item(s) in the histories: {some(unknown)}. "
                "Ids are compared as text. Use add_items for new ones.",
                JaxfluidWarning,
                stacklevel=4,
            )
        return Histories.of([[self.numbers[i] for i in ids if i not in unknown] for ids in lists])

    def numbers_of(self, items: Any, what: str) -> list[int]:
        """The numbers of `items`, which must all be known."""
        ids = as_ids(items, what)
        if unknown := [item for item in ids if item not in self.numbers]:
            raise ArgumentError(f"{what} names {some(unknown)}, which the model does not have.")
        return [self.numbers[item] for item in ids]

    def with_items(self, similar: Any) -> tuple["Catalog", list[list[int]]]:
        """A catalog that also has the keys of `similar`, and the numbers of the items like each."""
        if not isinstance(similar, Mapping):
            raise ArgumentTypeError(
                "A new item has no events to learn from, so name known items that are like it: "
                "add_items({'new': ['a17', 'b4']})."
            )
        new = as_ids(list(similar), "similar")
        if known := [item for item in new if item in self.numbers]:
            raise ArgumentError(f"The model already has {some(known)}. Add only new items.")
        if len(set(new)) < len(new):
            raise ArgumentError("Two of the new ids are the same text. Give each once.")
        lists = [self.numbers_of(items, f"similar[{key!r}]") for key, items in similar.items()]
        if empty := [item for item, numbers in zip(new, lists, strict=True) if not numbers]:
            raise ArgumentError(f"Name at least one similar item for {some(empty)}.")
        return Catalog((*self.ids, *new), np.pad(self.counts, (0, len(new)))), lists

    def without_items(self, numbers: Sequence[int]) -> "Catalog":
        stay = np.delete(np.arange(len(self.ids)), numbers)
        return Catalog(tuple(self.ids[i] for i in stay), self.counts[stay])

    def fill(
        self, items: np.ndarray, scores: np.ndarray, histories: Histories, exclude_seen: bool
    ) -> None:
        """Puts popular items into the empty slots of `items` (`[U, k]`), which come last."""
        for user in np.flatnonzero(items[:, -1] < 0):
            found = items[user][items[user] >= 0].tolist()
            seen = histories.items[histories.offsets[user] : histories.offsets[user + 1]]
            taken = {*found, *(seen.tolist() if exclude_seen else ())}
            free = (item for item in self.by_popularity if item not in taken)
            extra = list(itertools.islice(free, items.shape[1] - len(found)))
            slots = slice(len(found), len(found) + len(extra))
            lowest = scores[user, len(found) - 1] if found else 0
            items[user, slots], scores[user, slots] = extra, lowest + self.log_shares[extra]


def renumbered(log: Log, histories: Histories, seed: int) -> tuple[Catalog, Histories]:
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
    catalog = Catalog(tuple(log.items[i] for i in old), counts[old])
    return catalog, Histories(histories.offsets, new[histories.items])


def as_ids(items: Any, what: str, advice: str = _IDS) -> list[str]:
    """Ids as text. A whole number stands for its digits."""
    ids = [_on_host(item) for item in _listed(items, what, advice)]
    for item in ids:
        if not isinstance(item, str | Integral) or isinstance(item, bool):
            raise ArgumentTypeError(f"{what} holds {item!r}, but an id is text or a whole number.")
    return list(map(str, ids))


def some(ids: Iterable[str]) -> str:
    first = list(itertools.islice(ids, 4))
    return ", ".join(map(repr, first[:3])) + ", ..." * (len(first) > 3)


def _on_host(value: Any) -> Any:
    """An array, of JAX or NumPy, as Python's lists and numbers."""
    return value.tolist() if isinstance(value, jax.Array | np.ndarray) else value


def _listed(values: Any, what: str, advice: str) -> Sequence[Any]:
    values = _on_host(values)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{what} must be a list, not {values!r:.40}. {advice}")
    return sorted(values, key=str) if isinstance(values, Set) else list(values)
