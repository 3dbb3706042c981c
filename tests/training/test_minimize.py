import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")
HEIGHT = 100_003
KEY = jax.random.key(0)
IDS, TARGETS = np.array([[3, 3, 0], [7, HEIGHT - 1, 3]]), np.array([[1.0], [-1.0]], np.float32)


class Bag(nn.Layer):
    def setup(self):
        self.emb = nn.Embedding(HEIGHT, 8, padding_idx=0, sparse=True)
        self.unused = nn.Embedding(HEIGHT, 8, sparse=True)
        self.out = nn.Linear(8, 1)

    def __call__(self, ids):
        return self.out(self.emb(ids).sum(1))


def loss_fn(net, ids, targets):
    return F.mse_loss(net(ids), targets)


@pytest.fixture(scope="module")
def start():
    return jf.init(Bag(), KEY)


def test_steps_match_dense_jax_and_leave_the_callers_arrays(start):
    params, buffers = start
    optimizer = jf.optimizer.SGD(0.1)
    state = jf.TrainState.create(params, buffers, optimizer, KEY)
    step = jf.minimize(Bag(), loss_fn, optimizer)
    for _ in range(3):
        state, loss = step(state, IDS, TARGETS)
        expected, grads = jax.value_and_grad(
            lambda p: jf.apply(Bag(), p, buffers, IDS, TARGETS, method=loss_fn)[0]
        )(params)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
        np.testing.assert_allclose(loss, expected, rtol=1e-5)
    assert state.step == 3
    for key, value in params.items():
        np.testing.assert_allclose(state.params[key], value, atol=1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [jf.optimizer.SGD(0.1, weight_decay=0.1), jf.optimizer.Adagrad(0.1), jf.optimizer.Adam(0.1)],
)
def test_the_compiled_step_holds_nothing_table_sized(start, optimizer):
    state = jf.TrainState.create(*start, optimizer, KEY)
    step = jf.minimize(Bag(), loss_fn, optimizer)
    compiled = step.lower(state, IDS, TARGETS).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < HEIGHT
    assert not re.search(rf"\[{HEIGHT},8\]\S* (copy|broadcast)\(", compiled.as_text())

    state, _ = step(state, IDS, TARGETS)
    moved = np.any(state.params["emb.weight"] != start[0]["emb.weight"], axis=1)
    assert np.flatnonzero(moved).tolist() == [3, 7, HEIGHT - 1]
    np.testing.assert_array_equal(state.params["unused.weight"], start[0]["unused.weight"])


def test_a_loss_that_is_linear_in_the_rows_copies_no_table(start):
    optimizer = jf.optimizer.Adam()
    step = jf.minimize(Bag(), lambda net, ids: net.emb(ids).sum(), optimizer)
    compiled = step.lower(jf.TrainState.create(*start, optimizer, KEY), IDS).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < HEIGHT


def test_a_stock_optimizer_gets_dense_gradients_and_one_warning(start):
    step = jf.minimize(Bag(), loss_fn, optax.sgd(0.1))
    with pytest.warns(jf.JaxfluidWarning, match="stock optax.*emb.weight") as caught:
        state, _ = step(jf.TrainState.create(*start, optax.sgd(0.1), KEY), IDS, TARGETS)
        step(jax.tree.map(jnp.copy, state), IDS[:1], TARGETS[:1])
    assert len(caught) == 1
    ours = jf.optimizer.SGD(0.1)
    expected, _ = jf.minimize(Bag(), loss_fn, ours)(
        jf.TrainState.create(*start, ours, KEY), IDS, TARGETS
    )
    np.testing.assert_allclose(state.params["emb.weight"], expected.params["emb.weight"], atol=1e-7)


def test_each_step_draws_afresh_without_retracing():
    model, optimizer, traces = nn.Sequential(nn.Dropout(0.5)), jf.optimizer.Adam(), []

    def noisy(net, x):
        traces.append(x)
        return net(x).sum(), net(x)

    step = jf.minimize(model, noisy, optimizer, has_aux=True, donate=False)
    first = jf.TrainState.create(*jf.init(model, KEY), optimizer, KEY)
    second, (_, mask) = step(first, np.ones(64))
    assert not np.array_equal(mask, step(second, np.ones(64))[1][1])
    np.testing.assert_array_equal(mask, step(first, np.ones(64))[1][1])
    assert len(traces) == 1


def test_misuse_is_explained(start):
    optimizer = jf.optimizer.SGD(0.1)
    step = jf.minimize(Bag(), loss_fn, optimizer)
    state = jf.TrainState.create(*start, optimizer, KEY)
    with pytest.raises(jf.JaxfluidError, match="4294967299.*32-bit"):
        step(state, np.full((2, 3), 2**32 + 3), TARGETS)
    assert np.isnan(step(state, IDS + 1, TARGETS)[1])
    with pytest.raises(jf.JaxfluidError, match="donated"):
        step(state, IDS, TARGETS)
    with pytest.raises(jf.JaxfluidError, match="optax transform"):
        jf.TrainState.create(*start, jf.optimizer.SGD, KEY)
    with pytest.raises(jf.JaxfluidError, match="params.*32-bit"):
        jf.TrainState.create({"n": np.array(2**32)}, {}, optimizer, KEY)
    with pytest.raises(jf.JaxfluidError, match="loss_fn must be a function"):
        jf.minimize(Bag(), "mse", optimizer)


@pytest.mark.parametrize(
    "loss",
    [nn.MSELoss(), nn.MSELoss, F.mse_loss, functools.partial(F.kl_div), optax.l2_loss],
    ids=["layer", "class", "function", "partial", "optax"],
)
def test_a_loss_of_arrays_is_no_loss_fn(loss):
    with pytest.raises(jf.JaxfluidError, match=r"\(net, \*batch\).*only arrays.*lambda net, x, y"):
        jf.minimize(Bag(), loss, jf.optimizer.SGD(0.1))


def test_a_loss_fn_takes_and_uses_the_net():
    model, optimizer = nn.Linear(1, 1), jf.optimizer.SGD(0.1)
    state = jax.eval_shape(lambda: jf.TrainState.create(*jf.init(model, KEY), optimizer, KEY))

    def trace(loss):
        jax.eval_shape(jf.minimize(model, loss, optimizer), state, TARGETS, TARGETS)

    class Objective(nn.MSELoss):
        def __call__(self, net, x, y):
            return super().__call__(net(x), y)

    trace(Objective())
    with pytest.raises(jf.JaxfluidError, match=r"takes \(x, y\) and is given \(net, batch"):
        trace(lambda x, y: F.mse_loss(x, y))
    with pytest.raises(jf.JaxfluidError, match="use net, not the model"):
        trace(lambda net, x, y: F.mse_loss(model(x), y))
    with pytest.raises(TypeError, match="^object of type 'int'"):
        trace(lambda net, x, y: len(1))


class Shifted(nn.Layer):
    def setup(self):
        self.norm = nn.BatchNorm1D(1)

    def __call__(self, x):
        return self.norm(x)

    def shifted(self, x):
        return self.norm(x) + (100 if x.sum() > 0 else -100)


def test_a_step_honours_a_programs_method_and_chosen_mode(tmp_path):
    model, optimizer, key = Shifted(), jf.optimizer.SGD(0.1), jax.random.key(0)
    (params, buffers), x = jf.init(model, key), np.arange(4, dtype="f")[:, None]
    jf.save_program(model, params, buffers, tmp_path / "export", [x])
    loaded = jf.load_program(tmp_path / "export")[0]
    for program, method, training in [
        (jf.to_static(model, method="shifted"), "shifted", True),
        (jf.to_static(model).eval(), None, False),
        (loaded, None, True),
        (loaded.eval(), None, False),
    ]:
        step = jf.minimize(program, lambda net, x: net(x).mean(), optimizer)
        state, loss = step(jf.TrainState.create(params, buffers, optimizer, key), x)
        y, after = jf.apply(model, params, buffers, x, method=method, training=training)
        np.testing.assert_allclose(loss, y.mean(), atol=1e-5)
        np.testing.assert_allclose(state.buffers["norm._mean"], after["norm._mean"], atol=1e-6)
