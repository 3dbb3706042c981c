"""Public logs, and the ways in which they are cut into what is trained on and what is predicted."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

import jaxfluid as jf

DAY = 86_400


class Events(NamedTuple):
    """By user, then by time."""

    users: np.ndarray
    items: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, log: jf.tdm.Log, seed: int) -> "Events":
        """With the items' ids and each second's events shuffled, as both can give answers away."""
        random = np.random.default_rng(seed)
        users = np.repeat(np.arange(len(log.users)), np.diff(log.offsets))
        times = (
            np.arange(len(users)) if log.times is None else log.times.astype("M8[s]").astype(int)
        )
        items = random.permutation(len(log.items))[log.events]
        return cls(users, items, times).where(np.lexsort((random.random(len(users)), times, users)))

    def where(self, keep: np.ndarray) -> "Events":
        return Events(*(column[keep] for column in self))

    def without_last(self) -> "Events":
        return self.where(np.append(self.users[1:] == self.users[:-1], False))

    def by_user(self) -> dict[int, np.ndarray]:
        users, starts = np.unique(self.users, return_index=True)
        return dict(zip(users.tolist(), np.split(self.items, starts[1:]), strict=True))

    def log(self, timed: bool = True) -> jf.tdm.Log:
        table = pa.table({"user": self.users, "item": self.items, "time": self.times})
        return jf.tdm.read_log(table, time_column="time" if timed else False)


class Split(NamedTuple):
    train: Events
    histories: list[np.ndarray]
    targets: list[np.ndarray]
    n_items: int
    exclude_seen: bool


def last_item(events: Events, train: Events) -> Split:
    """The last item of each user, given all their earlier ones."""
    whole = [items for items in events.by_user().values() if len(items) > 1]
    return Split(
        train, [h[:-1] for h in whole], [h[-1:] for h in whole], events.items.max() + 1, True
    )


def each_event(events: Events, since: float) -> Split:
    """Every fifth event from `since` on, given its user's earlier ones. Training stops there."""
    starts = np.searchsorted(events.users, events.users)
    places = np.flatnonzero((events.times >= since) & (starts < np.arange(len(starts))))[::5]
    histories = [events.items[starts[at] : at] for at in places]
    train = events.where(events.times < since)
    return Split(train, histories, list(events.items[places, None]), events.items.max() + 1, True)


def all_later(events: Events, since: float, exclude_seen: bool) -> Split:
    """All the items of each user from `since` on, given those before."""
    train = events.where(events.times < since)
    before, after = train.by_user(), events.where(events.times >= since).by_user()
    users = [user for user in after if user in before]
    targets = [np.unique(after[user]) for user in users]
    return Split(train, [before[u] for u in users], targets, events.items.max() + 1, exclude_seen)


def recalls(found: np.ndarray | list[list[int]], split: Split) -> np.ndarray:
    """For each history, its hits over the lesser of 10 and its targets."""
    pairs = zip(found, split.targets, strict=True)
    return np.array([len(set(row) & set(want)) / min(10, len(want)) for row, want in pairs])
