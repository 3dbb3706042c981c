"""Programs that go on computing after the data has decided a shape."""

import paddle as P
import paddle.nn.functional as F
from paddle.static.nn import cond, while_loop
from row import Row, given, real, whole


def size(x):
    return P.shape(x)[0]


def attend(x, weight):
    """Self-attention among the rows whose first value is positive."""
    rows = P.gather(x, P.nonzero(x[:, 0] > 0)[:, 0])
    mixed = F.softmax(P.matmul(rows @ weight, rows, transpose_y=True)) @ rows
    return mixed, mixed.sum(0)


def best_three(x):
    """A branch on a size from the data, whose two sides have different shapes."""
    found = P.masked_select(x, x > 0)
    return cond(size(found) > 3, lambda: P.topk(found, 3)[0], lambda: found * 2)


def spread(x, counts):
    """The sizes of the results are values in an input."""
    steps = P.arange(counts.sum()).astype("float32")
    return steps[:, None] * x, P.tile(x, [counts[0]]), x[: counts[1]]


def decode(x):
    """A cache that grows by a row at each step, until the data says stop."""

    def step(i, cache):
        row = P.tanh(cache.mean(0, keepdim=True)) + cache[-1:] + 1
        return i + 1, P.concat([cache, row])

    start = [P.zeros([1], "int64"), x * 1]
    return while_loop(lambda i, cache: cache[-1].sum() < 9, step, start)


def around(x):
    """Bounds that may be negative, and 64-bit arithmetic, from a size in the data."""
    found = P.masked_select(x, x > 0)
    n = size(found).astype("int64")
    square = P.diagonal(found[:, None] * x[None, :])
    return x[: n - 1], x[-n:], x[n - 2 :], found[-1], square, (n * 2**30 + 12345) % 1009


def normalised(norm, x):
    return norm(P.gather(x, P.nonzero(x[:, 0] > 0)[:, 0])).sum(0) + x.sum(0)


ROWS = {
    "around_a_size": Row(around, real(8), dynamic=True),
    "norm_of_some": Row(
        normalised,
        real(8, 2),
        layers=lambda: [P.nn.BatchNorm1D(2)],
        train=True,
        grad=False,
        since=3,
    ),
    "attend_to_some": Row(attend, real(-9, 2), real(2, 2), dynamic=True),
    "best_three": Row(best_three, real(-8), dynamic=True),
    "sizes_in_the_data": Row(spread, real(4), whole(2, low=1, high=4), dynamic=True),
    "growing_cache": Row(decode, real(-1, 2), dynamic=True),
    "shape_in_the_data": Row(P.reshape, real(6), given([-1, 2], "int32"), dynamic=True),
    "squeezed_positions": Row(
        lambda x: P.nonzero(x > 0).squeeze(), given([0, 1, 0], "float32"), grad=False, dynamic=True
    ),
}
