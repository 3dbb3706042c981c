"""Inverses, linear systems and factorisations, of the matrices in the last two axes.

Where `jax.numpy` would give NaN for a matrix that is singular or not definite, these raise.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import array, operands


def _adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def _diagonal(x: jax.Array) -> jax.Array:
    return jnp.diagonal(x, 0, -2, -1)


def _square(x: ArrayLike) -> jax.Array:
    if (x := array(x)).ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ArgumentError(f"The last two axes must be square, but the shape is {x.shape}.")
    return x


def _same_batch(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    if min(x.ndim, y.ndim) < 2 or x.shape[-2] != y.shape[-2]:
        raise ArgumentError(f"The matrices {x.shape} and {y.shape} need the same number of rows.")
    batch = jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return jnp.broadcast_to(x, batch + x.shape[-2:]), jnp.broadcast_to(y, batch + y.shape[-2:])


def _solved(x: jax.Array, y: jax.Array) -> jax.Array:
    """The matrices `z` with `x @ z == y`. One factorisation serves the check and the gradient."""
    x, y = _same_batch(x, y)
    packed, _, order = jax.lax.linalg.lu(jax.lax.stop_gradient(x))
    _faults.check(_diagonal(packed) == 0, "The matrix is singular, so it has no inverse.")
    return jax.lax.custom_linear_solve(
        lambda z: jnp.matmul(x, z, precision="highest"),
        y.astype(jnp.result_type(x, y)),
        lambda _, y: _substituted(packed, order, y, transpose=False),
        lambda _, y: _substituted(packed, order, y, transpose=True),
    )


def _substituted(packed: jax.Array, order: jax.Array, y: jax.Array, transpose: bool) -> jax.Array:
    """Solves with the LU factors `packed` of a matrix whose rows were taken in `order`."""
    step = functools.partial(
        jax.lax.linalg.triangular_solve,
        packed.astype(y.dtype),
        left_side=True,
        transpose_a=transpose,
    )
    if transpose:
        z = step(step(y), lower=True, unit_diagonal=True)
        return jnp.take_along_axis(z, jnp.argsort(order)[..., None], -2)
    return step(step(jnp.take_along_axis(y, order[..., None], -2), lower=True, unit_diagonal=True))


def solve(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> jax.Array:
    """The `z` with `x @ z == y`. A singular `x` is an error.

    `y` holds vectors if it has one axis, or the shape of `x` without its last.
    """
    x, y = _square(x), array(y)
    if y.ndim == 1 or y.shape == x.shape[:-1]:
        return _solved(x, y[..., None])[..., 0]
    return _solved(x, y)


def inverse(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """The inverse of each matrix. A singular one is an error."""
    return _solved(x := _square(x), jnp.eye(x.shape[-1], dtype=x.dtype))


def matrix_power(x: ArrayLike, n: int, *, name: str | None = None) -> jax.Array:
    """Each matrix to the power `n`, which may be negative unless one is singular."""
    return jnp.linalg.matrix_power(inverse(x) if n < 0 else _square(x), abs(n))


def triangular_solve(
    x: ArrayLike,
    y: ArrayLike,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> jax.Array:
    """The `z` with `x @ z == y`, from one triangle of `x`."""
    return jax.lax.linalg.triangular_solve(
        *_same_batch(_square(x), array(y)),
        left_side=True,
        lower=not upper,
        transpose_a=transpose,
        unit_diagonal=unitriangular,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _hermitian(x: jax.Array, upper: bool) -> jax.Array:
    """The matrix that one triangle of `x` stands for. Both triangles share its gradient."""
    lower = _adjoint(x) if upper else x
    return jnp.tril(lower) + _adjoint(jnp.tril(lower, -1))


@_hermitian.defjvp
def _hermitian_jvp(upper: bool, primals: Any, tangents: Any) -> Any:
    return _hermitian(*primals, upper), (tangents[0] + _adjoint(tangents[0])) / 2


def cholesky(x: ArrayLike, upper: bool = False, *, name: str | None = None) -> jax.Array:
    """The lower `l` with `l @ l.T == x`, or its transpose. Only that triangle of `x` is read.

    A matrix that is not positive definite is an error.
    """
    x = _hermitian(_square(x), upper)
    lower = jax.lax.linalg.cholesky(x, symmetrize_input=False)
    failed = ~(_diagonal(lower).real > 0).all(-1) & jnp.isfinite(x).all((-2, -1))
    _faults.check(failed, "The matrix is not positive definite, so it has no Cholesky factor.")
    return _adjoint(lower) if upper else lower


def cholesky_solve(x: ArrayLike, y: ArrayLike, upper: bool = False) -> jax.Array:
    """The `z` with `a @ z == x`, where `y` is `cholesky(a, upper)`."""
    lower = _adjoint(_square(y)) if upper else _square(y)
    return triangular_solve(_adjoint(lower), triangular_solve(lower, x, upper=False))


def lu(x: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The factors in one matrix, the row swaps, and the first zero pivot or 0; counted from 1."""
    packed, pivots, _ = jax.lax.linalg.lu(array(x))
    is_zero = _diagonal(packed) == 0
    info = jnp.where(is_zero.any(-1), is_zero.argmax(-1) + 1, 0)
    return packed, pivots + 1, info.astype(np.int32)


def _row_order(pivots: jax.Array, rows: int) -> jax.Array:
    message = f"The pivot {{}} is outside the range 1 to {rows}."
    _faults.check((pivots < 1) | (pivots > rows), message, pivots)
    return jax.lax.linalg.lu_pivots_to_permutation(pivots.astype(np.int32) - 1, rows)


def lu_unpack(x: ArrayLike, y: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `p`, `l` and `u` whose product is the matrix for which `lu` gave `x` and swaps `y`."""
    rows, inner = (x := array(x)).shape[-2], min(x.shape[-2:])
    permutation = jax.nn.one_hot(_row_order(array(y), rows), rows, dtype=x.dtype).mT
    lower = jnp.add(*operands(jnp.tril(x[..., :inner], -1), jnp.eye(rows, inner, dtype=x.dtype)))
    return permutation, lower, jnp.triu(x[..., :inner, :])


def lu_solve(b: ArrayLike, lu: ArrayLike, pivots: ArrayLike, trans: str = "N") -> jax.Array:
    """The `z` with `a @ z == b`, from what `lu` gave for `a`. With "T", for its transpose."""
    packed, b = _same_batch(_square(lu), array(b))
    order = jnp.broadcast_to(_row_order(array(pivots), b.shape[-2]), b.shape[:-1])
    return _substituted(packed, order, b, transpose=trans != "N")


def qr(x: ArrayLike, mode: str = "reduced") -> tuple[jax.Array, jax.Array]:
    """An orthogonal and an upper triangular factor. With "complete", the first is square."""
    rows, columns = (x := array(x)).shape[-2:]
    if rows < columns:  # for which JAX has no gradient
        q, r = jax.lax.linalg.qr(x[..., :rows])
        rest = jnp.matmul(_adjoint(q), x[..., rows:], precision="highest")
        return q, jnp.concatenate([r, rest], -1)
    q, r = jax.lax.linalg.qr(x, full_matrices=False)
    if mode != "complete" or rows == columns:
        return q, r
    zeros = jnp.zeros((*x.shape[:-2], rows - columns, columns), r.dtype)
    return _completed(q, x), jnp.concatenate([r, zeros], -2)


def _completed(basis: jax.Array, spanned: jax.Array) -> jax.Array:
    """`basis`, and columns orthogonal to `spanned` that make it square. Those have no gradient."""
    if basis.shape[-2] == basis.shape[-1]:
        return basis
    whole = jax.lax.linalg.qr(jax.lax.stop_gradient(spanned), full_matrices=True)[0]
    return jnp.concatenate([basis, whole[..., basis.shape[-1] :]], -1)


def svd(x: ArrayLike, full_matrices: bool = False) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `u`, `s` and `vh` with `u * s @ vh == x`. With `full_matrices`, two are square."""
    u, s, vh = jnp.linalg.svd(array(x), full_matrices=False)
    if full_matrices:
        u, vh = _completed(u, u), _completed(vh.mT, vh.mT).mT
    return u, s, vh


def eigh(x: ArrayLike, UPLO: str = "L") -> tuple[jax.Array, jax.Array]:
    """The rising eigenvalues of a Hermitian matrix, and its eigenvectors as columns.

    Only the triangle `UPLO`, "L" or "U", is read.
    """
    x = _hermitian(_square(x), UPLO == "U")
    vectors, values = jax.lax.linalg.eigh(x, symmetrize_input=False)
    return values, vectors


@jax.custom_jvp
def eig(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The complex eigenvalues of any square matrix, and its unit eigenvectors as columns."""
    values, vectors = jnp.linalg.eig(_square(x))
    return values, vectors


@eig.defjvp
def _eig_jvp(primals: Any, tangents: Any) -> Any:
    """A vector keeps its length. Its phase is arbitrary, so a loss must not depend on that."""
    values, vectors = eig(*primals)
    change = jnp.linalg.solve(vectors, tangents[0].astype(vectors.dtype) @ vectors)
    gaps = values[..., None, :] - values[..., None]
    turn = vectors @ (change * jnp.where(gaps == 0, 0, 1 / jnp.where(gaps == 0, 1, gaps)))
    stretch = (vectors.conj() * turn).sum(-2, keepdims=True).real
    return (values, vectors), (_diagonal(change), turn - vectors * stretch)


def matrix_rank(
    x: ArrayLike,
    hermitian: bool = False,
    atol: ArrayLike | None = None,
    rtol: ArrayLike | None = None,
) -> jax.Array:
    """How many singular values exceed both `atol`, and `rtol` times the largest.

    Unless `atol` is above zero, `rtol` is by default the rounding error of the longer side.
    """
    x = jax.lax.stop_gradient(array(x))
    sizes = abs(eigh(x)[0]) if hermitian else jnp.linalg.svdvals(x)
    atol = array(0.0 if atol is None else atol)
    if rtol is None:
        rtol = jnp.where(atol > 0, 0, jnp.finfo(sizes.dtype).eps * max(x.shape[-2:]))
    largest, atol, rtol = operands(sizes.max(-1, initial=0), atol, rtol)
    return jnp.greater(*operands(sizes, jnp.maximum(atol, rtol * largest)[..., None])).sum(-1)


def least_squares(x: jax.Array, y: jax.Array, rcond: float) -> tuple[jax.Array, ...]:
    """The shortest `z` that brings `x @ z` nearest `y`, and the rank and singular values of `x`.

    A singular value up to `rcond` times the largest counts as zero.
    """
    u, s, vh = svd((pair := _same_batch(x, y))[0])
    kept = s > s[..., :1] * (rcond if rcond >= 0 else jnp.finfo(s.dtype).eps)
    scale = jnp.where(kept, 1 / jnp.where(kept, s, 1), 0)
    return _adjoint(vh) @ (scale[..., None] * (_adjoint(u) @ pair[1])), kept.sum(-1), s


def least_squares_of_full_rank(x: jax.Array, y: jax.Array) -> jax.Array:
    """The first result of `least_squares`, by QR. A lower rank is an error."""
    x, y = _same_batch(x, y)
    is_wide = x.shape[-2] < x.shape[-1]
    q, r = qr(_adjoint(x) if is_wide else x)
    _faults.check(_diagonal(r) == 0, "The matrix lacks full rank, which the driver gels needs.")
    if is_wide:
        return q @ triangular_solve(_adjoint(r), y, upper=False)
    return triangular_solve(r, _adjoint(q) @ y)
