import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


class Net(nn.Layer):
    def setup(self):
        self.fc = nn.Sequential(nn.Linear(3, 4, act="tanh"), nn.Dropout(0.5), nn.Linear(4, 2))
        self.spare = nn.Linear(2, 2, bias_attr=False)
        self.calls = self.create_buffer("calls", lambda: 0)

    def __call__(self, x):
        self.calls.value += self.training
        return self.fc(x)


class Stock(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=not nn.is_training(), name="bn")(x)
        scale = self.variable("extra", "scale", jnp.ones, ())
        return linen.Dense(2, name="out")(x) * scale.value


def test_init_gives_paddles_keys_in_order_and_covers_unused_layers():
    params, buffers = jf.init(Net(), KEY)
    assert [(key, value.shape) for key, value in params.items()] == [
        ("fc.0.weight", (3, 4)),
        ("fc.0.bias", (4,)),
        ("fc.2.weight", (4, 2)),
        ("fc.2.bias", (2,)),
        ("spare.weight", (2, 2)),
    ]
    assert list(buffers) == ["calls"]


def test_apply_matches_numpy_and_switches_mode():
    params, buffers = jf.init(Net(), KEY)
    y, unchanged = jf.apply(Net(), params, buffers, X)
    np.testing.assert_allclose(y, np.tanh(X @ params["fc.0.weight"]) @ params["fc.2.weight"], 1e-4)
    dropped, updated = jf.apply(Net(), params, buffers, X, training=True, key=KEY)
    assert not np.allclose(y, dropped)
    assert (buffers["calls"], unchanged["calls"], updated["calls"]) == (0, 0, 1)


def test_stock_modules_take_example_inputs():
    model = nn.Sequential(Stock())
    with pytest.raises(jf.JaxfluidError, match="example_inputs"):
        jf.init(model, KEY)
    params, buffers = jf.init(model, KEY, X)
    assert set(buffers) == {"0.bn.mean", "0.bn.var", "extra:0.scale"}
    _, buffers = jf.apply(model, params, buffers, X, training=True)
    np.testing.assert_allclose(buffers["0.bn.mean"], 0.01 * X.mean(0), rtol=1e-4)
    del buffers["0.bn.var"]
    with pytest.raises(jf.JaxfluidError, match="lacks.*0.bn.var"):
        jf.apply(model, params, buffers, X, training=True)


def test_a_layer_used_twice_has_one_set_of_weights():
    class Shared(nn.Layer):
        def setup(self):
            layer = nn.Linear(3, 3, bias_attr=False)
            self.a = nn.Sequential(layer, layer)
            self.b = nn.Sequential(("again", layer))

        def __call__(self, x):
            return self.b["again"](self.a(x))

    params, buffers = jf.init(Shared(), KEY)
    (weight,) = params.values()
    y, _ = jf.apply(Shared(), params, buffers, X)
    np.testing.assert_allclose(y, X @ weight @ weight @ weight, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("lift", [linen.jit, linen.remat])
def test_lifted_children_follow_the_mode(lift):
    class Outer(nn.Layer):
        def setup(self):
            self.inner = lift(Net)()

        def __call__(self, x):
            return self.inner(x)

    model = Outer()
    params, buffers = jf.init(model, KEY)
    for training in (True, False, True):
        _, updated = jf.apply(model, params, buffers, X, training=training, key=KEY)
        assert updated["inner.calls"] == training


def test_one_error_lists_every_key_that_does_not_fit():
    params, _ = jf.init(Net(), KEY)
    params["fc.0.wieght"] = params.pop("fc.0.weight")
    params["spare.weight"] = jnp.zeros(3)
    with pytest.raises(jf.JaxfluidError) as error:
        jf.apply(Net(), params, {}, X)
    for part in ("lacks 'fc.0.weight' (it has 'fc.0.wieght')", "(3,), not (2, 2)", "lacks 'calls'"):
        assert part in str(error.value)


def test_likely_mistakes_are_explained():
    with pytest.raises(jf.JaxfluidError, match=r"Dropout \(fc.1\).*key="):
        jf.apply(Net(), *jf.init(Net(), KEY), X, training=True)
    with pytest.raises(jf.JaxfluidError, match="Make an instance"):
        jf.init(Net, KEY)
    with pytest.raises(jf.JaxfluidError, match="jax.random.key"):
        jf.init(Net(), 0)
    with pytest.raises(AttributeError, match="Liner"):
        jf.init(type("Typo", (nn.Layer,), {"setup": lambda self: nn.Liner})(), KEY)
    with pytest.raises(jf.JaxfluidError, match="setup"):
        type("Paddle", (nn.Layer,), {"__init__": lambda self: None})
    with pytest.raises(jf.JaxfluidError, match="__call__"):
        type("Paddle", (nn.Layer,), {"forward": lambda self, x: x})


def test_a_tall_table_is_uniform_to_its_last_row():
    params, _ = jf.init(nn.Embedding(300_001, 8), KEY)
    table, limit = np.asarray(params["weight"]), (6 / 300_009) ** 0.5
    assert np.abs(table).max() <= limit * 1.0001
    assert len(np.unique(table, axis=0)) == len(table)
    np.testing.assert_allclose(table[-5000:].std(), limit / 3**0.5, rtol=0.02)
