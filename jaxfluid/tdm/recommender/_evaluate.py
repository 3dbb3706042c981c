"""Recall and NDCG of held-out items."""

import dataclasses
import time
import warnings
from collections.abc import Callable

import numpy as np

from jaxfluid.errors import JaxfluidWarning
from jaxfluid.tdm.recommender._events import Histories


@dataclasses.dataclass(frozen=True)
class Quality:
    """How one way of ranking did. Its speed leaves compilation out."""

    recall: float
    ndcg: float
    nodes_scored: int
    queries_per_s: float


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Recall@k and NDCG@k of the last item of each of `users` users, among `items` items.

    Attributes:
        beam: what `recommend` gives.
        brute_force: the same model, scoring every item.
        popularity: the items with the most events.
    """

    k: int
    users: int
    items: int
    beam: Quality
    brute_force: Quality
    popularity: Quality


def measure(
    rank: Callable[[Histories], np.ndarray], histories: Histories, answers: np.ndarray, scored: int
) -> Quality:
    """`rank` gives items `[U, k]`. An answer of -1, an item that is not known, is a miss."""
    rank(histories.select(_each_length(histories)))
    start = time.perf_counter()
    found = rank(histories)
    seconds = time.perf_counter() - start
    hits = (found == answers[:, None]) & (found >= 0)
    gains = hits / np.log2(np.arange(2, found.shape[1] + 2))
    return Quality(
        float(hits.sum(1).mean()), float(gains.sum(1).mean()), scored, len(answers) / seconds
    )


def warn_of_repeats(histories: Histories, answers: np.ndarray) -> None:
    """Where seen items are excluded, an answer that repeats one can only be a miss."""
    if (share := histories.count_holding(answers) / len(answers)) >= 0.1:
        warnings.warn(
            f"{share:.0%} of the last items are in their user's history too, and count as misses "
            "because seen items are excluded. To allow them, pass exclude_seen=False "
            "(--include-seen).",
            JaxfluidWarning,
            stacklevel=3,
        )


def _each_length(histories: Histories) -> np.ndarray:
    """A few users for every power of two in length, enough to compile every shape of block."""
    sizes = np.ceil(np.log2(np.maximum(histories.lengths, 1)))
    return np.concatenate([np.flatnonzero(sizes == size)[:5] for size in np.unique(sizes)])
