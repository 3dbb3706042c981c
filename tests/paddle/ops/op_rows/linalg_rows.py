"""Linear algebra. Of factors that are unique only up to a sign, the rows keep products."""

import paddle as P
from kernel import MAJOR, kernel
from paddle import linalg as L
from row import Row, complex_, given, real

SQUARE, TALL, SIDES = real(2, 3, 3), real(3, 2), real(3, 2)
# Its triangles differ, to show which is read.
DEFINITE = given([[4, 1, 0.5], [0.8, 3, -1], [0.3, -0.6, 2]], "float32")
RANK_TWO = given([[1, 2, 3], [2, 4, 6], [0.1, 0, 0.1], [0, 0, 0]], "float32")


def singular_values(x):
    (u, s, vh), (whole_u, _, _) = L.svd(x), L.svd(x, full_matrices=True)
    return s, u @ vh, u * u, whole_u[:, :2] ** 2, whole_u.detach() ** 2


def eigenvalues(x):
    values, vectors = L.eig(x)
    return values, vectors * vectors.conj(), L.eigvals(x.detach())


def hermitian(x):
    values, vectors = L.eigh(x, "U")
    return values, vectors * vectors, L.eigvalsh(x)


def pivoted(x):
    packed, pivots, info = L.lu(x, get_infos=True)
    permutation, lower, upper = L.lu_unpack(packed, pivots)
    return packed, pivots, info, permutation.detach(), lower, upper


def least_squares(x, y):
    solution, residuals, rank, _ = L.lstsq(x, y, driver="gelsy")
    return [
        [solution, rank, residuals] if MAJOR > 2 else [solution, rank],
        L.lstsq(x, y, driver="gelsd"),
        L.lstsq(x, y, driver="gels")[:2],
        L.lstsq(x.T, y[:2], driver="gels")[0],
    ]


ROWS = {
    "more_products": Row(
        lambda x, y: [
            P.mv(x, y[0]),
            L.multi_dot([y[:, 0], x, y.T, x]),
            P.kron(x, y[0]),
            P.cross(x, y),
            P.cross(x.T, y.T, axis=0),
            P.trace(P.stack([x, y]), 1, -2, 2),
            P.trace(x, 1, 1, 0),
        ],
        real(2, 3),
        real(2, 3),
    ),
    "baddbmm": Row(
        lambda a, x, y: P.baddbmm(a, x, y, 0.5, 2.0),
        real(2, 1, 3),
        real(2, 3, 2),
        real(2, 2, 3),
        since=3,
    ),
    "lengths": Row(
        lambda x, y: [
            [P.dist(x, y, p) for p in (2, 0, 1.5, float("inf"))],
            P.renorm(x, 2.0, 1, 1.7),
            kernel("squared_l2_norm", {"X": x}),
            kernel("clip_by_norm", {"X": x.detach()}, max_norm=1.0),
        ],
        real(2, 3),
        real(3),
    ),
    "unit_length": Row(
        lambda x: [P._C_ops.norm(x, 1, 1e-3, False)[0], P._C_ops.l1_norm(x)], real(2, 3), since=3
    ),
    "inverse": Row(
        lambda x: [P.inverse(x), L.matrix_power(x, -2), L.matrix_power(x, 3), L.det(x)], DEFINITE
    ),
    "slogdet": Row(L.slogdet, SQUARE),
    "slogdet_apart": Row(lambda x: list(P.compat.slogdet(x)), SQUARE, since=3),
    "solve": Row(
        lambda x, y: [
            L.solve(x, y),
            L.solve(x, y.T),
            L.triangular_solve(x, y),
            L.triangular_solve(x, y, upper=False, transpose=True),
            L.triangular_solve(x, y, unitriangular=True),  # the lower one has a wrong gradient
        ],
        SQUARE,
        SIDES,
    ),
    "cholesky": Row(lambda x: [L.cholesky(x), L.cholesky(x, upper=True)], DEFINITE),
    "cholesky_solve": Row(  # Paddle's gradient of the factor is wrong
        lambda x, y: [L.cholesky_solve(y, x), L.cholesky_solve(y, x, upper=True)],
        DEFINITE,
        SIDES,
        grad=False,
    ),
    "svd": Row(singular_values, TALL),
    "svdvals": Row(lambda x: L.svdvals(x), real(2, 2, 3), since=3),
    "qr": Row(lambda x: [L.qr(x), L.qr(x.T), L.qr(x.detach(), "r")], TALL),
    "lu": Row(pivoted, real(2, 3, 2)),
    "lu_solve": Row(
        lambda y, packed, pivots: [
            L.lu_solve(y, packed, pivots),
            L.lu_solve(y, packed, pivots, "T").detach(),  # whose gradient Paddle gets wrong
        ],
        SIDES,
        DEFINITE,
        given([3, 3, 3], "int32"),
        since=3,
    ),
    "eig": Row(eigenvalues, given([[1, -2, 0.5], [1.5, 1, 0.2], [0.3, 0.1, 3]], "float32")),
    "eigh": Row(hermitian, DEFINITE),
    "complex_matrices": Row(
        lambda z: [P.inverse(z), L.det(z), L.eigvalsh(z)], complex_(2, 2), since=3
    ),
    "matrix_rank": Row(
        lambda x, tol: [L.matrix_rank(x), L.matrix_rank(x, 0.5), L.matrix_rank(x, tol)],
        RANK_TWO,
        given([0.01, 9], "float32"),
        grad=False,
    ),
    "relative_rank": Row(
        lambda x: [
            L.matrix_rank(x, atol=0.01),
            L.matrix_rank(x, atol=0.01, rtol=0.1),
            L.matrix_rank(-x[:3], hermitian=True, rtol=0.1),
        ],
        RANK_TWO,
        grad=False,
        since=3,
    ),
    "lstsq": Row(least_squares, TALL, SIDES, grad=False),
}
