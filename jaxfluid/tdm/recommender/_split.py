"""The validation split, on which a fit chooses its epochs and its tree."""

import dataclasses
from typing import Any

import numpy as np

from jaxfluid.tdm.recommender._events import Histories, queries
from jaxfluid.tdm.recommender._model import Network
from jaxfluid.tdm.recommender._retrieve import Fitted, block_size

K = 10
_MOST_USERS = 10_000  # recall then has a standard error of 0.005 at most
_ENOUGH_ANSWERS = 1_000  # fewer users than this give several events each
_LONGEST = 512  # of a validated history, since each answer has a copy of its own


@dataclasses.dataclass(frozen=True)
class Split:
    """Training histories, and held-out items with the history before each."""

    train: Histories
    validated: Histories
    answers: np.ndarray
    exclude_seen: bool

    @classmethod
    def of(cls, histories: Histories, seed: int) -> "Split":
        able = np.flatnonzero(histories.lengths > 2)
        users = np.sort(np.random.default_rng(seed).permutation(able)[:_MOST_USERS])
        most = max(_ENOUGH_ANSWERS // max(len(users), 1), 1)
        kept = histories.lengths
        kept[users] -= np.clip(kept[users] // 10, 1, most)
        trains = histories.depths < np.repeat(kept, histories.lengths)
        held = np.flatnonzero(~trains)
        validated = histories.spans(held - np.minimum(histories.depths[held], _LONGEST), held)
        answers = histories.items[held]
        # Where users mostly return to their items, excluding those would measure little but noise.
        exclude_seen = 2 * validated.count_holding(answers) < len(answers)
        return cls(histories.where(trains), validated, answers, exclude_seen)

    def batches(self, network: Network) -> list[tuple[np.ndarray, ...]]:
        size = block_size(network, network.settings.beam)
        blocks = queries(self.validated, network.settings.history, size, self.exclude_seen)
        counts = ((block, len(np.unique(block.users))) for block in blocks)
        return [(b.recent[:n], b.seen[:n], self.answers[b.users[:n]]) for b, n in counts]

    def recall(self, fitted: Fitted) -> float:
        beam = fitted.network.settings.beam
        found, _ = fitted.search(self.validated, K, beam, self.exclude_seen)
        return float(recall_and_ndcg(found, self.answers)[0])


def recall_and_ndcg(found: Any, answers: Any) -> tuple[Any, Any]:
    """Of items `[U, k]`, in NumPy or JAX. An answer of -1, an item that is not known, is a miss."""
    hits = (found == answers[:, None]) & (found >= 0)
    gains = hits / np.log2(np.arange(2, found.shape[1] + 2))[None]
    return hits.sum(1).mean(), gains.sum(1).mean()
