"""Control flow around, and inside, layers that write buffers and draw random numbers."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")
KEY = jax.random.key(0)


class Gate(nn.Layer):
    def setup(self):
        self.fc, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Dropout(0.3)

    def __call__(self, x):
        if x.mean() > 0:
            return self.drop(self.norm(self.fc(x)))
        return self.drop(self.drop(x)) + 1


class Net(nn.Layer):
    def setup(self):
        self.gate, self.last = nn.Sequential(Gate()), nn.Dropout(0.3)

    @jf.declarative(max_loop_steps=5)
    def repeat(self, x, times):
        for _ in range(times):
            x = self.last(self.gate(x))
        return x

    def __call__(self, x, times):
        return self.last(self.repeat(x, times))


@pytest.mark.parametrize("training", [True, False])
def test_values_buffers_and_gradients_are_the_eager_ones(training):
    model = Net()
    params, buffers = jf.init(model, KEY)
    program = jf.to_static(model).train() if training else jf.to_static(model).eval()

    def gradient(call):
        def loss(params, x, times):
            y, new = call(params, buffers, x, times, key=KEY)
            return jnp.sin(y).sum(), new

        return jax.value_and_grad(loss, has_aux=True)

    captured = jax.jit(gradient(program))
    eager = gradient(lambda *args, key: jf.apply(model, *args, training=training, key=key))
    for shift, times in ((1, 0), (1, 3), (-2, 4)):
        x = jax.random.normal(KEY, (6, 4)) + shift
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4),
            captured(params, x, times),
            eager(params, x, times),
        )


def test_stock_dropout_draws_a_new_mask_in_each_step_of_a_loop():
    class Stock(nn.Layer):
        @linen.compact
        def __call__(self, x, times):
            drop, total = linen.Dropout(0.5, deterministic=False), 0
            for _ in range(times):
                total += drop(x)
            return total

    total, _ = jf.to_static(Stock())({}, {}, np.ones(64, "f"), np.int32(2), key=KEY)
    assert set(total.tolist()) == {0, 2, 4}


def test_minimize_converts_the_model_and_the_loss():
    def loss_fn(net, x):
        loss = net(x).sum() ** 2
        while loss > 1:
            loss = loss / 4
        return loss

    model, optimizer, x = nn.Linear(2, 1), jf.optimizer.SGD(0.5), jnp.float32([[9, 7]])
    params, buffers = jf.init(model, KEY)
    step = jf.minimize(jf.to_static(model, max_loop_steps=9), loss_fn, optimizer)
    state, _ = step(jf.TrainState.create(params, buffers, optimizer, KEY), x)
    grads = jax.grad(lambda p: jf.apply(model, p, buffers, x, method=loss_fn)[0])(params)
    np.testing.assert_allclose(
        state.params["weight"], params["weight"] - 0.5 * grads["weight"], 1e-5
    )
