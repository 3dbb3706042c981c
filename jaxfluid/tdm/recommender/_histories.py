"""A log as the recommender holds it: histories of item numbers, with their times and weights."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.log import Log, Weights

_DAY = 86_400


@dataclasses.dataclass(frozen=True, eq=False)
class Histories:
    """History `u` is `items[offsets[u]:offsets[u + 1]]`, item numbers with the oldest first.

    Attributes:
        times: Each event's, in seconds if the log has dates.
        weights: Each event's. One that is not above 0 was seen, but is no like.
    """

    offsets: np.ndarray
    items: np.ndarray
    times: np.ndarray | None = None
    weights: np.ndarray | None = None

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> "Histories":
        items = np.fromiter(itertools.chain.from_iterable(lists), np.int32)
        return cls(np.cumsum([0, *map(len, lists)]), items)

    @classmethod
    def of_log(
        cls, log: Log, weights: Weights | None, keep: np.ndarray | None = None
    ) -> "Histories":
        """In the log's own item numbers, with only the events that `keep` marks if it is given."""
        times = log.times
        if times is not None:
            is_date = times.dtype.kind == "M"
            times = times.astype(np.int64) / 1e6 if is_date else times.astype(np.float64)
        if weights is not None and log.types is None:
            raise ArgumentError(
                f"{log} has no column of event types or ratings for the weights to apply to. Name "
                "it with event_column (--event-column)."
            )
        each = None if weights is None or log.types is None else log.types.weighed(weights)
        whole = cls(log.offsets, log.events, times, each)
        return whole if keep is None else whole.where(keep)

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

    @property
    def user_items(self) -> np.ndarray:
        """For each event, one number for its history and its item."""
        return (self.owners << 32) + self.items

    @property
    def repeats(self) -> np.ndarray:
        """For each event, whether its item came earlier in its history."""
        repeats = np.ones(len(self.items), bool)
        repeats[np.unique(self.user_items, return_index=True)[1]] = False
        return repeats

    @property
    def every_weight(self) -> np.ndarray:
        return np.ones(len(self.items), np.float32) if self.weights is None else self.weights

    @property
    def baskets(self) -> np.ndarray:
        """For each event, the place of the first that its user has at the same moment.

        Whole days are no moments: the order of a day's events may well be their real one.
        """
        places = np.arange(len(self.items))
        if self.times is None or not (np.diff(self.times) % _DAY).any():
            return places
        starts = (self.depths == 0) | (np.diff(self.times, prepend=np.nan) != 0)
        return np.maximum.accumulate(np.where(starts, places, 0))

    @property
    def is_like(self) -> np.ndarray:
        """For each event, whether it has a weight that no later, negative one takes back."""
        weights = self.every_weight
        if not (negative := weights < 0).any():
            return weights > 0
        _, pairs = np.unique(self.user_items, return_inverse=True)
        last = np.zeros(len(pairs), np.int64)
        np.maximum.at(last, pairs[negative], np.flatnonzero(negative))
        return (weights > 0) & (np.arange(len(pairs)) >= last[pairs])

    def likes(self) -> "Histories":
        return self if self.weights is None else self.where(self.is_like)

    def renumbered(self, numbers: np.ndarray) -> "Histories":
        return dataclasses.replace(self, items=numbers.astype(np.int32)[self.items])

    def take(self, offsets: np.ndarray, events: np.ndarray) -> "Histories":
        times, weights = (None if x is None else x[events] for x in (self.times, self.weights))
        return Histories(offsets, self.items[events], times, weights)

    def select(self, users: np.ndarray) -> "Histories":
        return self.spans(self.offsets[users], self.offsets[users + 1])

    def spans(self, starts: np.ndarray, ends: np.ndarray) -> "Histories":
        """A history for each range of `items`."""
        offsets = np.append(0, np.cumsum(ends - starts))
        shifts = np.repeat(starts - offsets[:-1], ends - starts)
        return self.take(offsets, np.arange(offsets[-1]) + shifts)

    def where(self, keep: np.ndarray) -> "Histories":
        """The same users with only the events that `keep` marks."""
        return self.take(np.append(0, np.cumsum(keep))[self.offsets], keep)

    def first(self, counts: np.ndarray) -> "Histories":
        """The first `counts[u]` events of each history `u`."""
        return self.spans(self.offsets[:-1], self.offsets[:-1] + counts)

    def split_last(self, users: np.ndarray) -> tuple["Histories", np.ndarray]:
        """All the histories, without the last event of `users`; and the items of those events."""
        keep = np.ones(len(self.items), bool)
        keep[self.offsets[users + 1] - 1] = False
        return self.where(keep), self.items[self.offsets[users + 1] - 1]

    def last_likes(self) -> tuple[np.ndarray, np.ndarray]:
        """The users with two likes, and how many events precede the last of them."""
        likes = np.flatnonzero(self.is_like)
        ends = np.searchsorted(likes, self.offsets)
        users = np.flatnonzero(np.diff(ends) > 1)
        return users, likes[ends[users + 1] - 1] - self.offsets[users]

    def without_last(self) -> "Histories":
        """Without the events that an evaluation predicts, and any after them."""
        counts, (users, before) = self.lengths, self.last_likes()
        counts[users] = before
        return self.first(counts)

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

    Neighbouring targets share most of their histories, so an event is looked up twice and not
    `window` times.

    Returns:
        `items` `[R, window + targets]`, each run with the `window` events before it; their
        `weights`; `depths` `[R, targets]`, how many of the events before a target are its user's
        own; and, if any events happen at once, the `baskets` of `items`.
    """
    users = np.random.default_rng(seed).permutation(np.flatnonzero(histories.lengths > 1))
    stream = histories.select(users)
    spare = -len(stream.items) % targets

    def runs(values: np.ndarray, mode: Literal["edge", "constant"]) -> np.ndarray:
        padded = np.pad(values, (window, spare), mode)
        return np.lib.stride_tricks.sliding_window_view(padded, window + targets)[::targets]

    depths = np.pad(stream.depths, (0, spare)).astype(np.int32).reshape(-1, targets)
    rows = runs(stream.items, "edge"), runs(stream.every_weight, "constant"), depths
    baskets = stream.baskets.astype(np.int32)
    return rows if np.diff(baskets).all() else (*rows, runs(baskets, "edge"))
