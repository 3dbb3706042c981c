"""`name=` and keys. fixtures/keys-from-names is a state of `Named` from when names made keys."""

from pathlib import Path

import flax.linen as linen
import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")

OLD = Path(__file__).parent / "fixtures" / "keys-from-names"
X = np.float32([[1], [2], [4]])


class Block(nn.Layer):
    def setup(self):
        self.fc = nn.Linear(1, 1, bias_attr=False, name="inner")

    def __call__(self, x):
        return self.fc(x)


class Named(nn.Layer):
    def setup(self):
        self.fc1 = nn.Linear(1, 1, bias_attr=False, name="fc0")
        self.fc2 = nn.Linear(1, 1, bias_attr=False, name="fc1")
        self.seq = nn.Sequential(Block(name="block"), nn.BatchNorm(1, name="bn"), name="stack")
        self.rest = [linen.remat(Block)(name="saved")]

    def __call__(self, x):
        return self.rest[0](self.seq(self.fc2(self.fc1(x) + 1)))


def keys(model, *inputs):
    return sorted(jax.eval_shape(lambda: jf.init(model, jax.random.key(0), *inputs))[0])


@pytest.mark.parametrize("base", [nn.Layer, linen.Module])
def test_a_name_changes_no_key_and_may_repeat(base):
    class Holder(nn.Layer):
        child: nn.Layer

    class Net(base):
        label: str | None

        def setup(self):
            def fc():
                return nn.Linear(1, 1, bias_attr=False, name=self.label)

            self.a, self.b, self.held = fc(), fc(), Holder(fc(), name=self.label)
            self.plain, self.by_key = [fc(), fc()], {"k": fc()}
            self.seq = nn.Sequential(fc(), ("last", fc()), name=self.label)
            self.list = nn.LayerList([fc(), self.a], name=self.label)
            self.encoder = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(2, 1, 2, name=self.label), 2, name=self.label
            )

    expected = keys(Net(None))
    assert {"a.weight", "held.child.weight", "seq.0.weight", "list.0.weight"} < set(expected)
    for label in ("b", "res2a.branch"):
        assert keys(Net(label)) == expected
    assert keys(nn.Sequential(nn.Linear(1, 1, name="x"))) == ["0.bias", "0.weight"]


class Compact(linen.Module):
    def setup(self):
        self.stock = linen.Dense(1, use_bias=False, name="dense")

    @linen.compact
    def __call__(self, x):
        return Block(name="block")(self.stock(x))


def test_linen_keeps_its_own_naming():
    assert keys(Compact(), X) == ["block.fc.weight", "dense.kernel"]
    old = {"block.inner.weight": 1, "dense.kernel": 2}
    assert nn.upgrade_keys(Compact(), old, X) == {"block.fc.weight": 1, "dense.kernel": 2}


def test_weights_under_keys_from_names_load():
    old, _ = jf.load_persistables(OLD)
    params, buffers = jf.from_state_dict(Named(), old)
    assert (params["fc1.weight"], params["fc2.weight"]) == (old["fc0.weight"], old["fc1.weight"])
    output, _ = jf.apply(Named(), params, buffers, X)
    np.testing.assert_allclose(output[:, 0], [4.2138143, 5.123461, 6.9427543], 1e-5)
    again, _ = jf.from_state_dict(Named(), params | buffers)  # "fc1" is now the attribute
    assert jax.tree.all(jax.tree.map(np.array_equal, again, params))


@pytest.mark.parametrize("upgrades", [0, 2])
def test_a_state_under_keys_from_names_resumes(upgrades):
    state = jf.load(OLD)
    with pytest.raises(jf.JaxfluidError, match="upgrade_keys"):
        jf.apply(Named(), state.params, state.buffers, X)
    for _ in range(upgrades):  # or the step does it
        state = nn.upgrade_keys(Named(), state)
    step = jf.minimize(
        Named(), lambda net, x: ((net(x) - x) ** 2).mean(), jf.optimizer.Momentum(0.1)
    )
    for expected in (1.2865322, 0.43855786):  # as the run that saved it went on
        state, loss = step(state, X)
        np.testing.assert_allclose(loss, expected, 1e-4)
