import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import JaxfluidError
from jaxfluid import optimizer as opt

pytestmark = pytest.mark.usefixtures("compile_quickly")


@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": optax.linear_schedule(0.1, 0.0, 10)},
        {"weight_decay": opt.L2Decay},
        {"grad_clip": opt.ClipGradByNorm},
        {"frozen": True},
        {"frozen": [0]},
    ],
)
def test_an_option_of_the_wrong_kind_is_refused_by_name(options):
    with pytest.raises(JaxfluidError, match=next(iter(options))):
        opt.SGD(0.1, **options)


PARAMS = {"body.weight": jnp.array([1.0, -2.0]), "body.bias": jnp.ones(2), "head": jnp.ones((3, 1))}
GRADS = {"body.weight": jnp.array([3.0, 4.0]), "body.bias": jnp.ones(2), "head": -jnp.ones((3, 1))}


def stepped(optimizer, keys=tuple(PARAMS), grads=GRADS):
    """The parameters and the state after two steps."""

    @jax.jit
    def run(params, grads):
        state = optimizer.init(params)
        for _ in range(2):
            updates, state = optimizer.update(grads, state, params)
            params = jf.apply_updates(params, updates)
        return params, state

    return run(*({key: tree[key] for key in keys} for tree in (PARAMS, grads)))


def assert_steps_as(optimizer, parts):
    """Each part of the parameters moves as under an optimizer of its own."""
    found, state = stepped(optimizer)
    for keys, alone in parts.items():
        for key, wanted in stepped(alone, keys.split())[0].items():
            np.testing.assert_allclose(found[key], wanted, rtol=1e-5, err_msg=key)
    return state


@pytest.mark.parametrize(
    "make", [opt.AdamW, opt.Lamb, opt.Ftrl, functools.partial(opt.RMSProp, momentum=0.5)]
)
def test_lr_ratio_is_a_rate_of_ones_own(make):
    rates = functools.partial(opt.lr.ExponentialDecay, gamma=0.5)
    parts = {"body.weight body.bias": make(rates(0.04)), "head": make(rates(0.4))}
    state = assert_steps_as(make(rates(0.4), lr_ratio={"body": 0.1}), parts)
    assert opt.current_lr(state) == pytest.approx(0.1)
    assert jax.tree.structure(state) == jax.tree.structure(make(rates(0.4)).init(PARAMS))


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (opt.SGD, "weight_decay", opt.L1Decay(0.5)),
        (opt.AdamW, "weight_decay", 0.5),
        (opt.AdamW, "regularizer", 4.0),
        (opt.Lamb, "lamb_weight_decay", 0.5),
    ],
)
def test_a_key_takes_the_first_decay_that_matches_or_else_the_default(make, name, value):
    parts = {"body.bias": make(0.1, **{name: 0.0}), "body.weight": make(0.1, **{name: value})}
    optimizer = make(0.1, **{name: {"*.bias": 0.0, "body": value}})
    assert_steps_as(optimizer, parts | {"head": make(0.1)})


def test_each_entry_of_grad_clip_has_its_own_norm():
    clip = opt.ClipGradByGlobalNorm(1.0)
    found, _ = stepped(opt.SGD(1.0, grad_clip={"*.bias": None, "body": clip, "*": clip}))
    np.testing.assert_allclose(found["body.weight"], [1 - 1.2, -2 - 1.6], rtol=1e-5)
    np.testing.assert_allclose(found["body.bias"], [-1, -1])
    np.testing.assert_allclose(found["head"], 1 + 2 / 3**0.5, rtol=1e-5)


def test_groups_have_their_own_arguments():
    optimizer = opt.Momentum(0.1, groups={("head", "*.bias"): {"momentum": 0.2}})
    parts = {"head body.bias": opt.Momentum(0.1, 0.2), "body.weight": opt.Momentum(0.1)}
    assert_steps_as(optimizer, parts)


def test_a_table_with_its_own_settings_is_still_updated_by_row():
    grads = GRADS | {"head": jf.SelectedRows(jnp.array([1, 1]), jnp.ones((2, 1)), 3)}
    optimizer = opt.SGD(1.0, lr_ratio=lambda key: 0.1, weight_decay={"head": 1.0}, frozen="*.bias")
    np.testing.assert_allclose(stepped(optimizer, grads=grads)[0]["head"][:, 0], [1, 0.43, 1], 1e-5)


def test_an_unused_parameter_waits_and_then_takes_a_first_step():
    optimizer = opt.AdamW(0.1, weight_decay=0.5, skip_unused="head")
    params, state = stepped(optimizer, grads=GRADS | {"head": jnp.zeros((3, 1))})
    np.testing.assert_array_equal(params["head"], PARAMS["head"])
    updates, _ = jax.jit(optimizer.update)(GRADS, state, params)
    np.testing.assert_allclose(updates["head"], 0.1 - 0.05, rtol=1e-4)


@pytest.mark.parametrize("make", [opt.Adam, opt.Adagrad])
def test_multi_precision_adds_up_steps_that_bfloat16_would_lose(make, tmp_path):
    def run(optimizer, dtype):
        params = {"table": jnp.ones((2, 1), dtype), "scale": jnp.ones(1)}
        grads = params | {"table": jf.SelectedRows(jnp.array([1]), jnp.ones((1, 1), dtype), 2)}

        def step(_, carry):
            updates, state = optimizer.update(grads, carry[1], carry[0])
            return jf.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, 20, step, (params, optimizer.init(params)))

    found, state = run(make(0.001, multi_precision=True), "bfloat16")
    wanted, _ = run(make(0.001), "float32")
    jf.save(state, tmp_path / "state")
    remainder = jf.load(tmp_path / "state").moments[-1].remainder
    np.testing.assert_array_equal(found["table"], wanted["table"].astype("bfloat16"))
    np.testing.assert_allclose(found["table"] + remainder["table"], wanted["table"], rtol=1e-6)
    np.testing.assert_allclose(found["scale"], wanted["scale"], rtol=1e-6)


def test_a_trainer_reports_the_rate_before_the_ratio_and_resumes(tmp_path):
    def trainer(epochs, **settings):
        schedule = opt.lr.ExponentialDecay(0.4, 0.5)
        optimizer = opt.AdamW(schedule, lr_ratio={"bias": 0.0}, weight_decay={"weight": 0.1})
        data, loss = (np.ones((2, 1), "float32"),), lambda net, x: net(x).sum()
        return jf.Trainer(
            jf.nn.Linear(1, 1), loss, optimizer, data, batch_size=2, epochs=epochs, **settings
        )

    trainer(1, save_dir=tmp_path, quiet=True).run()
    state = (second := trainer(2, save_dir=tmp_path, quiet=True)).run(resume=True)
    assert (state.step, state.params["bias"].item()) == (2, 0)
    assert opt.current_lr(state.opt_state) == pytest.approx(0.1)
    assert [record["lr"] for record in second.history] == pytest.approx([0.2, 0.1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lr_ratio": {"tail": 0.1}}, "lr_ratio names 'tail', which matches no"),
        ({"lr_ratio": {"head": -1}}, "lr_ratio must be a number from 0"),
        ({"lr_ratio": {0: 1}}, "The keys of lr_ratio"),
        ({"weight_decay": {"*": 0.1, "*.bias": 0}}, "narrower pattern first"),
        ({"weight_decay": {"head": "0.1"}}, "weight_decay must be a number"),
        ({"grad_clip": {"head": 1.0}}, "grad_clip must be like"),
        ({"groups": {"head": {"amsgrad": True}}}, "cannot set 'amsgrad'"),
        ({"groups": {"head": {"beta1": 2}}}, "beta1 must be"),
        ({"groups": [{"params": "head"}]}, "groups must be like"),
        ({"skip_unused": "tail"}, "skip_unused names"),
        ({"paddle_sparse": True}, "paddle_sparse must be"),
    ],
)
def test_a_bad_setting_by_parameter_is_refused(options, cause):
    with pytest.raises(JaxfluidError, match=cause):
        opt.AdamW(0.1, **options).init(PARAMS)
