"""Live layers against what Paddle itself computes from them."""

import logging
import random
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError, ArgumentTypeError, CaptureError
from jaxfluid.sparse import SelectedRows

paddle = pytest.importorskip("paddle")
nn = paddle.nn
pytestmark = pytest.mark.usefixtures("compile_quickly")
KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_close(ours, paddles):
    np.testing.assert_allclose(ours, paddles.numpy(), rtol=1e-4, atol=1e-5)


class Around(nn.Layer):
    """A linear layer, with any function of it and the inputs as its forward."""

    def __init__(self, function, **parts):
        super().__init__()
        self.fc, self.function = nn.Linear(3, 3), function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def assert_trains_alike(layer, *inputs):
    """The loss, its gradients and the buffers of one call in train mode."""
    program, params, buffers = jf.paddle.from_layer(layer, *inputs)

    def loss(params):
        y, after = program.train()(params, buffers, *inputs, key=KEY)
        return jax.numpy.sin(y).sum(), after

    (value, after), grads = jax.value_and_grad(loss, has_aux=True)(params)
    wanted = paddle.sin(layer(*map(paddle.to_tensor, inputs))).sum()
    wanted.backward()
    assert_close(value, wanted)
    state = layer.state_dict()
    for key, grad in grads.items():
        own = state[key].grad
        assert_close(grad, paddle.zeros_like(state[key]) if own is None else own)
    for key, array in after.items():
        assert_close(array, state[key])
    return params, buffers


def test_modes_are_traced_apart_and_frozen_norms_stay_frozen():
    def forward(self, x):
        self.aside(x)
        y = self.kept(self.frozen(self.norm(self.fc(x))))
        return y + self.auxiliary(y) if self.training else y

    norms = {"norm": {}, "aside": {}, "kept": {}, "frozen": {"use_global_stats": True}}
    parts = {name: nn.BatchNorm1D(3, **options) for name, options in norms.items()}
    layer = Around(forward, auxiliary=nn.Linear(3, 3), unread=nn.Linear(1, 1), **parts)
    layer.kept.eval()
    layer.fc.bias.stop_gradient = True
    params, buffers = assert_trains_alike(layer, normal(4, 3))
    assert {*params, *buffers} == {*layer.state_dict()}
    assert {"fc.bias", "norm._mean"} <= buffers.keys() and "unread.weight" in params


def test_tied_weights_stay_tied_and_no_grad_stops_the_gradient():
    def forward(self, x):
        with paddle.no_grad():
            target = self.fc(x)
        return self.other(self.fc(x)) * target + self.fc(x).detach() * self.constant

    layer = Around(forward, other=nn.Linear(3, 3), constant=paddle.ones([3]))
    layer.other.weight = layer.fc.weight
    params, _ = assert_trains_alike(layer, normal(2, 3))
    assert "other.weight" not in params


def test_tensors_with_one_name_are_not_confused():
    with paddle.utils.unique_name.guard():
        first = nn.Linear(3, 3)
    with paddle.utils.unique_name.guard():
        second = nn.Linear(3, 3)
    assert_trains_alike(nn.Sequential(first, nn.Tanh(), second), normal(2, 3))


def test_an_lstm_and_an_encoder_layer():
    def forward(self, x):
        return self.encoder(self.lstm(x)[0])

    encoder = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0)
    assert_trains_alike(Around(forward, lstm=nn.LSTM(3, 4), encoder=encoder), normal(2, 3, 3))


class Branching(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, x):
        for part in [self.fc]:
            y = part(x)
        if x.sum() > 0:
            y = y * 2
        while y.abs().sum() < 50:
            y = y * 3
        kept = y[y > 0]
        return y / (kept.shape[0] + 1)


def test_branches_loops_and_sizes_follow_the_data():
    layer, x = Branching(), normal(2, 3)
    program, params, buffers = jf.paddle.from_layer(layer, x)
    for other in (-x, x * 9, normal(5, 3)):
        assert_close(program(params, buffers, other)[0], layer(paddle.to_tensor(other)))
    assert_trains_alike(layer, x)


def test_rows_picked_by_a_mask_train_in_one_compiled_step():
    def forward(self, x):
        mask = x[:, :1] > 0
        rows = paddle.masked_select(self.fc(x), mask.tile([1, 3])).reshape([-1, 3])
        return (rows * paddle.masked_select(x[:, :1], mask).unsqueeze(-1)).mean()

    layer, x = Around(forward), normal(7, 3)
    program, params, buffers = jf.paddle.from_layer(layer, x, check=False)
    grads = jax.jit(jax.grad(lambda params: program(params, buffers, x)[0]))(params)
    layer(paddle.to_tensor(x)).backward()
    assert_close(grads["fc.weight"], layer.fc.weight.grad)


def test_inputs_and_outputs_keep_their_nesting_and_the_rest_is_static():
    def forward(self, batch, times=1, *, kind="sum"):
        y = self.fc(batch["x"]) * times + paddle.gather(batch["x"], batch["ids"][0])
        return {"z": getattr(y, kind)(), "a": [y, None], "kind": kind}

    layer, batch = Around(forward), {"x": normal(2, 3), "ids": [np.array([1, 0])]}
    program, params, buffers = jf.paddle.from_layer(layer, batch)
    tensors = jax.tree.map(paddle.to_tensor, batch)
    found, _ = program(params, buffers, tensors, 3, kind="max")
    wanted = layer(tensors, 3, kind="max")
    assert (list(found), found["a"][1], found["kind"]) == (["z", "a", "kind"], None, "max")
    assert_close(found["z"], wanted["z"])
    assert "input   args: " in repr(program) or "input   x0: " in repr(program)


def test_dropout_draws_from_the_key():
    layer, x = nn.Dropout(0.5), np.ones((40, 3), "float32")
    program, params, buffers = jf.paddle.from_layer(layer, x)
    first, second = (program.train()({}, {}, x, key=jax.random.key(k))[0] for k in (0, 1))
    assert {*np.unique(first)} == {0, 2} and not np.array_equal(first, second)
    np.testing.assert_array_equal(program(params, buffers, x)[0], x)


def test_a_sparse_table_gets_selected_rows_and_the_weights_go_back():
    layer, ids = nn.Sequential(nn.Embedding(50, 3, sparse=True), nn.Linear(3, 1)), np.array([7, 9])
    program, params, buffers = jf.paddle.from_layer(layer, ids)
    loss = lambda params: jf.apply(program.model, params, buffers, ids)[0].sum()  # noqa: E731
    assert isinstance(jf.value_and_grad(loss)(params)[1]["0.weight"], SelectedRows)
    optimizer = jf.optimizer.Adam(0.1)
    state = jf.TrainState.create(params, buffers, optimizer, KEY)
    step = jf.minimize(program, lambda net, ids: F.mse_loss(net(ids), np.ones((2, 1))), optimizer)
    losses = []
    for _ in range(5):
        state, value = step(state, ids)
        losses.append(value)
    assert losses[-1] < losses[0]
    trained = state.params | state.buffers
    with pytest.raises(ArgumentError, match="lacks '1.bias'"):
        jf.paddle.update_layer(layer, {k: v for k, v in trained.items() if k != "1.bias"})
    assert not np.array_equal(layer[1].weight.numpy(), trained["1.weight"])
    jf.paddle.update_layer(layer, trained)
    assert_close(program(state.params, state.buffers, ids)[0], layer(paddle.to_tensor(ids)))


class Reversed(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, weight, rate):
        ctx.rate = rate
        ctx.save_for_backward(x)
        return x * 2 + weight

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensor()
        return -ctx.rate * grad * x, grad.sum(0) * 5


def test_a_pylayers_own_backward_is_honoured():
    layer = Around(lambda self, x: Reversed.apply(self.fc(x), self.fc.bias, 0.5) * 3)
    assert_trains_alike(layer, normal(2, 3))


def test_the_layer_and_paddles_state_are_left_as_they_were(capfd, caplog):
    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        self.last = self.norm(self.fc(x))
        return self.last

    layer = Around(forward, calls=0, seen=[], norm=nn.BatchNorm1D(3))
    before = {key: tensor.numpy() for key, tensor in layer.state_dict().items()}
    attributes = dict(vars(layer))
    paddle.seed(1)
    with caplog.at_level(logging.INFO, "paddle"):
        program, params, buffers = jf.paddle.from_layer(layer, normal(2, 3))
        program.train()(params, buffers, normal(2, 3))
    drawn = paddle.rand([1]).item()
    paddle.seed(1)
    assert drawn == paddle.rand([1]).item() and paddle.in_dynamic_mode()
    assert vars(layer).keys() == attributes.keys() and not hasattr(layer, "last")
    assert (layer.calls, layer.seen, layer.norm.training) == (0, [], True)
    np.testing.assert_equal({key: x.numpy() for key, x in layer.state_dict().items()}, before)
    assert (tuple(capfd.readouterr()), caplog.text) == (("", ""), "")


def warming_up(self, x):
    self.calls += 1
    return x * 2 if self.calls > 100 else x


def remembering(self, x):
    self.mean = x.mean() + getattr(self, "mean", 0)
    return x - self.mean


def freezing(self, x):
    self.fc.weight.stop_gradient = True
    return self.fc(x)


def counting(self, x):
    self.calls += self.training
    return x * self.calls


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x * float(np.sum(x.numpy())), r"test_from_layer.py:\d+: .*np.sum"),
        (lambda self, x: x * (1 if paddle.in_dynamic_mode() else 2), "values up to"),
        (lambda self, x: x if not self.training or random.random() < 2 else -x, "random generator"),
        (counting, "Python state"),
        (warming_up, "Python state"),
        (remembering, "Python state"),
        (freezing, "sets stop_gradient on fc.weight"),
        (lambda self, x: x @ x, r"(?s)x @ x.*fails on the example inputs"),
    ],
)
def test_what_a_trace_would_freeze_is_refused(forward, message):
    with pytest.raises(CaptureError, match=message):
        program, params, buffers = jf.paddle.from_layer(Around(forward, calls=1), normal(2, 3))
        program.train()(params, buffers, normal(2, 3))


def test_only_a_paddle_layer_is_taken():
    with pytest.raises(ArgumentTypeError, match="paddle.nn.Layer, not Linear"):
        jf.paddle.from_layer(jf.nn.Linear(1, 1), normal(1, 1))


def test_an_export_with_a_free_batch_needs_no_paddle(tmp_path):
    layer = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1D(2))
    program, params, buffers = jf.paddle.from_layer(layer, normal(2, 3))
    jf.save_program(program, params, buffers, tmp_path / "free", [jf.InputSpec([None, 3])])
    jf.save_program(program, params, buffers, tmp_path / "fixed", gradient=False)
    script = (
        "import sys, numpy as np, jaxfluid as jf; program, *state = jf.load_program(sys.argv[1]);"
        "print(program(*state, np.ones((5, 3)))[0].sum(), 'paddle' in sys.modules)"
    )
    command = [sys.executable, "-c", script, tmp_path / "free"]
    total, has_paddle = subprocess.check_output(command, text=True).split()
    layer.eval()
    assert_close(float(total), layer(paddle.ones([5, 3])).sum())
    assert has_paddle == "False"


def test_nothing_is_logged_in_a_new_process(tmp_path):
    script = (
        "import sys, numpy as np, paddle, jaxfluid as jf; nn = paddle.nn;"
        "layer = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Flatten());"
        "print('start', file=sys.stderr, flush=True);"
        "jf.save(jf.paddle.from_layer(layer, np.ones((2, 3)))[1], sys.argv[1])"
    )
    command = [sys.executable, "-c", script, tmp_path / "run"]
    assert subprocess.run(command, capture_output=True, text=True).stderr.endswith("start\n")


class Sometimes(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, x):
        if x.sum() > 0:  # noqa: SIM108
            loss = self.fc(x).sum()
        else:
            loss = paddle.zeros([1])
        return loss


def test_a_scalar_and_a_vector_of_one_may_meet_after_a_branch():
    layer, x = Sometimes(), np.abs(normal(2, 3))
    program, params, buffers = jf.paddle.from_layer(layer, x)
    assert_close(program(params, buffers, x)[0], layer(paddle.to_tensor(x)))
    assert program(params, buffers, -x)[0] == 0


class Suppressing(nn.Layer):
    """It adds its op as PaddleDetection does outside eager mode."""

    def forward(self, boxes, scores):
        options = {"score_threshold": 0.1, "nms_top_k": 5, "keep_top_k": 5, "nms_threshold": 0.3}
        options |= {"normalized": True, "nms_eta": 1.0, "background_label": -1}
        if paddle.in_dynamic_mode():
            return paddle._C_ops.multiclass_nms3(boxes, scores, None, *options.values())[0]
        helper = paddle.base.layer_helper.LayerHelper("multiclass_nms3")
        out = helper.create_variable_for_type_inference(boxes.dtype)
        helper.append_op(
            "multiclass_nms3", {"BBoxes": boxes, "Scores": scores}, {"Out": out}, options
        )
        return out


def test_an_op_that_is_added_in_paddle_2s_way():
    boxes = np.array([[[0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]]], "float32")
    scores = np.array([[[0.5, 0.75, 0.25]]], "float32")
    program, _, _ = jf.paddle.from_layer(Suppressing(), boxes, scores)
    assert program({}, {}, boxes, scores)[0][:, 1].tolist() == [0.75, 0.25]


def test_ops_in_place_change_activations_and_buffers():
    def forward(self, x):
        y, total = self.fc(x), paddle.zeros([2, 3])
        y.scale_(3.0)
        total.add_(y)
        total.unsqueeze_(0)
        self.mean.scale_(0.9).add_(x.mean(0).detach())
        return total * 2

    layer = Around(forward)
    layer.register_buffer("mean", paddle.ones([3]))
    assert_trains_alike(layer, normal(2, 3))


def test_an_eager_tensor_may_stand_left_of_an_operator():
    table = paddle.to_tensor(normal(2, 3, seed=1))
    layer = Around(lambda self, x: (table + self.fc(x)) * (-table)[0] * (table > x).cast("float32"))
    assert_trains_alike(layer, normal(2, 3))


def test_a_layer_under_to_static_is_taken_as_it_was_written():
    layer, x = nn.Sequential(nn.Linear(3, 2)), normal(2, 3)
    wanted = layer(paddle.to_tensor(x))
    program, params, buffers = jf.paddle.from_layer(paddle.jit.to_static(layer), x)
    assert_close(program(params, buffers, x)[0], wanted)


def test_later_changes_to_the_layer_do_not_reach_new_shapes():
    layer = Around(lambda self, x: x * self.factor, factor=2)
    program, params, buffers = jf.paddle.from_layer(layer, normal(2, 3))
    layer.factor = 5
    assert (program(params, buffers, np.ones((1, 3)))[0] == 2).all() and layer.factor == 5


def test_a_buffer_that_is_assigned_leaves_its_old_value_alone():
    def forward(self, x):
        old = self.mean
        self.mean = 0.5 * self.mean + x.mean(0).detach()
        self.mean += 1
        return self.fc(x) * old + self.mean

    layer = Around(forward)
    layer.register_buffer("mean", paddle.ones([3]))
    assert_trains_alike(layer, normal(2, 3))


def test_two_buffers_change_places():
    def forward(self, x):
        self.first, self.second = self.second, self.first
        return self.fc(x) * self.first

    layer = Around(forward)
    layer.register_buffer("first", paddle.ones([3]))
    layer.register_buffer("second", paddle.full([3], 2.0))
    assert_trains_alike(layer, normal(2, 3))


def hooking(self, x):
    y = self.fc(x)
    y.register_hook(lambda gradient: -gradient)
    return y + x


def test_a_gradient_hook_in_forward_is_refused():
    with pytest.raises(CaptureError, match="gradient hook"):
        jf.paddle.from_layer(Around(hooking), normal(2, 3))


class ReversedSometimes(Sometimes):
    def forward(self, x):
        y = Reversed.apply(self.fc(x), self.fc.bias, 0.5)
        if x.sum() > 0:
            y = y * 2
        return y


def test_a_pylayer_beside_a_branch():
    assert_trains_alike(ReversedSometimes(), normal(2, 3))


def test_the_callers_no_grad_does_not_reach_the_trace():
    layer, x = nn.Linear(3, 1), normal(2, 3)
    with paddle.no_grad():
        program, params, buffers = jf.paddle.from_layer(layer, x)
    assert jax.grad(lambda p: program(p, buffers, x)[0].sum())(params)["bias"] == 2
    layer.to(dtype="float64")
    with pytest.raises(CaptureError, match="has since cast weight"):
        program.train()(params, buffers, x)


@pytest.mark.parametrize("hook", [lambda g: g.clip(-5, 5), lambda g: paddle.nan_to_num(g)])
def test_a_parameters_hook_is_refused_if_it_changes_the_gradient(hook, capfd):
    layer, x = Around(lambda self, x: self.fc(x)), normal(2, 3)
    layer.seen = []
    layer.fc.bias.register_hook(layer.seen.append)
    handle = layer.fc.weight.register_hook(hook)
    with pytest.raises(CaptureError, match="fc.weight has a hook"):
        jf.paddle.from_layer(layer, x)
    handle.remove()
    jf.paddle.from_layer(layer, x, check=False)
    assert (layer.fc.weight.grad, layer.seen, *capfd.readouterr()) == (None, [], "", "")
    assert_trains_alike(layer, x)


def counting_eagerly(self, x):
    self.count += self.training and paddle.in_dynamic_mode()
    return self.fc(x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: self.fc(x) + (self.training and paddle.in_dynamic_mode()), "output"),
        (counting_eagerly, "the buffer count"),
    ],
)
def test_train_mode_is_compared_when_it_first_runs(forward, message):
    layer, x, optimizer = Around(forward), normal(2, 3), jf.optimizer.SGD(0.1)
    layer.register_buffer("count", paddle.zeros([1]))
    program, params, buffers = jf.paddle.from_layer(layer, x)
    step = jf.minimize(program, lambda net, x: net(x).sum(), optimizer)
    for _ in range(2):
        with pytest.raises(CaptureError, match=f"in train mode.* gives {message}"):
            step(jf.TrainState.create(params, buffers, optimizer, KEY), normal(5, 3))


@pytest.mark.filterwarnings("ignore:When training")
def test_neither_later_weights_nor_magnified_rounding_fail_the_comparison():
    layer = nn.Sequential(
        *(part for _ in range(5) for part in (nn.Linear(3, 3), nn.BatchNorm1D(3)))
    )
    layer[0].bias.set_value(normal(3))
    program, params, buffers = jf.paddle.from_layer(layer, np.zeros((7, 3), "float32"))
    x = normal(7, 3)
    wanted = layer(paddle.to_tensor(x))
    layer[-1].bias.set_value(normal(3))
    assert_close(program.train()(params, buffers, x)[0], wanted)
    np.testing.assert_array_equal(layer[-1].bias.numpy(), normal(3))
