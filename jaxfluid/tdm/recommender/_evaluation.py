"""How well held-out events are found, by the model and by simple baselines."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable

import numpy as np
import scipy.sparse

from jaxfluid.errors import ArgumentError, JaxfluidWarning
from jaxfluid.tdm.log import Log
from jaxfluid.tdm.recommender._catalog import first_few
from jaxfluid.tdm.recommender._histories import Histories
from jaxfluid.tdm.recommender._leakage import TrainedLog
from jaxfluid.tdm.recommender._model import Model
from jaxfluid.tdm.recommender._network import RETURNING
from jaxfluid.tdm.recommender._search import Searcher
from jaxfluid.tdm.recommender._signals import Signals

_USERS = 1024  # that are ranked at once
_ROWS = {
    "beam": "beam search",
    "brute_force": "brute force",
    "item_to_item": "item-to-item",
    "favourites": "favourites",
    "popularity": "popularity",
}


@dataclasses.dataclass(frozen=True)
class Quality:
    """How one way of ranking did in an `Evaluation`, as a mean over the users.

    Attributes:
        recall: The targets among the first k, over the most that could be there.
        ndcg: The same, with a hit at rank r (from 1) counted as `1 / log2(r + 1)`.
        nodes_scored: How many nodes of the tree are scored for each query.
        queries_per_s: The speed, without the time to compile.
        recall_error: The standard error of `recall`.
        ndcg_error: That of `ndcg`.
    """

    recall: float
    ndcg: float
    nodes_scored: int
    queries_per_s: float
    recall_error: float
    ndcg_error: float


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """How well the targets of `n_users` users were found in `k` of `n_items` items.

    It prints as a table.

    Attributes:
        beam: What `recommend` gives.
        brute_force: The same model, ranking every item.
        popularity: The items with the most events.
        item_to_item: The items that occur near the history's, with more weight for its latest.
        favourites: The user's own items by their counts, even if seen items are excluded.
        n_left_out: The users who do not count, because the model was trained on their targets.
        since: The time from which all events are targets, or None for each user's last.
    """

    k: int
    n_users: int
    n_items: int
    beam: Quality
    brute_force: Quality
    popularity: Quality
    item_to_item: Quality
    favourites: Quality
    n_left_out: int = 0
    since: object = None

    def __repr__(self) -> str:
        rows = [
            ["", f"Recall@{self.k}", "s.e.", f"NDCG@{self.k}", "s.e.", "nodes scored", "queries/s"]
        ]
        for field, name in _ROWS.items():
            row = getattr(self, field)
            shares = (f"{x:.4f}" for x in (row.recall, row.recall_error, row.ndcg, row.ndcg_error))
            rows.append([name, *shares, f"{row.nodes_scored:,}", f"{row.queries_per_s:,.0f}"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows)
        targets = "last item" if self.since is None else f"items since {self.since}"
        title = f"The {targets} of {self.n_users:,} users, among {self.n_items:,} items:"
        note = f"Left out {self.n_left_out:,} users whose last event the model was trained on."
        return "\n".join([title, *lines] + [note] * bool(self.n_left_out))


def evaluate(
    model: Model,
    log: Log,
    events: Histories,
    since: object,
    k: int,
    beam: int | None,
    exclude_seen: bool,
    fitted_to: Log | None,
) -> Evaluation:
    """`events` are those of `log`, with their weights."""
    users, cuts = _cuts(log, events, since)
    numbers, searcher = model.catalog.numbers_in(log), model.searcher
    before = events.select(users).first(cuts).renumbered(numbers)
    targets = events.spans(events.offsets[users] + cuts, events.offsets[users + 1]).likes()
    if (numbers[targets.items] < 0).all():
        raise ArgumentError(
            f"The model knows none of the last items, such as {log.items[targets.items[0]]!r}; its "
            f"own are like {first_few(model.catalog.ids)}. Check the log's item column."
        )
    logs = [*model.trained_on]
    if model.format_1 is not None:
        logs += model.format_1.recover(model.catalog, searcher.counts, fitted_to or log)
    trained = _trained(logs, log, events, users, cuts, since)
    if trained.all():
        raise ArgumentError(
            "The model was trained on these last items, so its recall here would be too high. "
            "Fit with hold_out_last=True (--hold-out-last) or hold_out_since (--hold-out-since), "
            "or evaluate on later events."
        )
    honest = np.flatnonzero(~trained)
    before = before.where(before.items >= 0).select(honest)
    targets = targets.where(~targets.repeats).renumbered(numbers).select(honest)
    if (
        exclude_seen
        and (share := np.isin(targets.user_items, before.user_items).mean()) >= RETURNING
    ):
        warnings.warn(
            f"{share:.0%} of the last items are in their user's history too, and count as "
            "misses because seen items are excluded. To allow them, pass exclude_seen=False "
            "(--include-seen).",
            JaxfluidWarning,
            stacklevel=3,
        )
    n_items = len(searcher.counts)
    measure = functools.partial(_measure, before, targets)

    def search(width: int | None) -> Quality:
        plan = searcher.plan(k, width)
        nodes = n_items if width == n_items else searcher.retriever.nodes_scored(plan.beam)
        return measure(lambda part: searcher.search(part, k, width, exclude_seen)[0], nodes)

    def baseline(scores: Callable[[Histories], scipy.sparse.csr_array], exclude: bool) -> Quality:
        return measure(lambda part: _best(scores(part.likes()), part, searcher, k, exclude), 0)

    pairs = (searcher.signals or Signals.of(before.likes(), n_items)).matrix()
    pairs = pairs.real + pairs.imag
    life = 4 if exclude_seen else 256  # in events: what comes next, or what comes back
    return Evaluation(
        k,
        len(honest),
        n_items,
        beam=search(beam),
        brute_force=search(n_items),
        popularity=baseline(
            lambda part: scipy.sparse.csr_array((len(part), n_items)), exclude_seen
        ),
        item_to_item=baseline(lambda part: _counts(part, n_items, life) @ pairs, exclude_seen),
        favourites=baseline(lambda part: _counts(part, n_items, 1e5), False),
        n_left_out=int(trained.sum()),
        since=since,
    )


def _cuts(log: Log, events: Histories, since: object) -> tuple[np.ndarray, np.ndarray]:
    """The users who have a history and a target, and how many events each history has."""
    if since is None:
        users, cuts = events.last_likes()
        if not len(users):
            raise ArgumentError("No user in the log has two events, so none can be held out.")
        return users, cuts
    later = log.since(since)
    before, after = events.where(~later), events.where(later)
    users = np.flatnonzero((before.likes().lengths > 0) & (after.likes().lengths > 0))
    if not len(users):
        assert log.times is not None
        raise ArgumentError(
            f"No user has events both before and since {since}. The log runs from "
            f"{log.times.min()} to {log.times.max()}, and must hold the earlier events too."
        )
    return users, before.lengths[users]


def _trained(
    logs: list[TrainedLog],
    log: Log,
    events: Histories,
    users: np.ndarray,
    cuts: np.ndarray,
    since: object,
) -> np.ndarray:
    """For each of `users`, whether the model was trained on the event after their cut."""
    trained, counts = np.zeros(len(events), bool), events.lengths
    counts[users] = cuts + 1
    upto = events.first(counts)
    for seen in logs:
        times = seen.histories.times
        if since is not None and times is not None and events.times is not None:
            if times.max() < events.times[log.since(since)].min():
                continue
            raise ArgumentError(
                f"The model was trained on events since {since}, so its recall here would be too "
                "high. Fit with hold_out_since (--hold-out-since), or choose a later time."
            )
        trained[counts > 1] |= seen.holds_last(Log(log.users, log.items, upto.offsets, upto.items))
    return trained[users]


def hits(found: np.ndarray, targets: Histories) -> tuple[np.ndarray, np.ndarray]:
    """Each user's recall and NDCG of items `[U, k]`. A target of -1 is unknown, and a miss."""
    pairs = (np.arange(len(found))[:, None] << 32) + found
    is_hit = np.isin(pairs, targets.user_items) & (found >= 0)
    gains, most = (
        1 / np.log2(np.arange(2, found.shape[1] + 2)),
        np.minimum(targets.lengths, found.shape[1]),
    )
    return is_hit.sum(1) / most, is_hit @ gains / gains.cumsum()[most - 1]


def _measure(
    before: Histories, targets: Histories, best: Callable[[Histories], np.ndarray], nodes: int
) -> Quality:
    parts = np.array_split(np.arange(len(before)), -(-len(before) // _USERS))
    best(before.select(parts[0][:64]))  # which compiles
    start = time.perf_counter()
    each = np.concatenate(
        [hits(best(before.select(part)), targets.select(part)) for part in parts], 1
    )
    speed = len(before) / (time.perf_counter() - start)
    errors = each.std(1) / np.sqrt(len(before) - 1) if len(before) > 1 else np.full(2, np.nan)
    (recall, ndcg), errors = each.mean(1).tolist(), errors.tolist()
    return Quality(recall, ndcg, nodes, speed, *errors)


def _counts(likes: Histories, n_items: int, life: float) -> scipy.sparse.csr_array:
    """Each user's count of each item, in which an event fades as later ones follow it."""
    values = np.exp((likes.depths - np.repeat(likes.lengths, likes.lengths)) / life)
    return scipy.sparse.csr_array((values, (likes.owners, likes.items)), (len(likes), n_items))


def _best(
    scores: scipy.sparse.csr_array, seen: Histories, searcher: Searcher, k: int, exclude_seen: bool
) -> np.ndarray:
    """The items `[U, k]` with the highest scores, filled up by popularity."""
    found = np.full((len(seen), min(k, len(searcher.counts))), -1)
    for user, row in enumerate(found):
        start, end = scores.indptr[user : user + 2]
        own = seen.items[seen.offsets[user] : seen.offsets[user + 1]].tolist() * exclude_seen
        most = len(row) + len(own)
        best = scores.indices[start:end][np.argsort(-scores.data[start:end], kind="stable")[:most]]
        items = dict.fromkeys([*own, *best.tolist(), *searcher.by_popularity[:most].tolist()])
        chosen = [*items][len(set(own)) :][: len(row)]
        row[: len(chosen)] = chosen
    return found
