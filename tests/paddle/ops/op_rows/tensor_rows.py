"""Special functions, order statistics, diagonals and series."""

import paddle as P
from kernel import MAJOR, kernel
from paddle import _C_ops as C
from row import Row, each, given, positive, real, whole

NAN, INF = float("nan"), float("inf")
M = real(2, 3)
TIES = given([[2, 1, 2, 1, 0], [3, 3, NAN, 5, 4]], "float32")
GAPS = given([[4, NAN, 1, 3, 2], [5, 7, 6, 9, 8], [NAN] * 5], "float32")


def copies(x):
    if P.in_dynamic_mode():  # where only one of the three can be called without a GPU
        return [C.memcpy_d2h(x, 0)] * 3
    return [kernel("memcpy" + way, {"X": x}, dst_place_type=0) for way in ("", "_d2h", "_h2d")]


ROWS = {
    # Element-wise
    "gamma": Row(lambda x: [each(P, "lgamma digamma", x), P.polygamma(x, 1)], positive(3)),
    "incomplete_gamma": Row(
        lambda a, x: [P.gammaln(x), P.gammaincc(a.detach(), x)], positive(3), positive(3), since=3
    ),
    "bessel": Row(
        lambda x: [each(P, "i0 i1 i1e", x), P.i0e(x + 1)], given([-2, 0, 0.5, 9], "float32")
    ),
    "quantiles": Row(
        lambda x: [P.logit(x), P.logit(x, 0.3), P.erfinv(x)], real(5, low=0.0, high=1.0)
    ),
    "steps": Row(
        lambda x, y: [P.heaviside(x, y), (P.nextafter(x, y[:1]) - x).detach() * 1e7],
        given([[-1, 0, 2]], "float32"),
        M,
    ),
    "signs": Row(
        lambda x, y, n: [
            P.copysign(x, y),
            P.divide(x * 3, y, rounding_mode="trunc").detach(),
            P.divide(n, n * 0 - 2, rounding_mode="trunc"),
        ],
        M,
        M,
        given([-7, 7, 0]),
        since=3,
    ),
    "shifts": Row(
        lambda x, by: [
            each(P, "bitwise_left_shift bitwise_right_shift", x.astype(t), by.astype(t), signed)
            for t in ("int32", "uint8")
            for signed in (True, False)
        ],
        given([[-100], [77]]),
        given([0, 3, 9, 40, -1]),
        grad=False,
        since=3,
    ),
    "closeness": Row(
        lambda x, y: [
            each(P, "isclose allclose", x, y, 0.1, 0.01, True),
            P.isclose(x, y),
            [P.equal_all(x[:2], other) for other in (x[:2] * 1, y[:2], x[:1])],
            P.is_empty(x),
        ],
        given([1, 0, INF, NAN], "float32"),
        given([1.05, 0.005, INF, NAN], "float32"),
        grad=False,
    ),
    # Along an axis
    "running": Row(
        lambda x: [
            P.cummax(x, 1),
            P.cummin(x, dtype="int32"),
            P.logcumsumexp(x, 0),
            P.logcumsumexp(x),
        ],
        M,
    ),
    "tied_values": Row(lambda x: [P.cummax(x, 1), P.cummin(x, -1), P.mode(x)], TIES, grad=False),
    "ranks": Row(
        lambda x: [P.kthvalue(x, 2), P.kthvalue(x, 1, 0, MAJOR > 2), P.mode(x, 0, True)], real(3, 4)
    ),
    "nanmedian": Row(lambda x: [P.nanmedian(x[:2], 1), P.nanmedian(x, keepdim=True)], GAPS),
    "median": Row(
        lambda x: [P.median(x), P.median(x, 1, True, "min"), P.nanmedian(x, [0, 2], mode="min")],
        real(3, 4, 2),
        since=3,
    ),
    "median_of_ties": Row(P.median, given([1, 2, 2, 5, 2, 0], "float32"), since=3),
    "median_of_gaps": Row(
        lambda x: each(P, "median nanmedian", x, 1, mode="min"), GAPS, grad=False, since=3
    ),
    "reduce_as": Row(
        lambda x, y: [P.reduce_as(x, y), C.mean_all(x)], real(2, 3, 2), real(3, 1), since=3
    ),
    "searchsorted": Row(
        lambda edges, x: [P.searchsorted(edges, x), P.bucketize(x, edges[0], True, right=True)],
        given([[1, 3, 3, 7], [0, 2, 4, 6]], "float32"),
        given([[3, 0, 9, NAN], [4, 5, INF, -INF]], "float32"),
        grad=False,
    ),
    "histogram": Row(
        lambda x, n: [P.histogram(x, 3), P.histogram(n, 4, 1, 7), P.histogram(n * 0, 3)],
        real(3, 4),
        whole(12, high=9),
        grad=False,
    ),
    "density": Row(
        lambda x, weight: [P.histogram(x, 3, -1.5, 1.0, weight, d) for d in (False, True)],
        real(9),
        positive(9),
        grad=False,
        since=3,
    ),
    # Making and moving
    "series": Row(
        lambda x: [
            P.logspace(-1, 2, 3, 2.0) * x,
            P.logspace(x[0, :1], x[1, :1], 4),
            P.tril_indices(3, 4, -1),
            P.triu_indices(3, 2, 0, "int32"),
        ],
        M,
        grad=False,
    ),
    "closed_range": Row(
        lambda x: [P.range(1, 2, 0.5) * x, P.range(5, 0, -2, "int64"), P.range(0, 1, 0.1)],
        M,
        since=3,
    ),
    "diagonals": Row(
        lambda x, y: [
            P.diag_embed(y.detach(), -1, 2, 0),
            P.tensor.manipulation.fill_diagonal_tensor(x, y.detach(), 1, 2, 0),
        ],
        real(4, 2, 3),
        M,
    ),
    "crop": Row(
        lambda x, at: [P.crop(x, [2, -1], [1, 1]), P.crop(x, [1, 2], at)],
        real(3, 4),
        given([2, 1], "int32"),
    ),
    "multiplex": Row(
        lambda x, y, ids: [P.multiplex([x, y], ids % 2), P.shard_index(ids, 9, 2, 1)],
        M,
        M,
        given([[7], [4]], "int32"),
    ),
    "copies": Row(copies, M, grad=False),
    "fills": Row(
        lambda x: [
            kernel("fill", {"X": x}, kind="fill_any", value=2.5),
            [
                kernel("fill_diagonal", {"X": x}, value=9.0, offset=offset, wrap=wrap)
                for offset, wrap in [(0, False), (1, True), (-1, True)]
            ],
        ],
        real(7, 3),
    ),
}
