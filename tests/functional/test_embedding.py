import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F

pytestmark = pytest.mark.usefixtures("compile_quickly")

TABLE = jnp.arange(10.0).reshape(5, 2)


@pytest.mark.parametrize("bad", [-1, 5, 2**32 + 3])
def test_a_known_bad_id_is_an_error(bad):
    with pytest.raises(jf.JaxfluidError, match=f"id {bad} is outside the range 0 to 4"):
        F.embedding(np.array([0, bad]), TABLE)


@pytest.mark.parametrize("bad", [-1, 5])
def test_a_traced_bad_id_is_an_error(bad):
    with pytest.raises(jf.JaxfluidError, match=f"id {bad} is outside"):
        jf.to_static(F.embedding)(jnp.array([4, bad]), TABLE)


def test_padding_reads_as_zero_and_has_no_gradient():
    def look(table):
        return F.embedding([4, 1], table, padding_idx=-1)

    assert look(TABLE).tolist() == [[0, 0], [2, 3]]
    assert jax.grad(lambda t: look(t).sum())(TABLE)[:, 0].tolist() == [0, 1, 0, 0, 0]


def test_float_ids_are_refused():
    with pytest.raises(TypeError, match="must be an integer"):
        F.embedding(np.array([1.0]), TABLE)


@pytest.mark.parametrize("flag", [True, False])
def test_a_bool_is_no_padding_idx(flag):
    with pytest.raises(jf.JaxfluidError, match=f"write sparse={flag}"):
        F.embedding([0, 1], TABLE, flag)
