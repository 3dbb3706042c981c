"""What the rows recorded from Paddle leave out: errors, and the gradients that it gets wrong."""

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("compile_quickly")
A = np.array([[4, 1, 0.5], [0.8, 3, -1], [0.3, -0.6, 2]], "float32")
B = np.array([[1, -2], [0.5, 3], [2, 1]], "float32")
SINGULAR = np.array([[1, 2], [2, 4]], "float32")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (F.inverse, "singular"),
        (lambda x: F.solve(x, x[0]), "singular"),
        (F.cholesky, "not positive definite"),
    ],
)
def test_a_matrix_without_an_answer_is_an_error_in_compiled_code(call, words):
    with pytest.raises(ArgumentError, match=words):
        jf.to_static(call)(SINGULAR)


def unit_lower(a):
    return np.tril(a, -1) + np.eye(3)


@pytest.mark.parametrize(
    ("call", "system"),
    [
        (lambda a: F.cholesky_solve(B, a), lambda a: np.tril(a) @ np.tril(a).T),
        (lambda a: F.triangular_solve(a, B, upper=False, unitriangular=True), unit_lower),
        (
            lambda a: F.lu_solve(B, a, np.array([2, 2, 3]), "T"),
            lambda a: (unit_lower(a) @ np.triu(a))[[1, 0, 2]].T,
        ),
    ],
)
def test_gradients_are_numpys_finite_differences(call, system):
    def loss(a):
        return (np.linalg.solve(system(a), B) ** 2).sum()

    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    expected = [(loss(A + step) - loss(A - step)) / 2e-6 for step in steps]
    found = jax.jit(jax.grad(lambda a: (call(a) ** 2).sum()))(A)
    np.testing.assert_allclose(np.ravel(found), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.inverse(B), "must be square"),
        (lambda: F.solve(A, B.T), "same number of rows"),
        (lambda: F.cross(SINGULAR, SINGULAR), "an axis of size 3"),
        (lambda: F.frame(A, 4, 1), "frames of 4 from a signal of 3"),
        (lambda: F.kthvalue(A, 4), "k must be from 1"),
        (lambda: F.histogram(A * np.inf), "must be finite"),
        (lambda: F.crop(A, [2, 2], [0, 2]), "crop of 2 from 2 does not fit"),
        (lambda: F.multiplex([A, A], np.array([0, 2, 1])), "index 2 is outside"),
        (lambda: F.shard_index(np.array([9]), 9, 2, 0), "id 9 is outside"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(ArgumentError, match=words):
        call()
