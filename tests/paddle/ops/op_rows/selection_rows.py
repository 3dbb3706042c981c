"""Selections whose size depends on the data."""

import paddle as P
from row import Row, flags, given, real, whole

IDS = given([[3, 1, 1], [0, 7, 3], [0, 7, 3], [3, 1, 1], [0, 2, 9]])
ALL = {"return_inverse": True, "return_counts": True}


def of_a_selection(x, ids):
    rows = P.nonzero(x[:, 0] > 0)[:, 0]
    x, ids = P.gather(x, rows), P.gather(ids, rows)
    return [
        P.masked_select(x, ids > 1),
        P.nonzero(ids.T),
        P.unique(ids.T, return_index=True, **ALL),
        P.unique_consecutive(ids, axis=0, **ALL),
    ]


ROWS = {
    "nonzero": Row(
        lambda x, mask: [P.nonzero(mask), P.masked_select(x, mask), P.masked_select(x, x > 9)],
        real(-3, 4),
        flags(-3, 4),
        dynamic=True,
    ),
    "mask_broadcast": Row(P.masked_select, real(3, 1), flags(2, 1, 4), dynamic=True, since=3),
    "unique": Row(
        lambda x: [
            P.unique(x, return_index=True, **ALL),
            P.unique(x.astype("float32"), return_index=True, axis=0, dtype="int32", **ALL),
            P.unique_consecutive(x, **ALL),
            P.unique_consecutive(x[:1], axis=1, **ALL),
        ],
        IDS,
        grad=False,
        dynamic=True,
    ),
    "bincount": Row(
        lambda x, weights: [P.bincount(x), P.bincount(x, weights, minlength=12)],
        whole(-6, high=9),
        real(-6),
        grad=False,
        dynamic=True,
    ),
    "repeats": Row(
        lambda x, repeats: P.repeat_interleave(x, repeats, 1),
        real(2, 3),
        given([2, 0, 5]),
        dynamic=True,
    ),
    "repeats_of_known_total": Row(
        lambda x, repeats: P.repeat_interleave(x, repeats, 0, output_size=4),
        real(3, 2),
        given([1, 0, 3]),
        since=3,
    ),
    "of_a_selection": Row(of_a_selection, real(5, 3), IDS, dynamic=True, since=3),
}
