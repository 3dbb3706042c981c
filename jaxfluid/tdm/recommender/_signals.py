"""What a log says of its items without training: neighbours, audiences and popularity."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from jaxfluid.tdm.recommender._histories import Histories

NEIGHBOURS = 64
_WINDOW = 20  # events to either side
_MOST_PAIRS = 2**22  # that are summed at once
_SHRINKAGE = 2.0  # events, so that two rare items are not close for meeting once
_RANK, _RIDGE = 64, 4.0  # the penalty is that many times the weakest factor's variance
_TREND = 0.1  # of the log, from its end


class Signals(NamedTuple):
    """Tables by item, on the host or on the device.

    Attributes:
        neighbours: `[N, M]`, the items that occur near it the most, padded with -1.
        strengths: `[N, M, 2]`, how much each does so right after it, and anywhere around it.
        statistics: `[N, 3]`, its log popularity, the same of late, and its share of repeats.
        factors: `[N, R]`. Their products are a linear autoencoder of the users' whole histories.
    """

    neighbours: Any
    strengths: Any
    statistics: Any
    factors: Any

    @classmethod
    def of(cls, likes: Histories, n_items: int) -> "Signals":
        weights = likes.every_weight / likes.every_weight.mean()

        def total(each: np.ndarray | float) -> np.ndarray:
            return np.bincount(likes.items, weights * each, n_items)

        counts, late = total(1.0), total(np.exp(-_ages(likes) / _TREND))
        repeats = total(likes.repeats)
        statistics = [np.log((x / x.mean()) + 0.05) for x in (counts, late)]
        statistics.append((repeats + 5 * repeats.sum() / counts.sum()) / (counts + 5))
        neighbours, strengths = _cooccurrence(likes, weights, (counts + _SHRINKAGE) ** -0.5)
        return cls(
            neighbours,
            strengths,
            np.stack(statistics, 1, dtype=np.float32),
            _factors(likes, n_items),
        )

    def matrix(self) -> scipy.sparse.csr_array:
        """`[N, N]`, with the two strengths as the real and the imaginary part."""
        there = self.neighbours >= 0
        values = np.ascontiguousarray(self.strengths).view(np.complex64)[..., 0][there]
        parts = values, self.neighbours[there], np.append(0, there.sum(1).cumsum())
        return scipy.sparse.csr_array(parts, (len(there),) * 2)

    def with_items(self, similar: Sequence[Sequence[int]]) -> "Signals":
        """Adds an item for each list, with the mean of what is known of that list's items."""
        lists, n_items = Histories.of(similar), len(self.neighbours)
        shares = np.repeat(1 / lists.lengths, lists.lengths).astype(np.float32)
        new = scipy.sparse.csr_array((shares, lists.items, lists.offsets), (len(lists), n_items))
        mix = scipy.sparse.vstack([scipy.sparse.eye_array(n_items, dtype=np.float32), new], "csr")
        neighbours, strengths = _strongest(mix @ self.matrix() @ mix.T, self.neighbours.shape[1])
        return Signals(neighbours, strengths, mix @ self.statistics, mix @ self.factors)

    def without_items(self, items: Sequence[int]) -> "Signals":
        stay = np.delete(np.arange(len(self.neighbours)), items)
        numbers = np.full(len(self.neighbours) + 1, -1, np.int32)
        numbers[stay] = np.arange(len(stay))
        return Signals(numbers[self.neighbours[stay]], *(table[stay] for table in self[1:]))


def _ages(likes: Histories) -> np.ndarray:
    """For each event, the share of the log that comes later; without times, that of its history."""
    if likes.times is None:
        return 1 - (likes.depths + 1) / np.repeat(likes.lengths, likes.lengths)
    return 1 - np.searchsorted(np.sort(likes.times), likes.times, "right") / len(likes.times)


def _factors(likes: Histories, n_items: int) -> np.ndarray:
    """Ridge regression of each item on all others, as in EASE, in its strongest directions."""
    parts = np.ones(len(likes.items), np.float32), (likes.owners, likes.items)
    seen = scipy.sparse.csr_array(parts, (len(likes), n_items)).sign()
    rank = min(_RANK, *(max(size // 4, 1) for size in seen.shape))
    basis = np.random.default_rng(0).standard_normal((n_items, min(2 * rank, n_items)), np.float32)
    for _ in range(3):
        basis = scipy.linalg.qr(seen.T @ (seen @ basis), mode="economic", check_finite=False)[0]
    image = seen @ basis
    variances, rotation = (x[..., ::-1][..., :rank] for x in np.linalg.eigh(image.T @ image))
    variances = variances.clip(1e-6)
    return basis @ (rotation * np.sqrt(variances / (variances + _RIDGE * variances[-1])))


def _cooccurrence(
    likes: Histories, weights: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Counts pairs of events, item by item, so that only each item's strongest are ever kept."""
    n_items, owners = len(scales), likes.owners
    reach = min(_WINDOW, max(int(likes.lengths.max()) - 1, 1))
    steps = np.delete(np.arange(-reach, reach + 1), reach)
    # Complex, so that one sparse product sums both strengths.
    kernel = np.where(steps > 0, 1, 0.3) * 0.6 ** np.abs(steps) + 1j * np.abs(steps) ** -0.3
    values = (weights * scales[likes.items]).astype(np.float32)
    order = np.argsort(likes.items, kind="stable")
    starts = np.searchsorted(likes.items[order], np.arange(n_items + 1))
    cuts = np.searchsorted(starts, np.arange(0, len(order), _MOST_PAIRS // len(steps)))
    cuts, parts = np.unique([0, *cuts, n_items]), []
    for low, high in itertools.pairwise(cuts):
        events = order[starts[low] : starts[high]]
        others = events[:, None] + steps
        items = likes.items.take(others, mode="clip")
        ends = likes.offsets[owners[events, None] + [0, 1]]
        counts = (
            (ends[:, :1] <= others) & (others < ends[:, 1:]) & (items != likes.items[events, None])
        )
        data = (values.take(others, mode="clip") * kernel.astype(np.complex64))[counts]
        around = data, items[counts], np.append(0, counts.sum(1).cumsum())
        own = values[events], np.arange(len(events)), starts[low : high + 1] - starts[low]
        pairs = scipy.sparse.csr_array(own, (high - low, len(events))) @ scipy.sparse.csr_array(
            around, (len(events), n_items)
        )
        parts.append(_strongest(pairs, min(NEIGHBOURS, n_items)))
    neighbours, strengths = map(np.concatenate, zip(*parts, strict=True))
    # In units of an event's best neighbour, which keeps the ranker right as the log grows.
    typical = strengths.max(1)[likes.items].mean(0)
    return neighbours, strengths / np.where(typical > 0, typical, 1).astype(np.float32)


def _strongest(pairs: scipy.sparse.csr_array, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` strongest neighbours of each row, and their strengths."""
    sizes, places = np.diff(pairs.indptr), np.arange(count)
    chosen = np.where(places < sizes[:, None], pairs.indptr[:-1, None] + places, -1)
    weakness = -(2 * pairs.data.real + pairs.data.imag)
    for row in np.flatnonzero(sizes > count):
        start, end = pairs.indptr[row : row + 2]
        chosen[row] = start + np.argpartition(weakness[start:end], count)[:count]
    strengths = np.pad(pairs.data, (0, 1)).astype(np.complex64)[chosen, None].view(np.float32)
    return np.pad(pairs.indices, (0, 1), constant_values=-1).astype(np.int32)[chosen], strengths
