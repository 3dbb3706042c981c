"""Guards an evaluation against leakage: which last items of a log was the model trained on?

Events carry no identity: users may be renamed, and two users may do the same. So each sign of a
trained event is weighed against how often it shows by chance within the training log itself.
"""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.log import Log
from jaxfluid.tdm.recommender._catalog import Catalog
from jaxfluid.tdm.recommender._histories import Histories

_RUNS = (2, 3, 4, 6, 9, 14, 24)  # lengths of the runs of events that are compared
_ODDS = 10  # times those of chance; later events differ somewhat from earlier ones anyway
_SURPRISE = math.log(1000)  # and chance must give as many matches less than once in 1,000 logs
_MOST_MISTAKEN = 0.002  # the share of users that may be left out for a mere resemblance
_PAIRS, _SAMPLE = 4000, 300  # of users, to measure chance


class _Sign(NamedTuple):
    """Hashes that `users` share with the training log if they come from it, or by `chance`."""

    users: np.ndarray
    theirs: np.ndarray
    ours: np.ndarray
    chance: float


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedLog:
    """Histories that a model learnt from. `users` and the rising `items` are hashes of ids."""

    users: np.ndarray
    items: np.ndarray
    histories: Histories

    @classmethod
    def of(cls, log: Log, histories: Histories) -> "TrainedLog":
        """`histories` are parts of those of the first users of `log`, in its item numbers."""
        ids, there = hashed(log.items), histories.lengths > 0
        items = np.unique(ids[np.bincount(histories.items, minlength=len(ids)) > 0])
        offsets = np.append(0, histories.offsets[1:][there])
        return cls(
            hashed(log.users)[np.flatnonzero(there)],
            items,
            dataclasses.replace(histories.renumbered(places_in(items, ids)), offsets=offsets),
        )

    def is_within(self, other: "TrainedLog") -> bool:
        """Whether `other` has all these events, under the same users."""
        owners = places_in(other.users, self.users)
        events = places_in(other.items, self.items)[self.histories.items]
        if (owners < 0).any():
            return False
        ours = Histories(self.histories.offsets, events)
        shared, _ = _overlap(ours, other.histories.select(owners))
        return bool((shared == ours.lengths).all())

    def holds_last(self, log: Log) -> np.ndarray:
        """For each user of `log` who has two events, whether the last is one of these."""
        given = Histories(log.offsets, places_in(self.items, hashed(log.items))[log.events])
        users = np.flatnonzero(given.lengths > 1)
        keep = given.items >= 0
        keep[given.offsets[users + 1] - 1] = True
        given = given.where(keep)
        namesakes = places_in(self.users, hashed(log.users))[users]
        trained, known = self._by_name(given.select(users), namesakes)
        if not known.any():
            ours, theirs = _contents(self.histories), _contents(given)
            earlier = _contents(given.split_last(users)[0])
            if paired(earlier[given.lengths > 0], ours).all():  # each continues one of ours
                return trained
            if paired(ours, theirs).all():  # all of ours are there, whole
                known = paired(theirs, ours)[users]
                trained |= known
        if not known.all():
            trained[~known] = self._by_content(given.select(users[~known]))
        return trained

    @functools.cached_property
    def _returning(self) -> float:
        """How often an event repeats an item of its user's."""
        earlier, last = self.histories.split_last(np.arange(len(self.users)))
        distinct = len(np.unique(self.histories.user_items)) / len(self.histories.items)
        return max(1 - distinct, earlier.count_holding(last) / len(last))

    def _by_name(self, given: Histories, namesakes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whose last event their namesake has, and for whom the name settles it either way.

        Names count only if namesakes are more alike than strangers: in a list they are positions.
        """
        trained, known = np.zeros((2, len(given)), bool)
        users = np.flatnonzero(namesakes >= 0)
        if not len(users):
            return trained, known

        def compare(who: np.ndarray, whom: np.ndarray) -> tuple[np.ndarray, ...]:
            theirs, ours = given.select(who), self.histories.select(whom)
            shared, has_last = _overlap(theirs, ours)
            alike = 2 * (shared - has_last) > np.minimum(theirs.lengths - 1, ours.lengths)
            return shared == ours.lengths, alike, has_last

        whole, alike, has_last = compare(users, namesakes[users])
        length = max(given.lengths.mean(), self.histories.lengths.mean())
        random = np.random.default_rng(0)
        who = random.choice(users, int(np.clip(2**21 / length, 1, _PAIRS)))
        strangers = namesakes[who] + random.integers(1, max(len(self.users), 2), len(who))
        whole_by_chance, alike_by_chance, _ = compare(who, strangers % len(self.users))
        if whole.mean() >= 0.5 and _is_evidence(whole, _share(whole_by_chance)):
            theirs = given.select(users[whole])
            ours = self.histories.select(namesakes[users[whole]])
            # One more of an item is no new last event if the history grew further back.
            starts = theirs.spans(theirs.offsets[:-1], theirs.offsets[:-1] + ours.lengths)
            same_end = (theirs.latest(1) == ours.latest(1))[:, 0]
            grew_before = same_end & (_contents(starts) != _contents(ours))
            # Nor is it if the whole history comes again, as in a log that was appended to itself.
            ends = theirs.spans(theirs.offsets[1:] - ours.lengths, theirs.offsets[1:])
            again = same_end & (_contents(ends) == _contents(ours))
            again &= _is_evidence(again[ours.lengths > 1], self._returning)
            trained[users[whole]] = has_last[whole] | grew_before | again
            known[users[whole]] = True
        elif not _is_evidence(alike, _share(alike_by_chance)):
            return trained, known
        # Where a part of the history is gone, the same item may be a new event.
        cut = alike & ~known[users]
        if _is_evidence(has_last[cut], self._returning):
            trained[users[cut]] = _set_apart(has_last[cut], self._returning)
        return trained, known | trained

    def _by_content(self, given: Histories) -> np.ndarray:
        """Whose history ends in events of ours that chance does not explain, under any name."""
        trained = np.zeros(len(given), bool)
        for sign in sorted(self._signs(given), key=lambda sign: sign.chance):
            left = ~trained[sign.users]
            # One event of ours explains one of theirs. More of them are a trend.
            matched = paired(sign.theirs, sign.ours)
            if _is_evidence(matched if matched.all() else matched[left], sign.chance):
                matches = np.isin(sign.theirs[left], sign.ours)
                trained[sign.users[left]] = _set_apart(matches, sign.chance)
        rest = given.select(np.flatnonzero(~trained))
        if self._are_thinned(rest, suspect=bool(trained.any())) or self._are_padded(rest):
            raise _inseparable()
        return trained

    def _signs(self, given: Histories) -> Iterator[_Sign]:
        """The runs of events that end the histories, and their items in any order."""
        depths, ends = self.histories.depths, self.histories.offsets[1:] - 1
        events, latest = mixed(self.histories.items), mixed(given.latest(_RUNS[-1]))
        wholes, our_wholes = _contents(given), _contents(self.histories)
        lengths = self.histories.lengths
        ours, theirs, size, chance, prior = events, latest[:, -1], 1, 1.0, 1.0
        for least, most in itertools.pairwise([*_RUNS, math.inf]):
            while size < least:
                ours = mixed(ours) + np.roll(events, size)
                size += 1
                theirs = mixed(theirs) + latest[:, -size]
            fits, recurs = depths >= size - 1, np.zeros(len(ours), bool)
            recurs[fits] = _recur(ours[fits])
            shorter = chance
            chance = max(_share(recurs[fits], prior), _share(recurs[ends][fits[ends]], 0))
            users = np.flatnonzero(given.lengths >= size)
            yield _Sign(users, theirs[users], ours[fits], chance)
            users = users[given.lengths[users] < most]
            peers = our_wholes[(lengths >= least) & (lengths < most)]
            yield _Sign(users, wholes[users], peers, _share(_recur(peers), prior**2))
            # How many longer runs should recur, for where too few do to tell.
            prior = min(1.0, chance * fits.sum() * chance / shorter) + 1e-9

    def _are_thinned(self, given: Histories, suspect: bool) -> bool:
        """Whether the histories are ours with events left out or moved, which breaks up runs.

        Heavy users hold much of what others do, so unless the log is `suspect` already, nearly
        all its histories must lie within ours.
        """
        random, lengths = np.random.default_rng(0), self.histories.lengths
        able = np.flatnonzero(given.lengths > 1)
        sample = given.select(random.permutation(able)[:_SAMPLE])
        if not len(sample):
            return False
        order = np.argsort(self.histories.items, kind="stable")
        starts = np.searchsorted(self.histories.items[order], np.arange(len(self.items) + 1))
        owners = self.histories.owners[order]

        def holders(histories: Histories) -> Iterator[int]:
            """For each history, how many of our users have all its items."""
            for items in np.split(histories.items, histories.offsets[1:-1]):
                # An unknown item's range is empty.
                users, *more = sorted((owners[starts[i] : starts[i + 1]] for i in items), key=len)
                for others in more:
                    if len(users):
                        users = users[others.take(others.searchsorted(users), mode="clip") == users]
                yield len(np.unique(users))

        within = np.fromiter(holders(sample), int) > 0
        if within.mean() < 0.9 and not suspect:
            return False
        sizes = np.minimum(np.resize(sample.lengths, _SAMPLE), lengths.max())
        by_length = np.argsort(lengths)
        peers = by_length[random.integers(lengths[by_length].searchsorted(sizes), len(lengths))]
        ends = self.histories.offsets[peers + 1]
        recurs = np.fromiter(holders(self.histories.spans(ends - sizes, ends)), int) > 1
        return _is_evidence(within, max(_share(recurs), self._returning))

    def _are_padded(self, given: Histories) -> bool:
        """Whether the histories are ours in another order, with new events before the last."""
        ours, random = self.histories, np.random.default_rng(0)
        # Each of ours is looked up by its rarest item, which few others have.
        counts = np.bincount(ours.items)[ours.items]
        rarest = np.minimum.reduceat(counts << 32 | ours.items, ours.offsets[:-1]) & 0xFFFFFFFF
        order = np.argsort(rarest)
        starts = np.searchsorted(rarest[order], np.arange(len(self.items) + 1))

        def sources(histories: Histories) -> Iterator[int]:
            """For some histories, how many of ours lie within each and make up most of it."""
            for user in random.permutation(np.flatnonzero(histories.lengths > 2))[:_SAMPLE]:
                items = histories.items[histories.offsets[user] : histories.offsets[user + 1]]
                found = np.concatenate([order[starts[i] : starts[i + 1]] for i in set(items)])
                sizes = ours.lengths[found]
                near = ours.select(found[(sizes > 2) & (2 * sizes >= len(items))][:_PAIRS])
                within = near.where(np.isin(near.items, items)).lengths == near.lengths
                has_last = near.where(near.items == items[-1]).lengths > 0
                yield int((within & has_last).sum()) if items[-1] not in items[:-1] else 0

        padded = np.fromiter(sources(given), int) > 0
        if not len(padded) or padded.mean() < 0.25:
            return False
        return _is_evidence(padded, _share(np.fromiter(sources(ours), int) > 1))


def _is_evidence(matches: np.ndarray, chance: float) -> bool:
    """Whether far more `matches` are true than if each were so by `chance`."""
    if not matches.any():
        return False
    share, chance = np.clip([matches.mean(), chance], 1e-9, 1 - 1e-9)
    more, fewer = share / chance, (1 - share) / (1 - chance)
    surprise = len(matches) * (share * math.log(more) + (1 - share) * math.log(fewer))  # Chernoff
    return more > _ODDS * fewer and surprise > _SURPRISE


def _set_apart(matches: np.ndarray, chance: float) -> np.ndarray:
    """`matches`, unless leaving them out would take enough honest users along to bias recall."""
    if chance > _MOST_MISTAKEN and chance * np.count_nonzero(~matches) > (1 - chance) / 2:
        raise _inseparable()
    return matches


def _inseparable() -> ArgumentError:
    return ArgumentError(
        "The log ends in events that the model was trained on, and they cannot be told from any "
        "new ones. Give each user's whole history, under the user ids that the model was fitted "
        "with, or fit with hold_out_last=True (--hold-out-last)."
    )


def _share(matches: np.ndarray, prior: float = 0.5) -> float:
    return float((np.count_nonzero(matches) + prior) / (len(matches) + 1))


def _overlap(theirs: Histories, ours: Histories) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of histories, how many events are in both, and whether their last one is."""
    shared = paired(theirs.user_items, ours.user_items)
    return theirs.where(shared).lengths, shared[theirs.offsets[1:] - 1]


def paired(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which `values` find an equal among `others`, when each of those serves only the first."""
    order, others = np.argsort(values, kind="stable"), np.sort(others)
    values, found = values[order], np.zeros(len(values), bool)
    turn = np.arange(len(values)) - np.searchsorted(values, values)
    found[order] = turn < np.searchsorted(others, values, "right") - np.searchsorted(others, values)
    return found


def _recur(values: np.ndarray) -> np.ndarray:
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[kinds] > 1


def places_in(distinct: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where each of `values` is in `distinct`, or -1."""
    order = np.argsort(distinct)
    places = order.take(np.searchsorted(distinct, values, sorter=order), mode="clip")
    return np.where(distinct[places] == values, places, -1)


def _contents(histories: Histories) -> np.ndarray:
    """A hash of each history that ignores the order of its events."""
    sums = np.append(np.uint64(0), np.cumsum(mixed(histories.items)))
    return np.diff(sums[histories.offsets])


def mixed(numbers: np.ndarray) -> np.ndarray:
    """A hash of each number, such that sums of them seldom collide."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return bits ^ (bits >> np.uint64(31))


def hashed(ids: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) for text in ids), np.uint64)


class Format1Fit(NamedTuple):
    """Training of which format 1 kept only the digest of the log, if it saw the last items."""

    digest: str | None

    def recover(self, catalog: Catalog, counts: np.ndarray, log: Log) -> list[TrainedLog]:
        """The parts of `log` that were trained on, going by the items' counts and the digest."""
        numbers = catalog.numbers_in(log)
        numbers[counts[numbers] == 0] = -1  # added after the fit
        whole, fit, digested = Histories(log.offsets, log.events), None, None
        for histories in _beginnings(whole, numbers >= 0, counts.sum()):
            found = np.bincount(numbers[histories.items] + 1, minlength=len(counts) + 1)[1:]
            if fit is None and np.array_equal(found, counts):
                fit = histories
            if self.digest is not None and self.digest in _log_digests(log, histories):
                digested = histories
        if fit is None or (self.digest is not None and digested is None):
            raise ArgumentError(
                "The model was saved in format 1, which does not record the events that it was "
                "trained on, and they cannot be worked out from this log. Pass the very log that "
                "it was fitted to as well, with evaluate(log, fitted_to=...), or fit the model "
                "again."
            )
        return [TrainedLog.of(log, part) for part in (fit, digested) if part is not None]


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


def _log_digests(log: Log, histories: Histories) -> Iterator[str]:
    """What the digest of a log of only `histories` would be, if sorted by time or by user."""
    present, firsts = np.unique(histories.items, return_index=True)
    for order in (present, present[np.argsort(firsts)]):
        numbers = np.zeros(len(log.items), np.int32)
        numbers[order] = np.arange(len(order))
        events = Histories(histories.offsets, numbers[histories.items])
        yield digest((log.items[i] for i in order), events)


def digest(ids: Iterable[str], histories: Histories) -> str:
    """Tells whether a log is the same as an earlier one."""
    total = xxhash.xxh3_64(json.dumps(list(ids)).encode())
    for array in (histories.offsets, histories.items):
        total.update(np.ascontiguousarray(array, "<i8").data)
    for extra in (histories.times, histories.weights):
        total.update(b"" if extra is None else extra.tobytes())
    return total.hexdigest()
