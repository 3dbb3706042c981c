"""Lengths, determinants, linear systems and factorisations."""

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Tensor, bind, selecting, unary
from jaxfluid.paddle.ops._norm import l2_normalize
from jaxfluid.paddle.ops._table import OpContext, op

_TRIANGLES = {"UPLO": ["L", "U"]}

bind(F.dist, "dist(X, Y) -> Out", "dist(x, y)")
bind(F.renorm, "renorm")
bind(F.clip_by_norm, "clip_by_norm")
unary("squared_l2_norm")(lambda x: jnp.square(x).sum())
unary("l1_norm")(lambda x: F.abs(x).sum())
op(pir="norm(x) -> Out, Norm")(l2_normalize)

op("determinant(Input) -> Out", pir="det(x)")(lambda x: jnp.linalg.det(x))
op("slogdeterminant(Input) -> Out", pir="slogdet(x)")(lambda x: jnp.stack(jnp.linalg.slogdet(x)))
op(pir="slogdet_v2(x) -> Sign, Log")(lambda x: tuple(jnp.linalg.slogdet(x)))
bind(F.inverse, "inverse(Input) -> Output", "inverse(x)")
bind(F.matrix_power, "matrix_power")
for _name in ("solve", "triangular_solve", "cholesky_solve"):
    bind(getattr(F, _name), f"{_name}(X, Y) -> Out", f"{_name}(x, y)")

bind(F.cholesky, "cholesky")
bind(F.svd, "svd(X) -> U, S, VH", "svd(x)")
op(pir="svdvals(x)")(lambda x: jnp.linalg.svdvals(x))
bind(F.qr, "qr(X) -> Q, R", "qr(x)", only={"mode": ["reduced", "complete", "r"]})
bind(
    F.lu, "lu(X) -> Out, Pivots, Infos", "lu(x)", rename={"pivots": "pivot"}, only={"pivot": [True]}
)
bind(
    F.lu_unpack,
    "lu_unpack(X, Pivots) -> Pmat, L, U",
    "lu_unpack(x, y)",
    ignore="unpack_ludata unpack_pivots",  # without which Paddle leaves those results unset
)
op("eig(X) -> Eigenvalues, Eigenvectors", pir="eig(x)")(lambda x: F.eig(x))
unary("eigvals")(lambda x: jnp.linalg.eigvals(x))
bind(
    F.eigh,
    "eigh|eigvalsh(X) -> Eigenvalues, Eigenvectors",
    "eigh|eigvalsh(x)",
    rename={"uplo": "UPLO"},
    only=_TRIANGLES,
)


@op(pir="lu_solve(b, lu, pivots)", only={"trans": ["N", "T"]})
def lu_solve(b: Tensor, lu: Tensor, pivots: Tensor, *, trans: str = "N") -> Tensor:
    return F.lu_solve(b, lu, pivots, trans)


@selecting("matrix_rank(X, TolTensor) -> Out", pir=["matrix_rank(x)", "matrix_rank_tol(x, given)"])
def matrix_rank(
    x: Tensor,
    given: Tensor = None,
    *,
    tol: float = 0.0,
    use_default_tol: bool = True,
    hermitian: bool = False,
) -> Tensor:
    if use_default_tol:
        return F.matrix_rank(x, hermitian, atol=given)
    return F.matrix_rank(x, hermitian, atol=tol if given is None else given, rtol=0.0)


@selecting(pir="matrix_rank_atol_rtol(x, atol, rtol)")
def relative_rank(
    x: Tensor, atol: Tensor, rtol: Tensor = None, *, hermitian: bool = False
) -> Tensor:
    return F.matrix_rank(x, hermitian, atol, rtol)


@op(
    "lstsq(X, Y) -> Solution, Residuals, Rank, SingularValues",
    pir="lstsq(x, y, rcond)",
    only={"driver": ["gels", "gelsy", "gelsd", "gelss"]},
)
def lstsq(
    x: Tensor, y: Tensor, *, ctx: OpContext, rcond: float = 0.0, driver: str = "gels"
) -> tuple[Tensor, ...]:
    solution, rank, singular_values = F.least_squares(x, y, rcond)
    if driver == "gels":
        solution = F.least_squares_of_full_rank(x, y)
    residuals = jnp.square(x @ solution - y).sum(-2)
    if x.shape[-2] <= x.shape[-1] or (driver == "gelsy" and ctx.release >= (3, 1)):
        residuals = jnp.zeros(0, x.dtype)
    return solution, residuals, rank, singular_values
