"""Equinox modules as models and as children, against Equinox itself."""

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("compile_quickly")
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(1, size=(8, 2)).astype("float32")


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, 1e-4, 1e-6)


def mlp():
    return eqx.nn.Sequential([eqx.nn.MLP(2, 2, 4, 1, key=KEY), eqx.nn.Dropout(0.2)])


def loss_fn(net, x):
    return ((jax.vmap(net)(x, key=jax.random.split(nn.next_key(), len(x))) - x) ** 2).mean()


def test_an_mlp_trains_resumes_bit_for_bit_and_comes_back(tmp_path):
    def trainer(epochs, folder):
        options = {"epochs": epochs, "batch_size": 4, "save_dir": tmp_path / folder, "quiet": True}
        return jf.Trainer(mlp(), loss_fn, jf.optimizer.Adam(0.1), X, X, **options)

    trainer(1, "a").run()
    resumed, straight = trainer(3, "a").run(resume=True), (whole := trainer(3, "b")).run()
    np.testing.assert_equal(*jax.device_get((resumed.params, straight.params)))
    trained = eqx.nn.inference_mode(jf.to_module(mlp(), resumed.params, resumed.buffers))
    close(whole.history[-1]["loss"], ((jax.vmap(trained)(X) - X) ** 2).mean())
    assert whole.history[-1]["loss"] < whole.history[0]["loss"]


def test_a_program_passes_its_key_and_its_mode_on():
    state, program = jf.init(mlp(), KEY), jf.to_static(mlp())
    for key in map(jax.random.key, range(3)):
        close(program(*state, X[0], key=key)[0], mlp()(X[0], key=key))
    close(program.eval()(*state, X[0])[0], eqx.nn.inference_mode(mlp())(X[0]))
    with pytest.raises(ArgumentError, match="under vmap"):
        jf.apply(mlp(), *state, key=KEY, method=lambda _: jax.vmap(lambda _: nn.next_key())(X))


def batched(net, x, state):
    return jax.vmap(net, (0, None), (0, None), axis_name="batch")(x, state)


def with_statistics(net, x):
    y, state = batched(net, x, nn.get_state())
    nn.set_state(state)
    return y


def test_batch_norms_state_is_the_buffers():
    pair = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    params, buffers = jf.init(pair, KEY)
    y, buffers = jf.to_static(pair, method=with_statistics)(params, buffers, X)
    ours = jf.to_module(pair, params, buffers)
    with pytest.raises(ArgumentError, match="set_state"):
        jf.apply(
            pair, params, buffers, training=True, method=lambda n: batched(n, X, nn.get_state())
        )
    with pytest.raises(ArgumentError, match="Pass method="):
        jf.apply(pair, params, buffers, X)
    with pytest.raises(ArgumentError, match=r"\(module, state\)"):
        jf.init(pair[0], KEY)
    wanted, state = batched(pair[0], X, pair[1])
    close(y, wanted)
    inference = eqx.nn.inference_mode
    close(batched(inference(ours[0]), X, ours[1])[0], batched(inference(pair[0]), X, state)[0])


class Outer(nn.Layer):
    def setup(self):
        self.inner = mlp()

    def __call__(self, x):
        keys = jax.random.split(self.next_key(), len(x)) if self.training else None
        return jax.vmap(self.inner)(x, key=keys)


def test_a_module_is_a_child_of_our_layers():
    params, buffers = jf.init(Outer(), KEY)
    assert "inner.layers.0.layers.1.weight" in params
    close(jf.apply(Outer(), params, buffers, X)[0], jax.vmap(eqx.nn.inference_mode(mlp()))(X))
    dropped = jf.to_static(Outer())(params, buffers, X, key=KEY)[0] == 0
    assert len({*map(tuple, dropped.tolist())}) > 1


@pytest.mark.parametrize("model", [mlp(), nn.Sequential(mlp())], ids=["alone", "child"])
def test_its_products_can_be_narrowed(model):
    def call(net, x):
        return (net[0] if isinstance(net, nn.Layer) else net)(x, key=nn.next_key())

    narrow = jf.to_static(jf.tuning.tune(model, compute_dtype="bfloat16"), method=call).eval()
    arguments = *jf.init(model, KEY), X[0]
    assert "bf16" in narrow.stablehlo(*arguments, key=KEY)
    wanted = eqx.nn.inference_mode(mlp())(X[0])
    np.testing.assert_allclose(narrow(*arguments, key=KEY)[0], wanted, atol=0.02)
