"""Item vectors from a log: items that the same users touched get similar ones."""

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import ArrayLike

from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.tdm.log import Log

_WINDOW = 50  # events; a longer history counts as several users
_SPARE_COLUMNS = 16
_STEPS = 6


def vectors_from_log(log: Log, dim: int = 64, *, seed: int = 0) -> np.ndarray:
    """Vectors for `build_tree`, in which items that the same users touched are close.

    Returns float32 `[N, dim]` rows of length 1. Row i is `log.items[i]`.
    """
    if not isinstance(log, Log):
        raise ArgumentTypeError(f"Expected a Log, not {type(log).__name__}. Use jf.tdm.read_log.")
    return item_vectors(log.offsets, log.events, len(log.items), dim, seed=seed)


def item_vectors(
    offsets: ArrayLike, events: ArrayLike, n_items: int, dim: int = 64, *, seed: int = 0
) -> np.ndarray:
    """A truncated SVD of the user-item matrix, normalised by both sides' degrees.

    Args:
        offsets: `[users + 1]`. User u's items in time order are `events[offsets[u]:offsets[u+1]]`.
        events: Item numbers, from 0 to `n_items - 1`.
        n_items: The number of rows to return.
        dim: Their width. Columns beyond the matrix's rank are zero.
        seed: Decides where the randomised SVD starts.

    Returns:
        float32 `[n_items, dim]`. Rows have length 1, or 0 for an item without events.
    """
    n_items, dim = whole_number("n_items", n_items), whole_number("dim", dim)
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    offsets, events = _checked(offsets, events, n_items)
    vectors = np.zeros((n_items, dim), np.float32)
    if not len(events):
        return vectors
    touched = np.bincount(events, minlength=n_items) > 0
    matrix = _normalised(_windows(offsets), (np.cumsum(touched) - 1)[events])

    width = min(dim + _SPARE_COLUMNS, *matrix.shape)
    basis = rng.standard_normal((matrix.shape[1], width), np.float32)
    for _ in range(_STEPS):
        for _ in range(2):
            basis = matrix.T @ (matrix @ basis)
        basis = np.ascontiguousarray(scipy.linalg.qr(basis, mode="economic", check_finite=False)[0])
    image = matrix.T @ (matrix @ basis)
    squares, rotation = (part[..., ::-1][..., :dim] for part in np.linalg.eigh(basis.T @ image))
    kept = squares > squares[0] * 1e-5
    # Taken from `image`, not `basis`, so that items with the same users get the very same row.
    rows = (image @ (rotation[:, kept] / np.sqrt(squares[kept]))).astype(np.float64)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    lost = lengths[:, 0] == 0  # shares no user with the items that the kept directions describe
    rows[lost], lengths[lost] = 1, np.sqrt(rows.shape[1])
    vectors[touched, : rows.shape[1]] = rows / lengths
    return vectors


def _windows(offsets: np.ndarray) -> np.ndarray:
    """Offsets that cut each history evenly into the fewest pieces of at most `_WINDOW` events."""
    lengths = np.diff(offsets)
    pieces = -(-lengths // _WINDOW)
    user = np.repeat(np.arange(len(lengths)), pieces)
    piece = np.arange(len(user)) - (np.cumsum(pieces) - pieces)[user]
    return np.append(offsets[user] + piece * lengths[user] // pieces[user], offsets[-1])


def _normalised(offsets: np.ndarray, events: np.ndarray) -> scipy.sparse.csr_array:
    matrix = scipy.sparse.csr_array((np.ones(len(events), np.float32), events, offsets))
    matrix.sum_duplicates()
    per_user, per_item = np.diff(matrix.indptr), np.bincount(matrix.indices)
    # Plain degrees give every isolated handful of items the largest singular value, and so a whole
    # column. Adding the mean degree leaves the columns to the bulk of the log.
    degrees = np.repeat(per_user, per_user) * (per_item + per_item.mean())[matrix.indices]
    matrix.data = (degrees**-0.5).astype(np.float32)
    return matrix


def _checked(offsets: ArrayLike, events: ArrayLike, n_items: int) -> tuple[np.ndarray, np.ndarray]:
    offsets, events = np.asarray(offsets), np.asarray(events)
    for name, array in (("offsets", offsets), ("events", events)):
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise ArgumentError(
                f"{name} must be a list of integers, not {array.dtype} of shape {[*array.shape]}."
            )
    offsets, events = offsets.astype(np.int64), events.astype(np.int64)
    if not len(offsets) or offsets[0] or offsets[-1] != len(events) or (np.diff(offsets) < 0).any():
        raise ArgumentError(f"offsets must rise from 0 to the number of events, {len(events)}.")
    if (outside := (events < 0) | (events >= n_items)).any():
        raise ArgumentError(
            f"events holds item {events[outside.argmax()]}, but items run from 0 to {n_items - 1}."
        )
    return offsets, events
