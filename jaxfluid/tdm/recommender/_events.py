"""Histories as arrays: held out, packed for training, and padded for searching."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_MOST_SEEN = 2**18  # items in a block's histories, padding included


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


def packed(histories: Histories, window: int, targets: int, seed: int) -> tuple[np.ndarray, ...]:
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


class Queries(NamedTuple):
    """A block of histories to search for. The last block of a width repeats users to fill up.

    Attributes:
        users: `[B]`, their places among all the histories.
        recent: `[B, window]`, as from `Histories.latest`.
        seen: `[B, m]`, all their items in rising order, after a padding of -1.
    """

    users: np.ndarray
    recent: np.ndarray
    seen: np.ndarray


def queries(histories: Histories, window: int, block: int, exclude_seen: bool) -> Iterator[Queries]:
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
            yield Queries(users, chosen.latest(window), seen)
