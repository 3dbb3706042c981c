"""Simple recommenders, which share no code with jaxfluid's, and their tuning."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse

from benchmarks.recommender.splits import Split, recalls

# The events of history after which an item counts for 1/e.
_LIVES = (0.5, 1, 2, 4, 8, 16, 64, 256, 1024, np.inf)
_MOST_EASE = 5000  # items

Scores = Callable[[], np.ndarray]
Grid = Iterator[tuple[str, Scores]]


def _counts(histories: list[np.ndarray], n_items: int, life: float) -> scipy.sparse.csr_array:
    values = np.concatenate([np.exp(-np.arange(len(h))[::-1] / life) for h in histories])
    rows = np.repeat(np.arange(len(histories)), [len(h) for h in histories])
    parts = values.astype(np.float32), (rows, np.concatenate(histories))
    return scipy.sparse.csr_array(parts, (len(histories), n_items))


def popularity(split: Split) -> Grid:
    age = 1 - np.argsort(np.argsort(split.train.times)) / len(split.train.times)
    for life in (0.03, 0.1, 0.3, np.inf):
        counts = np.bincount(split.train.items, np.exp(-age / life), split.n_items)
        yield f"life {life} of the log", lambda c=counts: np.tile(c, (len(split.histories), 1))


def own_items(split: Split) -> Grid:
    tie = np.bincount(split.train.items, minlength=split.n_items) / len(split.train.items)
    for life in () if split.exclude_seen else _LIVES[5:]:
        counts = _counts(split.histories, split.n_items, life)
        yield f"life {life}", lambda c=counts: c.toarray() + tie


def item_to_item(split: Split) -> Grid:
    users, items, size = split.train.users, split.train.items, split.n_items
    popular = np.bincount(items, minlength=size) + 1.0
    pairs, step = scipy.sparse.csr_array((size, size), dtype=np.float32), 0
    for window in (2, 5, 15, 50):
        while step < window:
            step += 1
            same = users[step:] == users[:-step]
            ends = items[:-step][same], items[step:][same]
            pairs += scipy.sparse.csr_array(
                (np.full(same.sum(), step**-0.5, "f"), ends), pairs.shape
            )
        for back, power in itertools.product((0.3, 1), (0, 0.25, 0.5)):
            table = (pairs + back * pairs.T) * popular[:, None] ** -0.5 * popular**-power
            table = table.tocsr().astype(np.float32)
            table = table.toarray() if size <= _MOST_EASE else table
            for life in _LIVES[1:8] if split.exclude_seen else (64, 1024):
                counts = _counts(split.histories, size, life)
                yield (
                    f"window {window}, backwards {back}, popularity^-{power}, life {life}",
                    lambda c=counts, t=table: c @ t,
                )


def ease(split: Split) -> Grid:
    """Steck's linear autoencoder, over whole histories or pieces of them."""
    if split.n_items > _MOST_EASE:
        return
    users, items = split.train.users, split.train.items
    depths = np.arange(len(users)) - np.searchsorted(users, users)
    for piece in (20, 10**6):
        rows = np.cumsum(depths % piece == 0) - 1
        seen = scipy.sparse.csr_array(
            (np.ones(len(rows)), (rows, items)), (rows[-1] + 1, split.n_items)
        )
        gram = (seen.T @ seen).toarray()
        for penalty in (100, 300, 1000, 3000):
            inverse = np.linalg.inv(gram + penalty * np.eye(len(gram)))
            table = (np.eye(len(gram)) - inverse / np.diag(inverse)).astype(np.float32)
            for life in _LIVES:
                counts = _counts(split.histories, split.n_items, life)
                yield (
                    f"pieces of {piece}, penalty {penalty}, life {life}",
                    lambda c=counts, t=table: c @ t,
                )


def _recalls(split: Split, scores: Scores) -> np.ndarray:
    values = scores()
    values = values.toarray() if scipy.sparse.issparse(values) else values
    if split.exclude_seen:
        for row, history in zip(values, split.histories, strict=True):
            row[history] = -np.inf
    return recalls(np.argpartition(-values, 10, axis=1)[:, :10], split)


GRIDS = {
    "Popularity": popularity,
    "Own items": own_items,
    "Item-to-item": item_to_item,
    "EASE": ease,
}


def tune(earlier: Split) -> dict[str, str]:
    """The best setting of each baseline that applies."""
    tried = {
        name: {setting: _recalls(earlier, scores).mean() for setting, scores in grid(earlier)}
        for name, grid in GRIDS.items()
    }
    return {name: max(each, key=each.__getitem__) for name, each in tried.items() if each}


def measure(split: Split, name: str, setting: str) -> np.ndarray:
    return _recalls(split, next(scores for each, scores in GRIDS[name](split) if each == setting))
