"""Selections whose size depends on the data, against NumPy's."""

import jax
import numpy as np
import pytest

from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError, CaptureError

pytestmark = pytest.mark.usefixtures("compile_quickly")
X = np.array([[3, 0, 1], [0, 7, 3], [3, 0, 1], [0, 7, 2]], "float32")
CALLS = {
    "nonzero": (F.nonzero, np.argwhere(X)),
    "masked_select": (lambda x, **size: F.masked_select(x, x[0] > 0, **size), X[:, ::2].ravel()),
    "unique": (lambda x, **size: F.unique(x, axis=0, **size), np.unique(X, axis=0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_compiled_code_needs_a_size_and_gets_zeros_and_a_count(name):
    call, expected = CALLS[name]
    found, count = jax.jit(lambda x: call(x, size=14))(X)
    found = np.asarray(found)
    assert (len(found), count) == (14, len(expected))
    np.testing.assert_array_equal(found[: len(expected)], expected)
    assert not found[len(expected) :].any()
    with pytest.raises(CaptureError, match="Give it size="):
        jax.jit(call)(X)


def test_without_a_size_the_shapes_are_exact():
    found = F.unique(X, True, True, True), F.nonzero(X, as_tuple=True)
    expected = np.unique(X.ravel(), True, True, True), np.nonzero(X)
    np.testing.assert_equal(jax.device_get(found), expected)


def test_more_than_the_size_is_an_error():
    with pytest.raises(ArgumentError, match="finds 8, but size is 7. Raise size"):
        F.masked_select(X, X > 0, size=7)


def test_each_mapped_row_has_its_own_count_and_gradient():
    def loss(x):
        values, counts = jax.vmap(lambda row: F.masked_select(row, row > 2, size=3))(x)
        return (values**2).sum(), counts

    gradient, counts = jax.jit(jax.grad(loss, has_aux=True))(X)
    np.testing.assert_array_equal(counts, (X > 2).sum(1))
    np.testing.assert_array_equal(gradient, 2 * X * (X > 2))
