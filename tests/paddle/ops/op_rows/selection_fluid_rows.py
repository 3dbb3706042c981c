"""Selections whose size depends on the data, in Paddle 1.8."""

from paddle.fluid import layers as L
from row import Row, given

ROWS = {
    "unique": Row(
        lambda x: [L.unique(x), L.unique_with_counts(x), L.where(x > 2)],
        given([3, 1, 1, 0, 7, 3, 3]),
        grad=False,
        dynamic=True,
    ),
}
