"""NNX modules as models and as children, and our layers inside them, against NNX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid.errors import ArgumentError, ArgumentTypeError

nnx = pytest.importorskip("flax.nnx", reason="flax's NNX lacks this JAX", exc_type=ImportError)
pytestmark = pytest.mark.usefixtures("compile_quickly")
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(1, size=(8, 4, 4, 2)).astype("float32")
Y = X.mean((1, 2))


class ConvNet(nnx.Module):
    def __init__(self, rate=0.5):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(2, 3, (3, 3), use_bias=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(rate, rngs=rngs)
        self.out = nnx.Linear(3, 2, rngs=rngs)

    def features(self, x):
        return self.dropout(nnx.relu(self.norm(self.conv(x)))).mean((1, 2))

    def __call__(self, x):
        return self.out(self.features(x))


def loss_fn(net, x, y):
    return ((net(x) - y) ** 2).mean()


def close(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), found, wanted)


def test_steps_are_nnxs_own_and_the_module_comes_back():
    model, theirs, sgd = ConvNet(0.0), ConvNet(0.0), optax.sgd(0.1)
    model.eval()
    params, buffers = jf.init(model, KEY)
    assert (list(buffers), params["out.kernel"].shape) == (["norm.mean", "norm.var"], (3, 2))
    state, step = jf.TrainState.create(params, buffers, sgd, KEY), jf.minimize(model, loss_fn, sgd)
    optimizer, gradient = nnx.Optimizer(theirs, sgd, wrt=nnx.Param), nnx.jit(nnx.grad(loss_fn))
    for _ in range(3):
        state, _ = step(state, X, Y)
        optimizer.update(theirs, gradient(theirs, X, Y))
    trained = jf.to_module(model, state.params, state.buffers)
    theirs.eval()
    close(jf.to_static(model).eval()(state.params, state.buffers, X)[0], theirs(X))
    step(state, X, Y)  # which donates the state, and not the module's arrays
    close(trained(X), theirs(X))
    close(jf.init(model, KEY), (params, buffers))
    with pytest.raises(ArgumentTypeError, match="holds no arrays"):
        jf.to_module(nn.ReLU(), {}, {})


def test_the_trainer_resumes_bit_for_bit_and_exports(tmp_path):
    def run(epochs, folder, **options):
        options |= {"epochs": epochs, "batch_size": 4, "save_dir": tmp_path / folder, "quiet": True}
        return jf.Trainer(ConvNet(), loss_fn, jf.optimizer.Adam(0.1), (X, Y), **options).run(True)

    run(1, "a")
    spec = {"save_inference_input_spec": [jf.InputSpec([None, 4, 4, 2])]}
    resumed, straight = run(2, "a"), run(2, "b", save_inference_path=tmp_path / "out", **spec)
    np.testing.assert_equal(*(jax.device_get((s.params, s.buffers)) for s in (resumed, straight)))
    trained = jf.to_module(ConvNet(), resumed.params, resumed.buffers)
    trained.eval()
    program, *state = jf.load_program(tmp_path / "out/1")
    close(program(*state, X[:3])[0], trained(X[:3]))


def test_draws_come_from_the_key_and_a_part_in_eval_mode_stays_so():
    model = ConvNet()
    model.norm.eval()
    state, program = jf.init(model, KEY), jf.to_static(model.features)
    (first, after), (second, _) = (program(*state, X, key=jax.random.key(k)) for k in (0, 1))
    assert not np.allclose(first, second) and not after["norm.mean"].any()
    model(X)  # advances the module's own stream
    close(jf.apply(model, *state, X, training=True, key=KEY, method="features")[0], first)
    with pytest.raises(ArgumentError, match="has no key"):
        program(*state, X)


class Headed(nnx.Module):
    def __init__(self):
        self.backbone, self.head = ConvNet(), nnx.Linear(2, 1, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.head(self.backbone(x))


def test_a_backbone_in_eval_mode_is_never_trained_unasked():
    model = Headed()
    model.backbone.eval()
    state = jf.init(model, KEY)
    with pytest.raises(ArgumentError, match="only 'backbone' has a mode"):
        jf.apply(model, *state, X, training=True, key=KEY)
    model.deterministic = False
    close(jf.apply(model, *state, X, training=True, key=KEY), (model(X), state[1]))
    with pytest.raises(ArgumentError, match="'0' and '1' share a variable"):
        jf.init(nn.Sequential(model, model.head), KEY)


class Branching(nnx.Module):
    def __init__(self):
        self.a = self.b = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        self.calls = nnx.Variable(0)

    def __call__(self, x):
        self.calls.set_value(self.calls.get_value() + 1)
        self.seen = nnx.Intermediate(x)
        return self.a(x) if x.sum() > 0 else -self.b(x) * FACTOR


FACTOR = 1


def test_ties_counters_branches_and_globals(monkeypatch):
    model, x = Branching(), -np.ones((1, 1), "float32")
    program, (params, buffers) = jf.to_static(model), jf.init(model, KEY)
    assert list(params) == ["a.bias", "a.kernel"]
    for factor in (1, 2):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        y, buffers = program(params, buffers, x)
        close(y, Branching()(x))
    assert buffers == {"calls": 2}


class Tuned(nn.Layer):
    backbone: object

    def setup(self):
        self.again, self.head = self.backbone, nn.Linear(3, 2)

    def __call__(self, x):
        return self.head(self.backbone.features(x)) + self.again(x)


def test_a_module_is_a_child_of_our_layers():
    inner = ConvNet(0.0)
    params, buffers = jf.init(Tuned(inner), KEY)
    assert {key.partition(".")[0] for key in params} == {"backbone", "head"}
    y, after = jf.to_static(Tuned(inner))(params, buffers, X, key=KEY)
    close(y, inner.features(X) @ params["head.weight"] + inner(X))
    close(after["backbone.norm.mean"], inner.norm.mean[...])
    twice = nn.Sequential(layer := nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nn.ReLU(), layer)
    params, buffers = jf.init(twice, KEY)
    assert list(params) == ["0.bias", "0.kernel"]
    close(jf.apply(twice, params, buffers, Y)[0], layer(nnx.relu(layer(Y))))


class Outer(nnx.Module):
    def __init__(self, layer):
        self.inner = nnx.bridge.ToNNX(layer, nnx.Rngs(0)).lazy_init(Y)

    def __call__(self, x):
        return self.inner(x)


@pytest.mark.parametrize("is_exported", [False, True])
def test_our_layers_follow_nnxs_modes(is_exported, tmp_path):
    layer = nn.Sequential(nn.BatchNorm1D(2, momentum=0.0), nn.Dropout(0.5))
    if is_exported:
        jf.save_program(layer, *jf.init(layer, KEY), tmp_path, [Y], gradient=False)
        layer = jf.load_program(tmp_path)[0].model
    model, call = Outer(layer), nnx.jit(lambda model: model(Y))
    model.eval()
    close(call(model), Y)
    model.train()
    first, second = call(model), call(model)
    assert (first == 0).any() and not np.allclose(first, second)
    standard = (Y - Y.mean(0)) / np.sqrt(Y.var(0) + 1e-5)
    close(nnx.view(model, deterministic=True, use_running_average=True)(Y), standard)
    with pytest.raises(ArgumentError, match="has one mode"):
        nnx.view(model, use_running_average=True)(Y)
    close(jf.apply(model, *jf.init(model, KEY), jnp.asarray(Y))[0], standard)
