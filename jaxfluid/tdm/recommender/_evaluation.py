"""Held-out items, to validate a fit or evaluate a model, and how well they are found."""

import dataclasses
from typing import TypeVar

import jax
import numpy as np

from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.log import Log
from jaxfluid.tdm.recommender._data import Catalog, Histories, first_few, query_blocks
from jaxfluid.tdm.recommender._network import Network
from jaxfluid.tdm.recommender._retriever import Retriever, block_size

K = 10
_MOST_USERS = 10_000  # recall then has a standard error of 0.005 at most
_ENOUGH_ANSWERS = 1_000  # fewer users than this give several events each
_LONGEST = 512  # of a validated history, since each answer has a copy of its own

_Array = TypeVar("_Array", np.ndarray, jax.Array)


@dataclasses.dataclass(frozen=True)
class Quality:
    """How one way of ranking did in an `Evaluation`.

    Attributes:
        recall: The share of users whose last item is among the first k.
        ndcg: The same, with a hit at rank r (from 1) counted as `1 / log2(r + 1)`.
        nodes_scored: How many nodes are scored for each query.
        queries_per_s: The speed, without the time to compile.
    """

    recall: float
    ndcg: float
    nodes_scored: int
    queries_per_s: float


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """How well the last item of each of `n_users` users was found in `k` of `n_items` items.

    It prints as a table.

    Attributes:
        beam: What `recommend` gives.
        brute_force: The same model, scoring every item.
        popularity: The items with the most events.
        n_left_out: The users who do not count, because the model was trained on their last event.
    """

    k: int
    n_users: int
    n_items: int
    beam: Quality
    brute_force: Quality
    popularity: Quality
    n_left_out: int = 0

    def __repr__(self) -> str:
        rows = [["", f"Recall@{self.k}", f"NDCG@{self.k}", "nodes scored", "queries/s"]]
        for name, row in [
            ("beam search", self.beam),
            ("brute force", self.brute_force),
            ("popularity", self.popularity),
        ]:
            costs = f"{row.nodes_scored:,}", f"{row.queries_per_s:,.0f}"
            rows.append([name, f"{row.recall:.4f}", f"{row.ndcg:.4f}", *costs])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows)
        title = f"The last item of {self.n_users:,} users, among {self.n_items:,} items:"
        note = f"Left out {self.n_left_out:,} users whose last event the model was trained on."
        return "\n".join([title, *lines] + [note] * bool(self.n_left_out))


def recall_and_ndcg(found: _Array, answers: _Array) -> tuple[_Array, _Array]:
    """Of items `[U, k]`, in NumPy or JAX. An answer of -1, an item that is not known, is a miss."""
    hits = (found == answers[:, None]) & (found >= 0)
    gains = hits / np.log2(np.arange(2, found.shape[1] + 2))[None]
    return hits.sum(1).mean(), gains.sum(1).mean()


def hold_out_last_items(catalog: Catalog, log: Log) -> tuple[Histories, np.ndarray]:
    """The known items before each user's last, and that item: -1 if it is unknown."""
    histories = catalog.of_log(log)
    users = np.flatnonzero(histories.lengths > 1)
    if not len(users):
        raise ArgumentError("No user in the log has two events, so none can be held out.")
    before, answers = histories.select(users).split_last(np.arange(len(users)))
    if (answers < 0).all():
        last = log.items[log.events[log.offsets[users[0] + 1] - 1]]
        raise ArgumentError(
            f"The model knows none of the last items, such as {last!r}; its own are like "
            f"{first_few(catalog.ids)}. Check the log's item column."
        )
    return before.where(before.items >= 0), answers


@dataclasses.dataclass(frozen=True)
class ValidationSplit:
    """Training histories, and held-out items on which a fit chooses its epochs and its tree."""

    train: Histories
    validated: Histories  # the history before each answer
    answers: np.ndarray
    exclude_seen: bool

    @classmethod
    def of(cls, histories: Histories, seed: int) -> "ValidationSplit":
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
        blocks = query_blocks(self.validated, network.settings.history, size, self.exclude_seen)
        counts = ((block, len(np.unique(block.users))) for block in blocks)
        return [(b.recent[:n], b.seen[:n], self.answers[b.users[:n]]) for b, n in counts]

    def recall(self, retriever: Retriever) -> float:
        beam = retriever.network.settings.beam
        found, _ = retriever.search(self.validated, K, beam, self.exclude_seen)
        return float(recall_and_ndcg(found, self.answers)[0])
