"""`averaged` against the average written out, and `inject_hyperparams` against plain optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid import optimizer as opt
from jaxfluid.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)
MODEL = nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.Linear(2, 1))


def error(net, ids):
    return ((net(ids) - 1) ** 2).mean()


@pytest.mark.parametrize(("decay", "dtype"), [(0.5, "float32"), (0.9, "bfloat16")])
def test_the_average_is_that_of_the_steps_weights_even_for_rows_that_rest(decay, dtype):
    optimizer = opt.averaged(opt.SGD(0.05, frozen="1.bias"), decay)
    params = jax.tree.map(lambda p: p.astype(dtype), jf.init(MODEL, KEY)[0])
    state = jf.TrainState.create(params, {}, optimizer, KEY)
    jax.tree.map(np.testing.assert_array_equal, state.averaged().params, params)
    step, seen = jf.minimize(MODEL, error, optimizer), []
    for t, ids in enumerate(np.random.default_rng(0).integers(0, 8, (45, 2))):
        if t == 40:  # a fault where the shared factor would go into the arrays
            state, _ = step(state, ids + 99)
            with pytest.raises(ArgumentError):
                step.check()
        state, _ = step(state, ids)
        seen.append({key: np.array(p, float) for key, p in state.params.items()})
        weights = decay ** np.arange(t, -1, -1)
        wide = {key: p.astype("float32") for key, p in seen[-1].items()}
        for key, value in opt.averaged_params(state.opt_state, wide).items():
            expected = np.average([each[key] for each in seen], 0, weights)
            np.testing.assert_allclose(value, expected, atol=2e-6)
    jax.tree.map(
        np.testing.assert_array_equal, *[s.averaged().params for s in (state, state.averaged())]
    )
    assert set(state.opt_state.lag) == {"0.weight", "1.weight"}
    np.testing.assert_array_equal(state.averaged().params["0.weight"][8], params["0.weight"][8])


def test_an_averaged_step_copies_no_table():
    model = nn.Sequential(nn.Embedding(100_000, 4, sparse=True), nn.Linear(4, 1))
    adam = opt.averaged(opt.Adam(0.1))
    state = jax.eval_shape(lambda: jf.TrainState.create(*jf.init(model, KEY), adam, KEY))
    compiled = jf.minimize(model, error, adam).lower(state, np.arange(4)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000


def test_an_average_that_could_be_wrong_or_is_missing_is_refused():
    params = jf.init(MODEL, KEY)[0]
    inside = optax.chain(opt.averaged(opt.SGD()), optax.scale(2.0))
    with pytest.raises(ArgumentError, match="outermost"):
        jf.minimize(MODEL, error, inside)(jf.TrainState.create(params, {}, inside, KEY), 0)
    with pytest.raises(ArgumentError, match="outermost"):
        opt.lazy(opt.averaged(optax.sgd(0.1)))
    with pytest.raises(ArgumentError, match="keeps no average"):
        opt.averaged_params(opt.SGD().init(params), params)
    with pytest.raises(ArgumentError, match="below 1"):
        opt.averaged(opt.SGD(), 1)


@pytest.mark.parametrize(
    "name",
    "SGD Momentum Adam AdamW Adamax Lamb Adagrad DecayedAdagrad RMSProp Adadelta Ftrl".split(),  # noqa: SIM905
)
def test_injected_hyperparameters_give_the_plain_optimizers_step(name):
    params, clip = {"w": np.float32([1, -2])}, opt.ClipGradByGlobalNorm(1.0)
    plain = getattr(opt, name)(0.5, grad_clip=clip)
    injected = optax.inject_hyperparams(getattr(opt, name))(0.1, grad_clip=clip)
    state = injected.init(params)
    state.hyperparams["learning_rate"] = jnp.float32(0.5)
    assert opt.current_lr(state) == 0.5

    def steps(state):
        return injected.update(params, state, params)[0], plain.update(
            params, plain.init(params), params
        )[0]

    found, expected = steps(state) if name == "SGD" else jax.jit(steps)(state)
    np.testing.assert_allclose(found["w"], expected["w"], rtol=1e-4)


def test_an_injected_rate_changes_in_a_sparse_step_and_survives_a_checkpoint(tmp_path):
    injected = opt.averaged(optax.inject_hyperparams(opt.Adam)(0.1))
    plain = opt.Adam(opt.lr.PiecewiseDecay([1], [0.1, 0.5]))
    ends = []
    for optimizer in (plain, injected):
        step = jf.minimize(MODEL, error, optimizer)
        state = jf.TrainState.create(*jf.init(MODEL, KEY), optimizer, KEY)
        state, _ = step(state, np.array([1, 2]))
        if optimizer is injected:
            state.opt_state.inner.hyperparams["learning_rate"] = jnp.float32(0.5)
            jf.save(state, tmp_path / "state")
            state = jf.load(tmp_path / "state")
        assert opt.current_lr(state.opt_state) == 0.5
        ends.append(step(state, np.array([2, 3]))[0].params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), *ends)
    with pytest.raises(ArgumentError, match="hyperparams"):
        opt.with_schedule(injected.init(ends[0]), 0.1)


def test_an_array_as_the_rate_still_yields_to_with_schedule():
    sgd, params = opt.SGD(jnp.float32(0.5)), {"w": jnp.ones(())}
    state = opt.adopt_state(sgd, opt.with_schedule(sgd.init(params), 0.25), params)
    assert sgd.update(params, sgd.init(params))[0]["w"] == -0.5
    assert sgd.update(params, state)[0]["w"] == -0.25
