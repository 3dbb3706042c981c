"""Teaching a fitted model a newer log: its events, its users and its items."""

import dataclasses

import numpy as np

from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.log import Log
from jaxfluid.tdm.recommender._fit import Fitter
from jaxfluid.tdm.recommender._histories import Histories
from jaxfluid.tdm.recommender._leakage import TrainedLog, hashed, mixed, paired, places_in
from jaxfluid.tdm.recommender._model import Model
from jaxfluid.tdm.recommender._search import Searcher
from jaxfluid.tdm.recommender._signals import Signals

_DATES = 1e8  # seconds, from which times are taken for dates
_NEAR = 8  # events, from whose items a new item starts


def updated(model: Model, log: Log, histories: Histories, fitter: Fitter, by_weight: bool) -> Model:
    """`histories` are the parts of those of `log` to learn from.

    `by_weight` says that they are weighed as before, so that a weight tells two events apart.
    """
    if model.format_1 is not None:
        raise ArgumentError(
            "The model was saved in format 1, which does not hold the events that an update goes "
            "on from. Fit it again."
        )
    if not len(histories.items):
        raise ArgumentError("Every event of the log is held out, so there is nothing to learn.")
    _check_times(model.trained_on[0].histories.times, histories.times)
    whole, is_new = joined(
        model.trained_on[0], TrainedLog.of(log, histories), log.anonymous, by_weight
    )
    fitter.say(f"{log}, of whose events {np.count_nonzero(is_new):,} are new.")
    if not is_new.any():
        return model
    is_like = whole.histories.is_like
    likes, is_new = whole.histories.where(is_like), is_new[is_like]
    is_liked = np.bincount(likes.items, minlength=len(whole.items) + 1) > 0

    def liked(ids: list[str]) -> list[bool]:
        return is_liked[places_in(whole.items, hashed(ids))].tolist()

    # What still has no events is put back at the end, where its similar items have moved to.
    known, cold = model.catalog.numbers, [*model.similar]
    stay = {item: [i for i in model.similar[item] if i in known] for item in cold}
    stay = {
        item: stay[item]
        for item, warm in zip(cold, liked(cold), strict=True)
        if stay[item] and not warm
    }
    removed = model.removed
    model = model.without_items([known[item] for item in stay])._replace(removed=removed)
    new = [item for item in log.items if item not in model.catalog.numbers and item not in removed]
    new = sorted(item for item, warm in zip(new, liked(new), strict=True) if warm)
    # Numbered at random, since a file's order can hint at its later events.
    new = [new[i] for i in np.random.default_rng(fitter.seed).permutation(len(new))]
    likes = likes.renumbered(places_in(hashed([*model.catalog.ids, *new]), whole.items))
    likes, is_new = likes.where(likes.items >= 0), is_new[likes.items >= 0]
    model = model.with_items(
        dict(zip(new, _near(likes, model.searcher.counts, len(new)), strict=True))
    )

    old, n_items = model.searcher, len(model.catalog.ids)
    searcher = Searcher(
        fitter.update(old.retriever, likes, is_new),
        np.bincount(likes.items, minlength=n_items),
        None if old.signals is None else Signals.of(likes, n_items),
        old.ranker,
    )
    model = model._replace(searcher=searcher, trained_on=(whole, *model.trained_on[1:]), similar={})
    numbers = model.catalog.numbers
    return model.with_items({item: [numbers[i] for i in like] for item, like in stay.items()})


def _check_times(ours: np.ndarray | None, theirs: np.ndarray | None) -> None:
    """Without times of the same kind, an event could count twice or in the wrong place."""
    if ours is not None and (theirs is None or (ours.max() > _DATES) != (theirs.max() > _DATES)):
        raise ArgumentError(
            "The model's events have times, and this log has none of the same kind. Give it "
            "such a time_column (--time-column) or, if its dates could be read both ways, pass "
            "day_first (--day-first, --no-day-first)."
        )


def _near(likes: Histories, counts: np.ndarray, n_new: int) -> list[list[int]]:
    """For each new item, some known ones that its users had next to it, or else the rarest."""
    events, near = np.flatnonzero(likes.items >= len(counts)), [[] for _ in range(n_new)]  # type: ignore[var-annotated]
    owners = likes.owners
    for step in (-1, 1, -2, 2):
        others = (events + step).clip(0, len(owners) - 1)
        fits = (owners[others] == owners[events]) & (likes.items[others] < len(counts))
        for item, other in zip(
            likes.items[events[fits]] - len(counts), likes.items[others[fits]], strict=True
        ):
            near[item].append(int(other))
    rarest = int(counts.argmin())
    return [items[:_NEAR] or [rarest] for items in near]


def joined(
    old: TrainedLog, new: TrainedLog, anonymous: bool, by_weight: bool = True
) -> tuple[TrainedLog, np.ndarray]:
    """The events of both, with those that both have counted once; and which of them are new.

    Users who are `anonymous` are the same only if their history goes on from their namesake's.
    """
    items = np.union1d(old.items, new.items)
    ours, theirs = (t.histories.renumbered(np.searchsorted(items, t.items)) for t in (old, new))
    owners = places_in(old.users, new.users)
    starts = _repeated_starts(ours, theirs, owners)
    if anonymous:
        owners[starts == 0] = -1
    strangers = owners < 0
    names = new.users + mixed(np.array([len(old.users)])) if anonymous else new.users
    owners[strangers] = len(old.users) + np.arange(strangers.sum())
    users = np.concatenate([ours.owners, owners[theirs.owners]])
    events, weights = (
        np.concatenate(x)
        for x in ([ours.items, theirs.items], [ours.every_weight, theirs.every_weight])
    )
    size, times = len(ours.items), None
    if ours.times is not None and theirs.times is not None:
        times = np.concatenate([ours.times, theirs.times])
        keys = mixed(mixed((users << 32) + events) + times.view(np.uint64))
        keys += weights.astype(np.float32).view(np.uint32) if by_weight else weights < 0
        again = paired(keys[size:], keys[:size])
    else:
        again = theirs.depths < starts[theirs.owners]
    kept = np.flatnonzero(np.append(np.ones(size, bool), ~again))
    kept = kept[np.lexsort([users[kept]] if times is None else [times[kept], users[kept]])]
    is_weighted = ours.weights is not None or theirs.weights is not None
    unsorted = dataclasses.replace(
        ours, items=events, times=times, weights=weights if is_weighted else None
    )
    histories = unsorted.take(np.append(0, np.bincount(users[kept]).cumsum()), kept)
    return TrainedLog(np.append(old.users, names[strangers]), items, histories), kept >= size


def _repeated_starts(ours: Histories, theirs: Histories, owners: np.ndarray) -> np.ndarray:
    """For each of `theirs`, the length of its namesake's history if it starts with that, else 0."""
    lengths = np.where(owners >= 0, ours.lengths[owners], 0)
    users = np.flatnonzero((lengths > 0) & (lengths <= theirs.lengths))
    before, starts = ours.select(owners[users]), theirs.select(users).first(lengths[users])
    same = users[before.where(before.items != starts.items).lengths == 0]
    found = np.zeros(len(owners), np.int64)
    # Where only a few do, those users had the same items again.
    found[same] = lengths[same] * (2 * len(same) >= np.count_nonzero(lengths))
    return found
