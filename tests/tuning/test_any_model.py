"""`compute_dtype` reaches products that no layer of ours makes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid.errors import ArgumentTypeError, JaxfluidWarning

pytestmark = pytest.mark.usefixtures("compile_quickly")

W, X = np.float32([[1 + 2**-10]]), np.float32([[3]])  # bfloat16 rounds that weight to 1


class Plain(nn.Model):
    variables = nn.Variables({"w": jax.ShapeDtypeStruct((1, 1), "float32")}, {})

    def __init__(self, function):
        self.function = function

    def init(self, key, example):
        return {"w": W}, {}

    def run(self, params, buffers, function, training, key):
        return function(lambda x: self.function(params["w"], x)), {}


class Own(nn.Layer):
    def setup(self):
        self.w = self.create_parameter("w", [1, 1])

    def __call__(self, x):
        return jnp.matmul(x, self.w)


def nested(w, x):
    def body(x, _):
        return jax.lax.cond(x.sum() > 0, jax.checkpoint(lambda x: x @ w), jnp.sin, x), None

    return jax.jit(lambda x: jax.lax.scan(body, x, length=2)[0])(x)


@pytest.mark.parametrize(("model", "slope"), [(Plain(nested), 6), (Own(), 3)])
def test_products_are_rounded_wherever_they_are(model, slope):
    tuned = jf.tuning.tune(model, compute_dtype="bfloat16")
    assert jf.apply(tuned, {"w": W}, {}, X)[0] == 3
    sgd = jf.optimizer.SGD(1.0)
    state = jf.TrainState.create({"w": W}, {}, sgd, jax.random.key(0))
    state, loss = jf.minimize(tuned, lambda net, x: net(x).sum(), sgd)(state, X)
    assert loss == 3 and state.params["w"] == W - slope


def test_a_layer_of_ones_own_is_narrowed_as_a_child_unless_it_opts_out():
    for dtype, expected in ((None, 3), ("float32", X @ W)):
        tuned = jf.tuning.tune(nn.Sequential(Own(compute_dtype=dtype)), compute_dtype="bfloat16")
        assert jf.apply(tuned, {"0.w": W}, {}, X)[0] == expected


def test_what_stays_in_float32_is_not_silent():
    custom = jax.custom_jvp(jnp.matmul)
    custom.defjvps(None, None)
    for function, words in ((jnp.add, "no matrix product"), (custom, "custom_jvp")):
        with pytest.warns(JaxfluidWarning, match=words):
            jf.apply(jf.tuning.tune(Plain(function), compute_dtype="bfloat16"), {"w": W}, {}, X)

    class Branching(Own):
        def __call__(self, x):
            return x if jnp.sum(x) > 0 else -x

    with pytest.warns(JaxfluidWarning, match="eager call of Branching"):
        jf.apply(jf.tuning.tune(Branching(), compute_dtype="bfloat16"), {"w": W}, {}, X)
    with pytest.raises(ArgumentTypeError, match="keep_in_eval"):
        jf.tuning.tune(Plain(jnp.add), keep_in_eval="w")
