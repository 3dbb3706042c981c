import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import utils


def test_lists():
    assert [utils.to_list(x) for x in (None, 0, "ab", (1, 2), [])] == [
        None,
        [0],
        ["ab"],
        [1, 2],
        [],
    ]
    nested = [[1, [2]], [], [3]]
    assert utils.flatten_list(nested) == ([1, [2], 3], [2, 0, 1])
    assert utils.restore_flatten_list(*utils.flatten_list(nested)) == nested


def test_to_numpy_gives_a_copy_that_can_be_written():
    array = jnp.ones(2, jnp.bfloat16)
    copy = utils.to_numpy(array)
    copy[0] = 5
    assert (type(copy), copy.dtype, array[0]) == (np.ndarray, jnp.bfloat16, 1)


def test_extract_args():
    assert utils.extract_args(lambda a, /, b=1, *rest, c, **more: None) == ["a", "b"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: utils.flatten_list([[1], 2]),
        lambda: utils.flatten_list("ab"),
        lambda: utils.restore_flatten_list([1, 2], [1]),
        lambda: utils.restore_flatten_list([1], [2, -1]),
        lambda: utils.to_numpy("1"),
        lambda: jax.jit(utils.to_numpy)(1.0),
        lambda: utils.extract_args(3),
    ],
)
def test_wrong_input_raises(call):
    with pytest.raises(jf.JaxfluidError):
        call()
