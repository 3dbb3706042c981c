import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY, IDS = jax.random.key(0), np.arange(64) % 5
TARGETS = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")


def model(dtype):
    layers = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8)
    return nn.Sequential(*layers, compute_dtype=dtype)


def gradients(net, params, factors):
    """What SGD is given, for the loss times each of `factors`."""

    def loss(net, factor):
        return factor * F.mse_loss(net(IDS), TARGETS)

    def one_step(factor):
        optimizer = jf.optimizer.SGD(1.0)
        state = jf.TrainState.create(params, {}, optimizer, KEY)
        state = state.replace(opt_state=jf.optimizer.with_schedule(state.opt_state, 1 / factor))
        return jax.tree.map(np.subtract, params, step(state, np.float32(factor))[0].params)

    step = jf.minimize(net, loss, jf.optimizer.SGD(1.0))
    return list(map(one_step, factors))


@pytest.mark.parametrize("exported", [False, True])
def test_float16_gradients_neither_vanish_nor_overflow(exported, tmp_path):
    half, params = model("float16"), jf.init(model(None), KEY)[0]
    if exported:
        jf.save_program(half, params, {}, tmp_path / "half", [IDS])
        half = jf.load_program(tmp_path / "half")[0]
    (want,) = gradients(model(None), params, [1.0])
    for got in gradients(half, params, [1e-10, 1.0, 1e8]):
        for key, value in want.items():
            np.testing.assert_allclose(got[key], value, atol=0.02 * np.abs(value).max())
