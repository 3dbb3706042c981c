"""A model with no flax in it works everywhere, by implementing `nn.Model` or through an adapter."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)
Y = X @ np.float32([1, -2])


class Line(nn.Model):
    """`gain * x @ w`. In train mode it counts its calls, and adds noise to `x`."""

    variables = nn.Variables(
        {"w": jax.ShapeDtypeStruct((2,), jnp.float32)},
        {"calls": jax.ShapeDtypeStruct((), jnp.int32)},
    )

    def __init__(self, gain=1.0):
        self.gain = gain

    def init(self, key, example):
        return {"w": jax.random.normal(key, (2,))}, {"calls": jnp.int32(0)}

    def run(self, params, buffers, function, training, key):
        net = copy.copy(self)
        net.w, net.training, net.key = self.gain * params["w"], training, key
        return function(net), {"calls": buffers["calls"] + 1} if training else {}

    def __call__(self, x):
        return (x + 1e-3 * jax.random.normal(self.key, x.shape) if self.training else x) @ self.w

    def magnitude(self, x):
        return self(x) if self(x).sum() > 0 else -self(x)


def loss_fn(net, x, y):
    return F.mse_loss(net(x), y)


def test_init_and_apply():
    params, buffers = jf.init(Line(), KEY)
    y, after = jf.apply(Line(), params, buffers, X)
    np.testing.assert_allclose(y, X @ params["w"], rtol=1e-6)
    noisy, trained = jf.apply(Line(), params, buffers, X, training=True, key=KEY)
    assert (after["calls"], trained["calls"]) == (0, 1) and not np.array_equal(noisy, y)
    with pytest.raises(jf.JaxfluidError, match="params lacks 'w'"):
        jf.apply(Line(), {}, buffers, X)
    assert jf.summary(Line(), X) == {"total_params": 3, "trainable_params": 2}
    loaded, _ = jf.from_state_dict(Line(), params | buffers)
    np.testing.assert_array_equal(loaded["w"], params["w"])


def test_a_program_converts_branches_and_notices_a_changed_attribute():
    model = Line()
    params, buffers = jf.init(model, KEY)
    program = jf.to_static(model.magnitude).eval()
    y, _ = program(params, buffers, X)
    assert program.model is model and y.sum() > 0
    model.gain = 2.0
    np.testing.assert_allclose(program(params, buffers, X)[0], 2 * y, rtol=1e-6)
    assert program.trace_count == 2


def test_minimize():
    optimizer = jf.optimizer.SGD(0.3)
    state = jf.TrainState.create(*jf.init(Line(), KEY), optimizer, KEY)
    step = jf.minimize(Line(), loss_fn, optimizer)
    for _ in range(40):
        state, _ = step(state, X, Y)
    np.testing.assert_allclose(state.params["w"], [1, -2], atol=1e-2)
    assert state.buffers["calls"] == 40


def test_the_trainer_trains_evaluates_and_exports(tmp_path):
    model = Line()
    trainer = jf.Trainer(
        model,
        loss_fn,
        jf.optimizer.SGD(0.3),
        (X, Y),
        eval_data=(X, Y),
        epochs=1,
        batch_size=1,
        save_inference_path=tmp_path,
        save_inference_input_spec=[jf.InputSpec([None, 2])],
        quiet=True,
    )
    trainer.run()
    assert trainer.model is model and trainer.context["state"].buffers["calls"] == 16
    program, params, buffers = jf.load_program(tmp_path / "0")
    trained = trainer.context["state"].params["w"]
    np.testing.assert_allclose(program(params, buffers, X)[0], X @ trained, rtol=1e-5)
    assert np.abs(X @ trained - Y).mean() < np.abs(Y).mean() / 2


def test_another_librarys_module_needs_only_an_adapter():
    @dataclasses.dataclass(frozen=True)
    class Foreign:
        w: np.ndarray

        def __call__(self, x):
            return x @ self.w

    @nn.find_model.register(Foreign)
    class Adapter(nn.Model):
        module = variables = None

        def __init__(self, module):
            self.module = module
            self.variables = nn.Variables({"w": jax.ShapeDtypeStruct((2,), jnp.float32)}, {})

        def init(self, key, example):
            return {"w": jnp.asarray(self.module.w)}, {}

        def run(self, params, buffers, function, training, key):
            return function(Foreign(params["w"])), {}

    module = Foreign(np.float32([1, -2]))
    program = jf.to_static(module)
    assert program.model is module and "of Foreign" in repr(program)
    np.testing.assert_allclose(program(*jf.init(module, KEY), X)[0], Y, atol=1e-6)
