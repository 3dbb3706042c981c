"""Several batches in one step give what one batch of all their rows does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid import optimizer as opt
from jaxfluid.errors import ArgumentError, ArgumentTypeError

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")

RNG = np.random.default_rng(0)
IDS, Y = RNG.integers(0, 9, (2, 14)), RNG.normal(size=(2, 14)).astype("float32")
KEY = jax.random.key(0)


class Net(nn.Layer):
    sparse: bool

    def setup(self):
        self.embed, self.fc = nn.Embedding(20, 3, sparse=self.sparse), nn.Linear(3, 1)

    def __call__(self, ids):
        return self.fc(self.embed(ids))[:, 0]


def error(net, x, y):
    return ((net(x) - y) ** 2).mean()


def split(*arrays):
    return [tuple(x[i : i + 4] for x in arrays) for i in range(0, 14, 4)]


@pytest.mark.parametrize("sparse", [False, True])
def test_four_batches_with_a_short_one_equal_one_of_their_size(sparse):
    rate = opt.lr.ExponentialDecay(0.1, 0.5)
    adam = opt.Adam(rate, epsilon=1e-3, grad_clip=opt.ClipGradByGlobalNorm(0.1), weight_decay=0.1)
    whole = parts = jf.TrainState.create(*jf.init(Net(sparse), KEY), adam, KEY)
    step = jf.minimize(Net(sparse), error, adam, donate=False)
    for ids, y in zip(IDS, Y, strict=True):
        whole, loss = step(whole, ids, y)
        parts, losses = step.accumulate(parts, split(ids, y))
        assert np.average(losses, weights=[4, 4, 4, 2]) == pytest.approx(float(loss), rel=1e-5)
    for a, b in zip(*(jax.tree.leaves(s.replace(key=None)) for s in (whole, parts)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)

    ids = np.where(np.arange(14) == 13, 77, IDS[0])
    after, losses = step.accumulate(parts, split(ids, Y[0]))
    with pytest.raises(ArgumentError, match="77"):
        step.check()
    assert np.isnan(losses).all() and after.step == 2
    jax.tree.map(np.testing.assert_array_equal, after.params, parts.params)


def test_weights_buffers_and_keys_go_batch_by_batch():
    def loss_fn(net, x):
        out = net(x)
        return out.sum() * 0 + x.mean() * net.layers_bias(), out

    class Noisy(nn.Layer):
        def setup(self):
            self.norm, self.drop = nn.BatchNorm1D(1, momentum=0.5), nn.Dropout(0.5)

        def __call__(self, x):
            return self.drop(self.norm(x) * 0 + 1)

        def layers_bias(self):
            return self.norm.bias.sum()

    sgd = opt.SGD(1.0)
    state = jf.TrainState.create(*jf.init(Noisy(), KEY), sgd, KEY)
    step = jf.minimize(Noisy(), loss_fn, sgd, has_aux=True)
    batches = [(jnp.full((32, 1), value),) for value in (4.0, 8.0)]
    state, results = step.accumulate(state, batches, weights=[3, 1])
    assert state.params["norm.bias"].item() == pytest.approx(-5)
    assert state.buffers["norm._mean"].item() == pytest.approx(4 / 4 + 8 / 2)
    assert (results[0][1] != results[1][1]).any()
    with pytest.raises(ArgumentError, match="above 0"):
        step.accumulate(state, batches, weights=[1])
    with pytest.raises(ArgumentTypeError, match="each a tuple"):
        step.accumulate(state, batches[0])
