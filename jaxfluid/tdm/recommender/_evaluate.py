"""Recall and NDCG of held-out items."""

import dataclasses
import time
import warnings
from collections.abc import Iterator

import numpy as np

from jaxfluid.errors import ArgumentError, JaxfluidWarning
from jaxfluid.tdm.log import Log
from jaxfluid.tdm.recommender._catalog import some
from jaxfluid.tdm.recommender._digests import log_digests
from jaxfluid.tdm.recommender._events import Histories
from jaxfluid.tdm.recommender._parts import Parts
from jaxfluid.tdm.recommender._split import recall_and_ndcg
from jaxfluid.tdm.recommender._trained import TrainedLog


@dataclasses.dataclass(frozen=True)
class Quality:
    """How one way of ranking did in an `Evaluation`.

    Attributes:
        recall: the share of users whose last item is among the first k.
        ndcg: the same, with a hit at rank r (from 1) counted as `1 / log2(r + 1)`.
        nodes_scored: for each query.
        queries_per_s: without the time to compile.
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
        beam: what `recommend` gives.
        brute_force: the same model, scoring every item.
        popularity: the items with the most events.
        n_left_out: the users who do not count, because the model was trained on their last event.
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


def evaluate(
    parts: Parts, log: Log, k: int, beam: int, exclude_seen: bool, fitted_to: Log | None
) -> Evaluation:
    histories, answers = _questions(parts, log)
    trained = np.zeros(len(answers), bool)
    for seen in (*parts.trained_on, *_recovered(parts, fitted_to or log)):
        trained |= seen.holds_last(log)
    if trained.all():
        raise ArgumentError(
            "The model was trained on these last items, so its recall here would be too high. Fit "
            "with hold_out_last=True (--hold-out-last), or evaluate on later events."
        )
    histories, answers = histories.select(np.flatnonzero(~trained)), answers[~trained]
    if exclude_seen and (share := histories.count_holding(answers) / len(answers)) >= 0.1:
        _warn(
            f"{share:.0%} of the last items are in their user's history too, and count as misses "
            "because seen items are excluded. To allow them, pass exclude_seen=False "
            "(--include-seen)."
        )

    def measure(width: int | None, nodes_scored: int) -> Quality:
        parts.ranked(histories.select(_each_length(histories)), k, width, exclude_seen)
        start = time.perf_counter()
        found, _ = parts.ranked(histories, k, width, exclude_seen)
        speed = len(answers) / (time.perf_counter() - start)
        recall, ndcg = recall_and_ndcg(found, answers)
        return Quality(float(recall), float(ndcg), nodes_scored, speed)

    n_items = len(parts.catalog.ids)
    return Evaluation(
        k,
        len(answers),
        n_items,
        beam=measure(beam, parts.fitted.nodes_scored(beam)),
        brute_force=measure(n_items, n_items),
        popularity=measure(None, 0),
        n_left_out=int(trained.sum()),
    )


def _recovered(parts: Parts, log: Log) -> list[TrainedLog]:
    """The parts of `log` that a format 1 model was trained on, going by its counts and digest."""
    if parts.unrecorded is None:
        return []
    counts, digest = parts.catalog.counts, parts.unrecorded.digest
    numbers = np.array([parts.catalog.numbers.get(item, -1) for item in log.items])
    numbers[counts[numbers] == 0] = -1  # added after the fit
    fit = digested = None
    for histories in _beginnings(Histories(log.offsets, log.events), numbers >= 0, counts.sum()):
        found = np.bincount(numbers[histories.items] + 1, minlength=len(counts) + 1)[1:]
        if fit is None and np.array_equal(found, counts):
            fit = histories
        if digest is not None and digest in log_digests(log, histories):
            digested = histories
    if fit is None or (digest is not None and digested is None):
        raise ArgumentError(
            "The model was saved in format 1, which does not record the events that it was trained "
            "on, and they cannot be worked out from this log. Pass the very log that it was fitted "
            "to as well, with evaluate(log, fitted_to=...), or fit the model again."
        )
    return [TrainedLog.of(log, histories) for histories in (fit, digested) if histories is not None]


def _beginnings(histories: Histories, counted: np.ndarray, total: int) -> Iterator[Histories]:
    """What a log may have been before it grew, when it had `total` events of `counted` items."""
    for whole in (histories, histories.without_last()):
        yield whole
        ends = whole.where(counted[whole.items]).offsets[1:]
        yield whole.select(np.flatnonzero(ends <= total))  # before the last users came
    counted = counted[histories.items]
    later = np.repeat(histories.lengths, histories.lengths) - histories.depths - 1
    dropped = np.searchsorted(np.bincount(later[counted]).cumsum(), counted.sum() - total, "right")
    yield histories.where(later >= dropped)  # before every user had as many more events


def _questions(parts: Parts, log: Log) -> tuple[Histories, np.ndarray]:
    """The known items before each user's last, and that item: -1 if it is unknown."""
    histories = parts.catalog.of_log(log)
    users = np.flatnonzero(histories.lengths > 1)
    if not len(users):
        raise ArgumentError("No user in the log has two events, so none can be held out.")
    before, answers = histories.select(users).split_last(np.arange(len(users)))
    if (answers < 0).all():
        last = log.items[log.events[log.offsets[users[0] + 1] - 1]]
        raise ArgumentError(
            f"The model knows none of the last items, such as {last!r}; its own are like "
            f"{some(parts.catalog.ids)}. Check the log's item column."
        )
    return before.where(before.items >= 0), answers


def _warn(message: str) -> None:
    warnings.warn(message, JaxfluidWarning, stacklevel=4)  # the caller of `Recommender.evaluate`


def _each_length(histories: Histories) -> np.ndarray:
    """A few users for every power of two in length, enough to compile every shape of block."""
    sizes = np.ceil(np.log2(np.maximum(histories.lengths, 1)))
    return np.concatenate([np.flatnonzero(sizes == size)[:5] for size in np.unique(sizes)])
