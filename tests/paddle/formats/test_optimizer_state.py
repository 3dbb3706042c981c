import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid import optimizer as opt
from jaxfluid.paddle.formats import _optimizer_state

pytestmark = pytest.mark.usefixtures("compile_quickly")

MODEL = nn.Linear(1, 1, bias_attr=False)
ADAM = {"moment1": 0.2, "moment2": 0.002, "beta1_pow_acc": 0.9**2, "beta2_pow_acc": 0.999**2}


class Net(nn.Layer):
    sizes: tuple

    def setup(self):
        self.fc1, self.fc2 = nn.Linear(*self.sizes[:2]), nn.Linear(*self.sizes[1:])

    def __call__(self, x):
        return self.fc2(jnp.tanh(self.fc1(x)))


def loss(net, x, y):
    return jnp.mean((net(x) - y) ** 2)


@pytest.fixture
def pdopt(tmp_path):
    def write(slots, owner="linear_3.w_0", **extras):
        state = {f"{owner}_{k}_0": np.full((1, 1), v, np.float32) for k, v in slots.items()}
        (tmp_path / "m.pdopt").write_bytes(pickle.dumps(state | extras, 4))
        return tmp_path / "m.pdopt"

    return write


@pytest.mark.parametrize(("name", "schedules"), [("resume18", opt.decay), ("resume33", opt.lr)])
def test_training_goes_on_with_paddles_losses(shared_data, name, schedules):
    folder = shared_data / "paddle-files" / name
    case, io = json.loads((folder / "case.json").read_text()), np.load(folder / "io.npz")
    schedule = getattr(schedules, case["schedule"]["class"])(**case["schedule"]["kwargs"])
    adam = opt.Adam(schedule, **case["optimizer"]["kwargs"], fluid_epsilon=name == "resume18")
    model = Net(tuple(case["sizes"]))
    weights = jf.from_state_dict(model, jf.load(folder / "model.pdparams"))
    state = jf.TrainState.create(*weights, adam, jax.random.key(0))
    state = state.replace(opt_state=jf.paddle.load_optimizer(folder / "model.pdopt", adam, model))
    step = jf.minimize(model, loss, adam)
    for x, y, expected in zip(io["x"], io["y"], io["losses"], strict=True):
        state, value = step(state, x, y)
        np.testing.assert_allclose(value, expected, atol=1e-5)


def test_a_fluid_file_warns_and_warm_starts_a_trainer(shared_data):
    path, model = shared_data / "paddle-files/resume18/model.pdparams", Net((4, 8, 2))
    adam, data = opt.Adam(0.01, 0.85, 0.98), (np.ones((2, 4), "f"), np.ones((2, 2), "f"))
    with pytest.warns(jf.JaxfluidWarning, match="fluid_epsilon"):
        jf.paddle.load_optimizer(path, adam, model)
    state = jf.Trainer(model, loss, adam, data, batch_size=2, warm_start=path, quiet=True).run()
    assert (state.step, state.opt_state.schedule.count, state.opt_state.moments[0][0]) == (1, 1, 6)


@pytest.mark.parametrize(
    ("optimizer", "slots"),  # Paddle's slots after a gradient of 2 at a weight of 0
    [
        (opt.SGD(0.1), {}),
        (opt.Momentum(0.1), {"velocity": 2}),
        (opt.AdamW(0.1), ADAM | {"moment2": 0.004}),
        (opt.Lamb(0.1), ADAM | {"moment2": 0.004}),
        (opt.Adam(amsgrad=True), ADAM | {"moment2": 0.004, "moment2_max": 0.004}),
        (opt.Adamax(0.1), {"moment": 0.2, "inf_norm": 2, "beta1_pow_acc": 0.81}),
        (opt.Adagrad(0.1), {"moment": 4}),
        (opt.DecayedAdagrad(0.1), {"moment": 0.2}),
        (
            opt.RMSProp(0.1, momentum=0.5, centered=True),
            {"momentum": 0.2 / 0.19**0.5, "mean_square": 0.2, "mean_grad": 0.1},
        ),
        (opt.Adadelta(0.1), {"_avg_squared_grad": 0.2, "_avg_squared_update": 1e-6}),
        (opt.Ftrl(0.1), {"squared": 4, "linear": 2}),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_slots_become_the_state_after_the_same_step(pdopt, optimizer, slots):
    params = {"weight": jnp.zeros((1, 1))}
    _, expected = optimizer.update(
        {"weight": jnp.full((1, 1), 2.0)}, optimizer.init(params), params
    )
    loaded = jf.paddle.load_optimizer(pdopt(slots), optimizer, MODEL)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4), loaded[1], expected[1])


def test_a_saved_step_stands_in_for_powers_that_underflowed(pdopt):
    slots = ADAM | {"beta1_pow_acc": 0, "beta2_pow_acc": 1e-43}
    path = pdopt(slots, "linear_0.w_0_fp32_master_0", LR_Scheduler={"last_epoch": 10**6})
    state = jf.paddle.load_optimizer(path, opt.Adam(), MODEL)
    assert state.schedule.count == state.moments[0].count == 10**6


@pytest.mark.parametrize(
    ("schedule", "saved", "position"),
    [
        (opt.decay.NoamDecay(4, 2), {"LR_Scheduler": {"step_num": 6}}, 5),
        (opt.decay.ExponentialDecay(1, 1, 0.5), {"@LR_DECAY_COUNTER@": np.array([4])}, 5),
        (opt.decay.StepDecay(1, 1).per_epoch(7), {"LR_Scheduler": {"epoch_num": 2}}, 14),
    ],
)
def test_schedule_positions(pdopt, schedule, saved, position):
    state = jf.paddle.load_optimizer(pdopt({}, **saved), opt.SGD(schedule), MODEL)
    assert state.schedule.count == position


def test_a_plateau_keeps_its_rate_and_memory(pdopt):
    saved = {"last_lr": 0.25, "best": 3.0, "num_bad_epochs": 2, "cooldown_counter": 1}
    path = pdopt({}, LR_Scheduler=saved)
    state = jf.paddle.load_optimizer(path, opt.SGD(opt.lr.ReduceOnPlateau(1.0)), MODEL).schedule
    assert (state.rate, *state.plateau[:3]) == (0.25, 3, 2, 1)
    with pytest.raises(jf.JaxfluidError, match="saved learning rate"):
        jf.paddle.load_optimizer(path, opt.SGD(1.0), MODEL)


def test_frozen_parameters(pdopt):
    with pytest.warns(jf.JaxfluidWarning, match="no slots for .'bias'"):
        jf.paddle.load_optimizer(pdopt(ADAM), opt.Adam(), nn.Linear(1, 1))
    state = jf.paddle.load_optimizer(pdopt(ADAM), opt.Adam(frozen="bias"), nn.Linear(1, 1))
    assert state.moments[0].mu["bias"] is None


def test_another_optimizer_or_model_is_refused(pdopt):
    with pytest.raises(jf.JaxfluidError, match="Adam or AdamW or Lamb"):
        jf.paddle.load_optimizer(pdopt(ADAM), opt.Momentum(), MODEL)
    with pytest.raises(jf.JaxfluidError, match=r"unexpected 'conv2d_0\.w_0'"):
        jf.paddle.load_optimizer(pdopt(ADAM, "conv2d_0.w_0"), opt.Adam(), MODEL)


def test_a_state_dict_nested_in_a_checkpoint_is_found(pdopt):
    path = pdopt({"velocity": 2}, LR_Scheduler={"last_epoch": 3, "last_lr": 0.125})
    inner = jf.load(path)
    momentum = opt.Momentum(opt.lr.ExponentialDecay(1.0, 0.5))
    path.write_bytes(pickle.dumps({"epoch": 1, "opt": inner}, 4))
    state = jf.paddle.load_optimizer(path, momentum, MODEL)
    assert (state.schedule.count, jax.tree.leaves(state.moments)[0].item()) == (3, 2)
    path.write_bytes(pickle.dumps({"g": inner, "d": inner}, 4))
    with pytest.raises(jf.JaxfluidError, match="several optimizers"):
        jf.paddle.load_optimizer(path, momentum, MODEL)


def test_another_rate_or_a_lost_position_needs_a_warm_start(pdopt):
    path = pdopt({"velocity": 2}, learning_rate_0=np.full(1, 0.1, np.float32))
    jf.paddle.load_optimizer(path, opt.Momentum(0.1), MODEL)
    for rate, problem in [(0.5, "rate is 0.1"), (opt.lr.ExponentialDecay(0.5, 0.5), "is unknown")]:
        with pytest.raises(jf.JaxfluidError, match=f"{problem}.*warm_start=True"):
            jf.paddle.load_optimizer(path, opt.Momentum(rate), MODEL)
        state = jf.paddle.load_optimizer(path, opt.Momentum(rate), MODEL, warm_start=True)
        assert (opt.current_lr(state), jax.tree.leaves(state.moments)[0].item()) == (0.5, 2)


def test_betas_that_would_give_a_wrong_step_count_are_refused(pdopt):
    path = pdopt(ADAM | {"beta1_pow_acc": 0.9**11, "beta2_pow_acc": 0.98**11})
    assert jf.paddle.load_optimizer(path, opt.Adam(beta2=0.98), MODEL).schedule.count == 10
    with pytest.raises(jf.JaxfluidError, match="do not fit this optimizer's betas"):
        jf.paddle.load_optimizer(path, opt.Adam(), MODEL)


def test_a_parameter_without_slots_takes_a_first_step_and_the_others_go_on(pdopt):
    late = ADAM | {"beta1_pow_acc": 0.9**101, "beta2_pow_acc": 0.999**101}
    adam, model = opt.Adam(0.1), nn.Linear(1, 1)
    params = {"weight": np.ones((1, 1), "f"), "bias": np.ones(1, "f")}
    with pytest.warns(jf.JaxfluidWarning, match="no slots"):
        state = jf.paddle.load_optimizer(path := pdopt(late), adam, model)
    updates, _ = adam.update(params, state, params)
    np.testing.assert_allclose(updates["bias"], -0.1, 1e-4)
    expected = -0.1 * 0.28 / (1 - 0.9**101) / (0.002998 / (1 - 0.999**101)) ** 0.5
    np.testing.assert_allclose(updates["weight"], expected, 1e-3)

    jf.paddle.save(params, path := path.with_suffix(".pdparams"))
    data = np.ones((2, 1), "f"), np.ones((2, 1), "f")
    with pytest.warns(jf.JaxfluidWarning, match="no slots"):
        state = jf.Trainer(model, loss, adam, data, batch_size=2, warm_start=path, quiet=True).run()
    assert state.opt_state.moments[0].count == 101


def test_a_load_during_a_save_takes_slots_and_names_from_one_version(tmp_path, monkeypatch):
    def save(first, second, start):
        names = {"fc1.weight": first, "fc2.weight": second}
        weights = dict.fromkeys(names, np.ones((1, 1), "f"))
        slots = {
            f"{name}_velocity_0": np.full((1, 1), start + i, "f")
            for i, name in enumerate(names.values())
        }
        files = {"pdparams": weights | {"StructuredToParameterName@@": names}, "pdopt": slots}
        for suffix, value in files.items():
            (tmp_path / "new").write_bytes(pickle.dumps(value, 4))
            (tmp_path / "new").replace(tmp_path / f"m.{suffix}")

    def read_then_save(path):
        monkeypatch.undo()
        loaded = _optimizer_state.read(path)
        save("linear_1.w_0", "linear_0.w_0", 10)
        return loaded

    save("linear_0.w_0", "linear_1.w_0", 1)
    monkeypatch.setattr(_optimizer_state, "read", read_then_save)
    state = jf.paddle.load_optimizer(tmp_path / "m", opt.Momentum(frozen="*.bias"), Net((1, 1, 1)))
    assert [x.item() for x in jax.tree.leaves(state.moments)] == [10, 11]


def test_the_weights_may_have_another_name_as_paddlenlp_writes_them(tmp_path):
    def write(name, value):
        (tmp_path / name).write_bytes(pickle.dumps(value, 4))

    def write_weights(name, first, second):
        names = {"fc1.weight": f"linear_{first}.w_0", "fc2.weight": f"linear_{second}.w_0"}
        names |= {"fc1.bias": f"linear_{first}.b_0", "fc2.bias": f"linear_{second}.b_0"}
        weights = {key: np.ones((1,) * (1 + ("weight" in key)), "f") for key in names}
        write(name, weights | {"StructuredToParameterName@@": names})

    def first_velocity(name, **arguments):
        optimizer = opt.Momentum(frozen="*.bias")
        state = jf.paddle.load_optimizer(tmp_path / name, optimizer, Net((1, 1, 1)), **arguments)
        return state.moments[0].trace["fc1.weight"].item()

    slots = {f"linear_{i}.w_0_velocity_0": np.full((1, 1), i, "f") for i in (1, 2)}
    write("optimizer.pdopt", slots)
    write_weights("model_state.pdparams", 2, 1)  # against the order of the automatic names
    assert [*map(first_velocity, ["optimizer.pdopt", "model_state.pdparams", ""])] == [2, 2, 2]
    write_weights("a_teacher.pdparams", 7, 8)
    write("scheduler.pdparams", {"last_epoch": 3, "last_lr": 0.1})
    assert first_velocity("optimizer.pdopt") == first_velocity("model_state.pdparams") == 2
    write_weights("other.pdparams", 1, 2)
    with pytest.raises(jf.JaxfluidError, match="weights="):
        first_velocity("optimizer.pdopt")
    assert first_velocity("optimizer.pdopt", weights=tmp_path / "other.pdparams") == 1
