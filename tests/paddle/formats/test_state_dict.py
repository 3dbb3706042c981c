import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")


class LeNet(nn.Layer):
    def setup(self):
        self.features = nn.Sequential(
            *(nn.Conv2D(1, 6, 3, stride=1, padding=1), nn.ReLU(), nn.Pool2D(2, "max", 2)),
            *(nn.Conv2D(6, 16, 5), nn.ReLU(), nn.Pool2D(2, "max", 2)),
        )
        self.fc = nn.Sequential(
            nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10, act="softmax")
        )

    def __call__(self, x):
        return self.fc(self.features(x).reshape(x.shape[0], -1))


class Mixed(nn.Layer):
    def setup(self):
        self.z, self.a = nn.Linear(2, 2), nn.Linear(2, 2)
        self.again = self.z
        self.bn, self.act, self.rnn = nn.BatchNorm2D(2), nn.PReLU(), nn.LSTM(2, 2)
        self.create_buffer("ids", lambda: np.zeros(2, np.int32))


@pytest.fixture
def state():
    params, buffers = jax.eval_shape(lambda: jf.init(Mixed(), jax.random.key(0)))
    return {k: np.full(v.shape, i, v.dtype) for i, (k, v) in enumerate((params | buffers).items())}


def assert_loads(saved, state, **options):
    params, buffers = jf.from_state_dict(Mixed(), saved, **options)
    assert set(buffers) == {"bn._mean", "bn._variance", "ids"}
    np.testing.assert_equal(jax.device_get(params | buffers), state)


def automatic(state, **replacements):
    names = nn.automatic_names(Mixed())
    for old, new in replacements.items():
        names = {key: name.replace(old, new) for key, name in names.items()}
    return {names[key]: value for key, value in state.items()}


def test_lenet_gives_paddles_output(shared_data):
    case = shared_data / "paddle-files/lenet18"
    program, io = jf.to_static(LeNet()).eval(), np.load(case / "io.npz")
    weights = jf.from_state_dict(program, jf.load(case / "weights"))
    np.testing.assert_allclose(program(*weights, io["x"])[0], io["y"], atol=1e-5)


def test_names_follow_construction():
    names = nn.automatic_names(Mixed())
    keys = ("z.weight", "a.bias", "bn._variance", "rnn.bias_hh_l0")
    assert [names[key] for key in keys] == [
        *("linear_0.w_0", "linear_1.b_0", "batch_norm2d_0.w_2", "lstm_cell_0.b_1")
    ]


def test_counters_start_anywhere_and_slots_are_ignored(state):
    saved = automatic(
        state, linear_0="fc_9", linear_1="fc_10", batch_norm2d_0="batch_norm_4", p_re_lu="prelu"
    )
    extras = ["fc_9.w_0_moment1_0", "fc_9.b_0_mine_velocity_1", "fc_9.w_0__avg_squared_grad_0"]
    extras += ["learning_rate_0", "@LR_DECAY_COUNTER@"]
    assert_loads(saved | dict.fromkeys(extras, np.ones(1)), state)


def test_paddles_other_spellings(state):
    saved = state | {"again.bias": state["z.bias"], "rnn.0.cell.bias_ih": state["rnn.bias_ih_l0"]}
    saved["act.weight"] = saved.pop("act._weight")
    assert_loads(saved, state)
    with pytest.raises(jf.JaxfluidError, match=r"both stand for 'z\.bias'"):
        jf.from_state_dict(Mixed(), saved | {"again.bias": np.full(2, -1.0)}, strict=False)


def test_one_report_lists_everything(state):
    saved = state | {"a.weight": np.ones((3, 3), np.float32)}
    saved["z.bais"] = saved.pop("z.bias")
    report = r"(?s)missing 'z.bias' \(the nearest is 'z.bais'.*unexpected 'z.bais'.*misshapen 'a.w"
    with pytest.raises(jf.JaxfluidError, match=report):
        jf.from_state_dict(Mixed(), saved)
    with pytest.warns(jf.JaxfluidWarning, match=report):
        params, _ = jf.from_state_dict(Mixed(), saved, strict=False)
    assert params["a.weight"].shape == (2, 2)
    with pytest.raises(jf.JaxfluidError, match="missing"):
        jf.from_state_dict(Mixed(), {"other": np.ones(1)}, strict=False)


def test_rename_settles_an_ambiguity(state):
    saved = automatic(state) | {"linear_5.w_0": state["a.weight"]}
    with pytest.raises(jf.JaxfluidError, match="ambiguous"):
        jf.from_state_dict(Mixed(), saved, strict=False)
    assert_loads(saved, state, rename={"linear_5.w_0": None})
    swap = {"a.bias": "z.bias", "z.bias": "a.bias"}
    assert_loads(state, state | {new: state[old] for old, new in swap.items()}, rename=swap)


def test_wide_types_are_narrowed_unless_they_would_wrap(state):
    assert_loads(state | {"ids": state["ids"].astype(np.int64)}, state)
    with pytest.raises(jf.JaxfluidError, match="32-bit"):
        jf.from_state_dict(Mixed(), state | {"ids": np.array([0, 2**32 + 3])})


def test_master_weights_win(state):
    masters = {"p_re_lu_3.w_0": np.full(1, 0.1, np.float32)}
    expected = state | {"act._weight": masters["p_re_lu_3.w_0"]}
    rounded = {"act._weight": masters["p_re_lu_3.w_0"].astype(np.float16)}
    assert_loads(state | rounded | {"master_weights": masters}, expected)


def test_master_weights_follow_their_values_whatever_the_order_of_construction(state):
    a, z = np.full((2, 2), 0.1, np.float32), np.full((2, 2), 0.7, np.float32)
    saved = state | {"a.weight": a.astype(np.float16), "z.weight": z.astype(np.float16)}
    masters = {"master_weights": {"linear_0.w_0": a, "linear_1.w_0": z}}
    assert_loads(saved | masters, state | {"a.weight": a, "z.weight": z})


def test_what_is_no_state_dict_gets_its_own_advice(state):
    for given, advice in [
        (jf.TrainState(state, {}, (), None, 0), r"state.params \| state.buffers"),
        ((state, {}), r"Pass params \| buffers"),
        ("a.pdparams", "jf.load"),
    ]:
        with pytest.raises(jf.JaxfluidError, match=advice):
            jf.from_state_dict(Mixed(), given)
    with pytest.raises(jf.JaxfluidError, match=r"module, not dict. Check the order[\w ]*.$"):
        jf.from_state_dict(dict(state), Mixed())
