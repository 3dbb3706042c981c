import jax.numpy as jnp
import numpy as np
import pytest

from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError


@pytest.mark.parametrize("make", [int, np.uint8, np.array, jnp.int32])
def test_any_integer_scalar_is_a_whole_number(make):
    number = whole_number("k", make(2))
    assert (number, type(number)) == (2, int)


@pytest.mark.parametrize("value", [0, 2.0, "2", None, True, np.array(True), np.array([2, 3])])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(ArgumentError, match="k is .* at least 1"):
        whole_number("k", value)
