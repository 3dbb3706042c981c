"""Which states an optimizer takes. fixtures/without-origin holds two from before they said whose
they are: three steps of Adam(0.1) on ones, of which "overridden" took the last at a rate of 0.5.
"""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import optimizer as O
from jaxfluid.optimizer import lr

pytestmark = pytest.mark.usefixtures("compile_quickly")

KINDS = ["SGD", "Momentum", "Adagrad", "DecayedAdagrad", "RMSProp", "Adadelta", "Ftrl"]
KINDS += ["Adam", "AdamW", "Adamax", "Lamb"]
WITHOUT_ORIGIN = Path(__file__).parent / "fixtures" / "without-origin"
W = np.ones(1, "f")


def by_hand(optimizer, state):
    return optimizer.update(W, state, W)


def jitted(optimizer, state):
    return jax.jit(optimizer.update)(W, state, W)


def adopted(optimizer, state):
    return by_hand(optimizer, O.adopt_state(optimizer, state, W))


def after(optimizer, steps, state=None):
    state = optimizer.init(W) if state is None else state
    for _ in range(steps):
        _, state = optimizer.update(W, state, W, value=1.0)
    return state


def chained(optimizer):
    return optax.chain(optax.identity(), optimizer)


@pytest.mark.parametrize("step", [by_hand, adopted])
def test_every_kind_refuses_the_state_of_every_other(step):
    optimizers = {kind: getattr(O, kind)(0.1) for kind in KINDS}
    states = {kind: optimizer.init(W) for kind, optimizer in optimizers.items()}
    for made_by, given_to in itertools.permutations(KINDS, 2):
        with pytest.raises(jf.JaxfluidError, match=f"than {given_to}.* belongs to {made_by}:"):
            step(optimizers[given_to], states[made_by])


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, chained])
def test_a_checkpoint_keeps_whose_state_it_is(tmp_path, wrap):
    jf.save(wrap(O.Adamax(0.1)).init(W), tmp_path / "state")
    for other, message in [(O.Adam(0.1), "belongs to Adamax"), (O.Adamax(0.2), "state's is 0.1")]:
        for like, step in [(None, adopted), (wrap(other).init(W), jitted)]:
            with pytest.raises(jf.JaxfluidError, match=message):
                step(wrap(other), jf.load(tmp_path / "state", like=like))


@pytest.mark.parametrize("step", [by_hand, jitted, adopted])
@pytest.mark.parametrize("given", [0.25, lr.StepDecay(0.25, 5)])
@pytest.mark.parametrize("saved", [1.0, lr.StepDecay(1.0, 5)])
def test_another_rate_is_refused_and_either_can_be_taken(step, saved, given):
    state, optimizer = after(O.SGD(saved), 1), O.SGD(given)
    with pytest.raises(jf.JaxfluidError, match=r"with_schedule\(opt_state, .*0.25.*opt_state\)"):
        step(optimizer, state)
    assert step(optimizer, O.with_schedule(state, given))[0] == -0.25
    assert step(optimizer, O.with_schedule(state, state))[0] == -1
    assert step(O.SGD(saved), state)[0] == -1


def test_with_schedule_overrides_the_optimizer_that_it_meets_but_not_a_later_one():
    _, state = adopted(O.SGD(1.0), O.with_schedule(O.SGD(1.0).init(W), 0.5))
    assert jax.tree.structure(state) == jax.tree.structure(O.SGD(1.0).init(W))  # so no new trace
    assert adopted(O.SGD(1.0), state)[0] == adopted(O.SGD(0.5), state)[0] == -0.5
    with pytest.raises(jf.JaxfluidError, match="is 0.25, but the state's is 0.5"):
        adopted(O.SGD(0.25), state)


def test_a_schedule_that_has_moved_is_no_difference():
    for make, steps in [
        (lambda: lr.ReduceOnPlateau(1.0, factor=0.5, patience=0), 2),
        (lambda: lr.MultiplicativeDecay(4.0, lambda n: 0.5), 3),
        (lambda: optax.linear_schedule(1.0, 0.0, 4), 2),
    ]:
        assert adopted(O.SGD(make()), after(O.SGD(make()), steps))[0] == -0.5


def test_another_function_never_steps_at_the_old_rate():
    state, optimizer = after(O.SGD(lambda n: 1.0), 2), O.SGD(lambda n: 1 / n)
    with pytest.raises(jf.JaxfluidError, match="another function"):
        adopted(optimizer, state)
    assert jitted(optimizer, state)[0] == -0.5


def test_the_optimizers_schedule_can_go_on_from_the_states_position():
    state, optimizer = after(O.SGD(1.0), 2), O.SGD(lr.ExponentialDecay(1.0, 0.5))
    for schedule, rate in [("optimizer", 0.25), ("state", 1.0)]:
        assert adopted(optimizer, O.adopt_state(optimizer, state, W, schedule=schedule))[0] == -rate


@pytest.mark.parametrize("step", [by_hand, adopted])
def test_a_state_without_origin_resumes_unless_it_shows_another_rate(step):
    like = dict.fromkeys(["plain", "overridden"], O.Adam(0.2).init(W))
    for states in (jf.load(WITHOUT_ORIGIN), jf.load(WITHOUT_ORIGIN, like=like)):
        for name, rate in [("plain", 0.1), ("overridden", 0.5)]:
            update, state = step(O.Adam(0.1), states[name])
            np.testing.assert_allclose([update, step(O.Adam(0.1), state)[0]], -rate, 1e-4)
            assert state.origin.kind == "Adam"
        with pytest.raises(jf.JaxfluidError, match="is 0.2, but the state's is 0.1"):
            step(O.Adam(0.2), states["plain"])
        with pytest.raises(jf.JaxfluidError, match="another optimizer"):
            step(O.AdamW(0.1), states["plain"])


@pytest.mark.parametrize(
    ("kind", "options", "adopt"),
    [
        ("Adam", {}, True),
        ("Adam", {"amsgrad": True, "fluid_epsilon": True, "epsilon": 0.1}, False),
        ("Adamax", {}, False),
        ("Lamb", {}, True),
        ("Adagrad", {"initial_accumulator_value": 2.0}, False),
        ("RMSProp", {"momentum": 0.5}, True),
    ],
)
def test_a_thawed_parameter_steps_as_under_a_new_optimizer(tmp_path, kind, options, adopt):
    def make(frozen=()):
        return getattr(O, kind)(0.1, frozen=frozen, **options)

    params = {"a": W, "b.w": 2 * W}
    state, alone = make("b").init(params), {key: make().init(w) for key, w in params.items()}
    for t, frozen in enumerate(["b", "b", (), (), "a", ()]):
        grads, optimizer = {"a": (t - 1.5) * W, "b.w": (t + 1.0) * W}, make(frozen)
        if adopt:
            state = O.adopt_state(optimizer, state, params)
        updates, state = optimizer.update(grads, state, params)
        for key, param in params.items():
            expected, alone[key] = make().update(grads[key], alone[key], param)
            if key[0] == frozen:
                expected, alone[key] = 0, make().init(param)
            np.testing.assert_allclose(updates[key], expected, 1e-5)
    jf.save(state, tmp_path / "state")
    loaded = jf.load(tmp_path / "state", like=make().init(params))
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, state))


def test_a_sparse_table_thaws_under_jit_in_a_chain():
    params = {"table": jnp.ones((3, 1)), "w": W}
    grads = {"table": jf.SelectedRows(np.int32([1]), np.ones((1, 1), "f"), 3), "w": W}
    before, thawed = (chained(O.Adam(0.1, frozen=frozen)) for frozen in ("table", ()))
    _, state = before.update(grads, before.init(params))
    updates, _ = jax.jit(thawed.update)(grads, state)
    np.testing.assert_allclose(updates["table"].to_dense()[:, 0], [0, -0.1, 0], 1e-4)


def test_a_misspelt_frozen_is_refused_with_an_existing_state_too():
    with pytest.raises(jf.JaxfluidError, match="matches no parameter"):
        O.SGD(frozen="v").update({"w": W}, O.SGD().init({"w": W}))
