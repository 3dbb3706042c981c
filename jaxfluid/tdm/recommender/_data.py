"""A log as the recommender holds it: histories of item numbers, and the catalog of items' ids."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from numbers import Integral
from typing import NamedTuple

import jax
import numpy as np

from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.tdm.log import Log

Id = str | int

_MOST_SEEN = 2**18  # items in a block's histories, padding included
_IDS = "Put even a single id in one, as in ['a17']."
_HISTORIES = "Histories are lists of ids within a list, as in [['a17', 'b4'], ['c9']]."


@dataclasses.dataclass(frozen=True, eq=False)
class Histories:
    """History `u` is `items[offsets[u]:offsets[u + 1]]`, item numbers with the oldest first."""

    offsets: np.ndarray
    items: np.ndarray

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> "Histories":
        items = np.fromiter(itertools.chain.from_iterable(lists), np.int32)
        return cls(np.cumsum([0, *map(len, lists)]), items)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def depths(self) -> np.ndarray:
        """For each event, how many precede it in its history."""
        return np.arange(len(self.items)) - np.repeat(self.offsets[:-1], self.lengths)

    @property
    def owners(self) -> np.ndarray:
        """For each event, the number of its history."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def select(self, users: np.ndarray) -> "Histories":
        return self.spans(self.offsets[users], self.offsets[users + 1])

    def spans(self, starts: np.ndarray, ends: np.ndarray) -> "Histories":
        """A history for each range of `items`."""
        offsets = np.append(0, np.cumsum(ends - starts))
        shifts = np.repeat(starts - offsets[:-1], ends - starts)
        return Histories(offsets, self.items[np.arange(offsets[-1]) + shifts])

    def where(self, keep: np.ndarray) -> "Histories":
        """The same users with only the events that `keep` marks."""
        return Histories(np.append(0, np.cumsum(keep))[self.offsets], self.items[keep])

    def split_last(self, users: np.ndarray) -> tuple["Histories", np.ndarray]:
        """All the histories, without the last event of `users`; and the items of those events."""
        keep = np.ones(len(self.items), bool)
        keep[self.offsets[users + 1] - 1] = False
        return self.where(keep), self.items[self.offsets[users + 1] - 1]

    def without_last(self) -> "Histories":
        """Without the events that an evaluation predicts."""
        return self.split_last(np.flatnonzero(self.lengths > 1))[0]

    def count_holding(self, items: np.ndarray) -> int:
        """How many histories `u` hold `items[u]`."""
        same = self.where(self.items == np.repeat(items, self.lengths))
        return int(np.count_nonzero(same.lengths))

    def latest(self, count: int) -> np.ndarray:
        """The last `count` items of each history, `[U, count]`, with -1 before its start."""
        places = self.offsets[1:, None] - np.arange(count, 0, -1)
        if not len(self.items):
            return np.full(places.shape, -1, np.int32)
        return np.where(places >= self.offsets[:-1, None], self.items.take(places, mode="clip"), -1)


def training_rows(
    histories: Histories, window: int, targets: int, seed: int
) -> tuple[np.ndarray, ...]:
    """Training rows: all histories end to end, cut into runs of `targets` events.

    Returns `items` `[R, window + targets]`, each run with the `window` events before it, and
    `depths` `[R, targets]`, how many of the events before a target are its user's own. Neighbouring
    targets share most of their histories, so an event is looked up twice and not `window` times.
    """
    users = np.random.default_rng(seed).permutation(np.flatnonzero(histories.lengths > 1))
    stream = histories.select(users)
    spare = -len(stream.items) % targets
    items = np.pad(stream.items, (window, spare), mode="edge")
    rows = np.lib.stride_tricks.sliding_window_view(items, window + targets)[::targets]
    return rows, np.pad(stream.depths, (0, spare)).astype(np.int32).reshape(-1, targets)


class QueryBlock(NamedTuple):
    """A block of histories to search for. The last block of a width repeats users to fill up.

    Attributes:
        users: `[B]`, their places among all the histories.
        recent: `[B, window]`, as from `Histories.latest`.
        seen: `[B, m]`, all their items in rising order, after a padding of -1.
    """

    users: np.ndarray
    recent: np.ndarray
    seen: np.ndarray


def query_blocks(
    histories: Histories, window: int, block: int, exclude_seen: bool
) -> Iterator[QueryBlock]:
    """Blocks of few distinct shapes, since each is compiled. Empty histories are left out."""
    lengths = histories.lengths
    # 32 wide, then 512, 8192 and so on
    classes = np.ceil(np.log2(np.maximum(lengths * exclude_seen, 32) / 32) / 4).astype(int)
    for kind in np.unique(classes[lengths > 0]):
        members = np.flatnonzero((classes == kind) & (lengths > 0))
        width = 32 * 16 ** int(kind)
        size = 1 if len(members) <= 4 else min(block, max(_MOST_SEEN // width, 1))
        for start in range(0, len(members), size):
            users = np.resize(members[start : start + size], size)
            chosen = histories.select(users)
            seen = np.sort(chosen.latest(width)) if exclude_seen else np.full((size, 1), -1)
            yield QueryBlock(users, chosen.latest(window), seen)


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

    def of_lists(self, histories: Iterable[Iterable[Id]]) -> Histories:
        """Lists of ids in our numbers. Unknown items are skipped, with one warning."""
        given = _listed(histories, "histories", _HISTORIES)
        lists = [_as_ids(history, "A history", _HISTORIES) for history in given]
        unknown = dict.fromkeys(i for ids in lists for i in ids if i not in self.numbers)
        if unknown:
            warnings.warn(
                f"Skipped {len(unknown):,} unknown item(s) in the histories: {first_few(unknown)}. "
                "Ids are compared as text. Use add_items for new ones.",
                JaxfluidWarning,
                stacklevel=4,
            )
        return Histories.of([[self.numbers[i] for i in ids if i not in unknown] for ids in lists])

    def numbers_of(self, items: Iterable[Id], what: str) -> list[int]:
        """The numbers of `items`, which must all be known."""
        ids = _as_ids(items, what)
        if unknown := [item for item in ids if item not in self.numbers]:
            raise ArgumentError(
                f"{what} names {first_few(unknown)}, which the model does not have."
            )
        return [self.numbers[item] for item in ids]

    def with_items(self, similar: Mapping[Id, Iterable[Id]]) -> tuple["Catalog", list[list[int]]]:
        """A catalog that also has the keys of `similar`, and the numbers of the items like each."""
        if not isinstance(similar, Mapping):
            raise ArgumentTypeError(
                "A new item has no events to learn from, so name known items that are like it: "
                "add_items({'new': ['a17', 'b4']})."
            )
        new = _as_ids(list(similar), "similar")
        if known := [item for item in new if item in self.numbers]:
            raise ArgumentError(f"The model already has {first_few(known)}. Add only new items.")
        if len(set(new)) < len(new):
            raise ArgumentError("Two of the new ids are the same text. Give each once.")
        lists = [self.numbers_of(items, f"similar[{key!r}]") for key, items in similar.items()]
        if empty := [item for item, numbers in zip(new, lists, strict=True) if not numbers]:
            raise ArgumentError(f"Name at least one similar item for {first_few(empty)}.")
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
    catalog = Catalog(tuple(log.items[i] for i in old), counts[old])
    return catalog, Histories(histories.offsets, new[histories.items])


def first_few(ids: Iterable[str]) -> str:
    """The first three, for a message."""
    first = list(itertools.islice(ids, 4))
    return ", ".join(map(repr, first[:3])) + ", ..." * (len(first) > 3)


def _as_ids(items: object, what: str, advice: str = _IDS) -> list[str]:
    """Ids as text. A whole number stands for its digits."""
    ids = [_on_host(item) for item in _listed(items, what, advice)]
    for item in ids:
        if not isinstance(item, str | Integral) or isinstance(item, bool):
            raise ArgumentTypeError(f"{what} holds {item!r}, but an id is text or a whole number.")
    return list(map(str, ids))


def _listed(values: object, what: str, advice: str) -> list[object]:
    values = _on_host(values)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{what} must be a list, not {values!r:.40}. {advice}")
    return sorted(values, key=str) if isinstance(values, Set) else list(values)


def _on_host(value: object) -> object:
    """An array, of JAX or NumPy, as Python's lists and numbers."""
    return value.tolist() if isinstance(value, jax.Array | np.ndarray) else value
