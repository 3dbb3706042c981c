"""Steps of convolutional models on a CPU, against the gradient that JAX takes of the model."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")
KEY, OPTIMIZER = jax.random.key(0), jf.optimizer.SGD(1.0)
X = np.random.default_rng(0).normal(size=(2, 4, 9, 7)).astype("float32")


class Net(nn.Layer):
    def setup(self):
        self.first, self.norm = nn.Conv2D(4, 6, 1), nn.BatchNorm2D(6)
        self.last = nn.Conv2D(5, 5, (1, 2), groups=5)

    def __call__(self, x):
        left, right = jnp.split(F.relu(self.norm(self.first(x))), [2], 1)
        y = jnp.concatenate([right[:, 1:] * right.max(2, keepdims=True)[:, :3], left], 1)
        y = jnp.pad(y[:, :, 1::2], ((0, 0), (0, 0), (1, 2), (0, 1)))
        return jnp.sin(self.last(F.hardswish(y)).sum(2).mean(0) * jnp.arange(7.0)[None]).sum()


@pytest.mark.slow
def test_a_step_and_its_own_derivative_are_the_models():
    params, buffers = jf.init(Net(), KEY)
    step = jf.minimize(Net(), lambda net, x: net(x), OPTIMIZER, donate=False)
    state = jf.TrainState.create(params, buffers, OPTIMIZER, KEY)

    def plain(x):
        grads = jax.grad(lambda p: jf.apply(Net(), p, buffers, x, training=True)[0])(params)
        return jax.tree.map(jnp.subtract, params, grads)

    def slope(function):
        return jax.jit(lambda x: jax.jvp(function, [x], [x[::-1]]))(X)

    wanted, stepped = slope(plain), lambda x: step(state, x)[0].params
    for found, expected in zip([stepped(X), slope(stepped)[1]], wanted, strict=True):
        for key in params:
            np.testing.assert_allclose(found[key], expected[key], rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU's step is rewritten.")
def test_no_activation_is_transposed_between_two_convolutions():
    model = nn.Sequential(nn.Conv2D(4, 6, 1), nn.BatchNorm2D(6), nn.ReLU(), nn.Conv2D(6, 5, 1))
    step = jf.minimize(model, lambda net, x: jnp.square(net(x)).mean(), OPTIMIZER)
    text = step.lower(jf.TrainState.create(*jf.init(model, KEY), OPTIMIZER, KEY), X).as_text()
    assert "tensor<2x9x7x6xf32>" in text
    assert not re.search(r"transpose .*\(tensor<2x9x7x6xf32>\)", text)
