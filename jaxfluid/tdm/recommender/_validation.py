"""The events that a fit holds out, to choose its epochs and its tree and to train its ranker."""

import dataclasses

import numpy as np

from jaxfluid.tdm.recommender._histories import Histories

_MOST_ANSWERS = 20_000
_AHEAD = 4  # baskets


@dataclasses.dataclass(frozen=True)
class ValidationSplit:
    """`held` has the places of the events of `likes` that are not in `train`, in rising order."""

    likes: Histories
    train: Histories
    held: np.ndarray

    @classmethod
    def of(cls, likes: Histories, seed: int) -> "ValidationSplit":
        """Holds out the last item of some users or, if they are few, up to the last tenth."""
        able = np.flatnonzero(likes.lengths > 2)
        users = np.random.default_rng(seed).permutation(able)[:_MOST_ANSWERS]
        kept = likes.lengths
        kept[users] -= np.clip(kept[users] // 10, 1, _MOST_ANSWERS // max(len(users), 1))
        # With the rest of its basket, which would give it away, unless that is most of the history.
        whole = likes.baskets[likes.offsets[users] + kept[users]] - likes.offsets[users]
        kept[users] = np.where(2 * whole >= kept[users], np.maximum(whole, 2), kept[users])
        trains = likes.depths < np.repeat(kept, likes.lengths)
        return cls(likes, likes.where(trains), np.flatnonzero(~trains))

    def events(self, count: int, read: int) -> tuple[Histories, np.ndarray]:
        """For up to `count` held-out events, the `read` events before each, and its item."""
        held = self.held[:: -(-len(self.held) // count)]
        return self._before(held, read), self.likes.items[held]

    def baskets(self, read: int) -> tuple[Histories, Histories]:
        """Like `events`, but a history's answers are its user's next few baskets, weighted."""
        likes, held = self.likes, self.held
        starts = np.flatnonzero(np.diff(likes.baskets[held], prepend=-1))
        owners = likes.owners[held[starts]]
        last = np.minimum(np.arange(len(starts)) + _AHEAD, np.searchsorted(owners, owners, "right"))
        bounds = np.append(starts, len(held))
        places = Histories(bounds, np.arange(len(held))).spans(starts, bounds[last])
        ahead = np.searchsorted(starts, places.items, "right") - 1 - places.owners
        answers = likes.take(places.offsets, held[places.items])
        weights = answers.every_weight * 0.5**ahead
        return self._before(held[starts], read), dataclasses.replace(answers, weights=weights)

    def _before(self, events: np.ndarray, count: int) -> Histories:
        bare = Histories(self.likes.offsets, self.likes.items)
        return bare.spans(events - np.minimum(bare.depths[events], count), events)
