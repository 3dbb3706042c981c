"""A click log in memory."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Which items each user touched, oldest first. `read_log` makes one.

    Attributes:
        users: `U` ids, as typed, in order of first appearance.
        items: `N` ids, as typed, in order of first appearance.
        offsets: int64 `[U + 1]`. User `u`'s events are `events[offsets[u]:offsets[u + 1]]`.
        events: int32 indices into `items`; each user's in time order, ties in file order.
    """

    users: Sequence[str]
    items: Sequence[str]
    offsets: np.ndarray
    events: np.ndarray

    def histories(self) -> list[list[str]]:
        """Each user's item ids, in the order of `users`."""
        ids = np.asarray(self.items, object)[self.events].tolist()
        return [ids[start:end] for start, end in itertools.pairwise(self.offsets.tolist())]

    def __repr__(self) -> str:
        return (
            f"Log({len(self.users):,} users, {len(self.items):,} items, "
            f"{len(self.events):,} events)"
        )
