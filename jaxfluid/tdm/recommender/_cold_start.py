"""Items without events: each stands on the known items that its features make it most like."""

import numpy as np
import scipy.linalg
import scipy.sparse

from jaxfluid.tdm.log import ItemFeatures

_SIMILAR = 10
_MOST_KNOWN, _MOST_WORDS = 2**15, 2**12  # the commonest of each, which bounds the cost
_BINS = 8


def similar_by_features(
    features: ItemFeatures, known: np.ndarray, rows: np.ndarray, new: np.ndarray
) -> list[list[int]]:
    """For each of `new`, some places in `known`; none if it shares no feature with those.

    A ridge regression from the features to the learnt `rows` finds which features matter, and
    items are compared by what it predicts for them.

    Args:
        features: Of all the items.
        known: Rows of `features` whose items have events, the most popular first.
        rows: Their embeddings.
        new: Rows of `features`.
    """
    known, rows = known[:_MOST_KNOWN], rows[:_MOST_KNOWN]
    design = _design(features, known)
    ours, theirs = design[known], design[new]
    middle, targets = ours.mean(0), _unit(rows)
    gram = (ours.T @ ours).toarray() - len(known) * np.outer(middle, middle)
    effects = scipy.linalg.solve(
        gram + np.eye(len(gram)), ours.T @ (targets - targets.mean(0)), assume_a="pos"
    )
    ours, places = _unit(ours @ effects - middle @ effects), []
    count = int(np.clip(len(known) // 20, 1, _SIMILAR))
    for start in range(0, len(new), 256):
        alike = _unit(theirs[start : start + 256] @ effects - middle @ effects) @ ours.T
        places += np.argpartition(-alike, count - 1, axis=1)[:, :count].tolist()
    return [each if size else [] for each, size in zip(places, np.diff(theirs.indptr), strict=True)]


def _unit(rows: np.ndarray) -> np.ndarray:
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-8)).astype(np.float32)


def _design(features: ItemFeatures, known: np.ndarray) -> scipy.sparse.csr_array:
    """A row for each item, in which each of the table's columns has a length of about 1."""
    uses = np.bincount(features.has[known].indices, minlength=len(features.words))
    words = np.argsort(-uses, kind="stable")[: min(_MOST_WORDS, np.count_nonzero(uses))]
    parts, columns = (
        [features.has[:, words]],
        np.array([m.partition("[")[0] for m in features.measures]),
    )
    for column in dict.fromkeys(columns):
        values = features.values[:, columns == column].astype(np.float64)
        seen = values[known][~np.isnan(values[known]).any(1)]
        if not len(seen):
            continue
        if values.shape[1] > 1:
            encoded = (values - seen.mean(0)) / max(seen.var(0).sum() ** 0.5, 1e-12)
        else:  # by rank, and shared among neighbouring bins, so that no scale or shape is assumed
            ordered = np.sort(seen[:, 0])
            ranks = sum(np.searchsorted(ordered, values, side) for side in ("left", "right"))
            place = np.where(np.isnan(values), np.nan, ranks / (2 * len(seen)) * (_BINS - 1))
            encoded = (1 - np.abs(place - np.arange(_BINS))).clip(0)
        parts.append(scipy.sparse.csr_array(np.nan_to_num(encoded)))
    return scipy.sparse.hstack(parts, "csr", np.float64)
