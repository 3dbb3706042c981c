"""Optimizers that were stopped part-way in Paddle, against the steps that Paddle takes next."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.errors import ArgumentError, ArgumentTypeError

paddle = pytest.importorskip("paddle")
nn, po, lr = paddle.nn, paddle.optimizer, paddle.optimizer.lr
L1, L2 = paddle.regularizer.L1Decay, paddle.regularizer.L2Decay
pytestmark = pytest.mark.usefixtures("compile_quickly")
KEY = jax.random.key(0)


class Net(nn.Layer):
    """`spare` is used only when `wide` is set."""

    def __init__(self, sparse=False, **attributes):
        super().__init__()
        paddle.seed(0)
        self.emb = nn.Embedding(9, 3, sparse=sparse)
        self.fc = nn.Linear(3, 3, weight_attr=paddle.ParamAttr(**attributes))
        self.spare = nn.Linear(3, 3, bias_attr=False)

    def forward(self, ids, wide=False):
        hidden = paddle.tanh(self.fc(self.emb(ids)))
        return (((self.spare(hidden) if wide else hidden) - 1) ** 2).sum()


def loss_of(params, ids, wide, sparse):
    rows = jf.functional.embedding(ids, params["emb.weight"], sparse=sparse)
    hidden = jnp.tanh(rows @ params["fc.weight"] + params["fc.bias"][None])
    return (((hidden @ params["spare.weight"] if wide else hidden) - 1) ** 2).sum()


gradient = jax.jit(jf.value_and_grad(loss_of), static_argnums=(2, 3))


def ids_of(step):
    # Paddle's sparse Momentum and RMSProp lose rows when distinct ids come out of order.
    return np.sort(np.random.default_rng(step).integers(0, 9, 4))


def paddle_step(net, optimizer, step, wide=False):
    loss = net(paddle.to_tensor(ids_of(step)), wide)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    if callable(optimizer._learning_rate):
        optimizer._learning_rate.step()
    return float(loss)


def weights(net):
    return {key: tensor.numpy() for key, tensor in net.state_dict().items()}


def assert_goes_on(net, theirs, before=3, wide=lambda step: False, converted=None):
    for step in range(before):
        paddle_step(net, theirs, step, wide(step))
    optimizer, state = converted or jf.paddle.from_optimizer(theirs, net)
    params = weights(net)

    @jax.jit
    def update(params, grads, state):
        updates, state = optimizer.update(grads, state, params)
        return jf.apply_updates(params, updates), state

    for step in range(before, before + 5):
        _, grads = gradient(params, ids_of(step), wide(step), net.emb._sparse)
        params, state = update(params, grads, state)
        paddle_step(net, theirs, step, wide(step))
    for key, wanted in weights(net).items():
        np.testing.assert_allclose(params[key], wanted, rtol=1e-4, atol=1e-5, err_msg=key)
    return optimizer


def decaying():
    return lr.ExponentialDecay(0.05, 0.8)


KINDS = {
    "SGD": {"weight_decay": 0.1},
    "Momentum": {"momentum": 0.8, "use_nesterov": True, "weight_decay": 0.1},
    "Adam": {"beta1": 0.8, "amsgrad": True, "weight_decay": L1(0.1), "name": "named"},
    "AdamW": {"weight_decay": 0.3, "apply_decay_param_fun": lambda name: ".b_" not in name},
    "Adamax": {"beta2": 0.9, "weight_decay": 0.1},
    "Lamb": {"lamb_weight_decay": 0.2, "exclude_from_weight_decay_fn": lambda p: p.ndim == 1},
    "Adagrad": {"initial_accumulator_value": 0.5, "weight_decay": 0.1},
    "RMSProp": {"momentum": 0.5, "centered": True, "weight_decay": 0.1},
    "Adadelta": {"epsilon": 0.01, "weight_decay": 0.1},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_with_a_parameters_own_settings_and_one_that_is_unused(kind):
    net = Net(learning_rate=0.3, regularizer=L2(0.5), need_clip=False)
    clip = nn.ClipGradByGlobalNorm(0.5)
    theirs = getattr(po, kind)(
        decaying(), parameters=net.parameters(), grad_clip=clip, **KINDS[kind]
    )
    assert assert_goes_on(net, theirs).kind == kind


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("AdamW", {"beta1": 0.5, "beta2": 0.9, "weight_decay": 0.5}),
        ("Momentum", {"momentum": 0.5, "weight_decay": L1(0.2)}),
        ("Adam", {"grad_clip": nn.ClipGradByValue(0.1, -0.2), "weight_decay": 0.3}),
        ("RMSProp", {"rho": 0.5, "grad_clip": nn.ClipGradByNorm(0.1)}),
    ],
)
def test_groups_are_clipped_apart_and_what_none_holds_is_frozen(kind, changes):
    net = Net()
    groups = [
        {"params": [net.emb.weight, net.fc.bias]},
        {"params": [net.fc.weight], "learning_rate": 0.2, **changes},
    ]
    clip = nn.ClipGradByGlobalNorm(0.5)
    theirs = getattr(po, kind)(0.05, parameters=groups, grad_clip=clip, weight_decay=0.1)
    assert assert_goes_on(net, theirs, wide=lambda step: True).frozen("spare.weight")


@pytest.mark.parametrize("first_use", [2, 5])
def test_a_parameter_that_joins_late_has_its_own_step_count(first_use):
    net = Net()
    theirs = po.AdamW(0.05, parameters=net.parameters(), weight_decay=0.5)
    assert_goes_on(net, theirs, wide=lambda step: step == first_use)


def test_before_the_first_step():
    net = Net()
    theirs = po.Adam(decaying(), parameters=net.parameters(), use_multi_tensor=True)
    assert_goes_on(net, theirs, before=0, wide=lambda step: True)


def test_a_state_that_was_loaded_but_not_yet_stepped():
    net = Net()
    first, second = (po.Adam(decaying(), parameters=net.parameters()) for _ in range(2))
    for step in range(3):
        paddle_step(net, first, step)
    second.set_state_dict(first.state_dict())
    assert_goes_on(net, first, before=0, converted=jf.paddle.from_optimizer(second, net))
    with pytest.raises(ArgumentError, match="state of other parameters"):
        third = po.Adam(decaying(), parameters=(other := Net()).parameters())
        third.set_state_dict(first.state_dict())
        jf.paddle.from_optimizer(third, other)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("Momentum", {"weight_decay": 0.1}),
        ("Adam", {}),
        ("Adam", {"lazy_mode": True, "grad_clip": nn.ClipGradByGlobalNorm(0.5)}),
        ("Adagrad", {}),
        ("RMSProp", {"momentum": 0.5}),
        ("Lamb", {}),
    ],
)
def test_sparse_gradients(kind, arguments):
    net = Net(sparse=True)
    assert_goes_on(net, getattr(po, kind)(0.05, parameters=net.parameters(), **arguments))


def test_lr_ratio_multiplies_a_parameters_own_rate():
    net = Net(learning_rate=0.5)
    theirs = po.AdamW(0.05, parameters=net.parameters(), weight_decay=0.3)
    theirs._lr_ratio = lambda p: 0.2 if p is net.fc.weight else 1.0  # only a GPU build takes it
    converted = jf.paddle.from_optimizer(theirs, net)
    theirs._lr_ratio, net.fc.weight.optimize_attr["learning_rate"] = None, 0.1
    assert_goes_on(net, theirs, before=0, wide=lambda step: True, converted=converted)


def test_master_weights_keep_the_digits_that_bfloat16_lacks():
    # Paddle's CPU kernels have no master weights, so a float32 twin takes the steps.
    twin, half = (nn.Linear(2, 2, bias_attr=False) for _ in range(2))
    exact = po.Adam(1e-3, parameters=twin.parameters())

    def step():
        twin.weight.sum().backward()
        exact.step()
        exact.clear_grad()

    step()
    half.weight.set_value(twin.weight)
    half.to(dtype="bfloat16")
    theirs = po.Adam(1e-3, parameters=half.parameters(), multi_precision=True)
    saved = {
        name.replace(twin.weight.name, f"{half.weight.name}_fp32_master_0"): value
        for name, value in exact.state_dict().items()
    }
    theirs.set_state_dict(saved | {"master_weights": {half.weight.name: twin.weight.clone()}})
    optimizer, state = jf.paddle.from_optimizer(theirs, half)
    params, update = (
        {"weight": jnp.asarray(twin.weight.numpy(), "bfloat16")},
        jax.jit(optimizer.update),
    )
    for _ in range(5):
        updates, state = update({"weight": jnp.ones((2, 2), "bfloat16")}, state, params)
        params = jf.apply_updates(params, updates)
        step()
    master = params["weight"] + state.moments[-1].remainder["weight"]
    np.testing.assert_allclose(master, twin.weight.numpy(), atol=1e-6)
    np.testing.assert_array_equal(params["weight"], master.astype("bfloat16"))


def test_a_traced_layer_goes_on_with_paddles_losses_through_a_checkpoint(tmp_path):
    net = Net(sparse=True, learning_rate=0.5)
    warmup = lr.LinearWarmup(Halving(0.05), 4, 0.0, 0.05)
    theirs = po.Adam(warmup, parameters=net.parameters(), lazy_mode=True)
    for step in range(3):
        paddle_step(net, theirs, step)
    program, params, buffers = jf.paddle.from_layer(net, ids_of(0))
    optimizer, opt_state = jf.paddle.from_optimizer(theirs, net)
    state = jf.TrainState.create(params, buffers, optimizer, KEY).replace(opt_state=opt_state)
    jf.save(state, tmp_path / "run")
    state = jf.load(tmp_path / "run")
    train = jf.minimize(program.train(), lambda net, ids: net(ids), optimizer)
    for step in range(3, 8):
        state, loss = train(state, ids_of(step))
        np.testing.assert_allclose(loss, paddle_step(net, theirs, step), rtol=1e-5)


# Schedulers


class Halving(lr.LRScheduler):
    """It remembers its last rate, so it is no function of the step alone."""

    def get_lr(self):
        return self.last_lr / 2 if self.last_epoch % 3 == 2 else self.last_lr


class Preset(lr.StepDecay):
    def __init__(self):
        super().__init__(0.5, 4)


def lowered():
    scheduler = lr.CosineAnnealingDecay(0.5, 40)
    scheduler.last_lr = 0.1
    return scheduler


def rates_here(theirs, net, count, **arguments):
    optimizer, state = jf.paddle.from_optimizer(theirs, net, **arguments)
    schedule = optimizer.arguments["learning_rate"]
    rates = jax.jit(schedule.__call__)(int(state.schedule.count) + np.arange(count))
    np.testing.assert_allclose(jf.optimizer.current_lr(state), rates[0], rtol=1e-6)
    return schedule, rates


@pytest.mark.parametrize(
    ("scheduler", "kind"),
    [
        *(
            (scheduler, type(scheduler).__name__)
            for scheduler in [
                lr.CosineAnnealingDecay(0.5, 9, 0.01),
                lr.CosineAnnealingWarmRestarts(0.5, 3, 2, 0.01),
                lr.CyclicLR(0.1, 0.5, 3, 4, "exp_range", 0.9),
                lr.CyclicLR(0.1, 0.5, 3, scale_fn=lambda cycle: 1 / cycle),
                lr.ExponentialDecay(0.5, 0.9, last_epoch=4),
                lr.InverseTimeDecay(0.5, 0.1),
                lr.LambdaDecay(0.5, lambda n: 1.0 if n < 9 else 0.5),
                lr.LinearLR(0.5, 12, 0.2, 0.9),
                lr.LinearWarmup(0.3, 8, 0.0, 0.5),
                lr.LinearWarmup(lr.LinearWarmup(lr.StepDecay(0.4, 3), 4, 0.2, 0.4), 7, 0.0, 0.2),
                lr.MultiStepDecay(0.5, [3, 17], 0.5),
                lr.MultiplicativeDecay(0.5, lambda n: 0.9),
                lr.NaturalExpDecay(0.5, 0.1),
                lr.NoamDecay(16, 8, 2.0),
                lr.OneCycleLR(0.5, 30, 10, 0.001, 0.3, "linear", True),
                lr.PiecewiseDecay([3, 17], [0.5, 0.2, 0.1]),
                lr.PolynomialDecay(0.5, 8, 0.01, 2.0, True),
            ]
        ),
        (Preset(), "StepDecay"),
        (Halving(0.5), "LambdaDecay"),
        (lowered(), "LambdaDecay"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scheduler_goes_on_from_its_position(scheduler, kind):
    net = nn.Linear(1, 1)
    for _ in range(5):
        scheduler.step()
    schedule, rates = rates_here(po.SGD(scheduler, net.parameters()), net, 20)
    assert type(schedule).__name__ == kind
    for rate in np.asarray(rates):
        np.testing.assert_allclose(rate, scheduler(), rtol=1e-5, atol=1e-8)
        scheduler.step()


def test_a_scheduler_that_advances_once_an_epoch():
    net, scheduler = nn.Linear(1, 1), lr.ExponentialDecay(1.0, 0.5)
    theirs = po.Adam(scheduler, parameters=net.parameters())
    for _ in range(4):
        net.weight.sum().backward()
        theirs.step()
    scheduler.step()
    with pytest.warns(jf.JaxfluidWarning, match="steps_per_epoch"):
        jf.paddle.from_optimizer(theirs, net)
    _, rates = rates_here(theirs, net, 4, steps_per_epoch=3)
    np.testing.assert_allclose(rates, [0.5, 0.5, 0.25, 0.25], rtol=1e-6)


@pytest.mark.parametrize("seen", [0, 4])
def test_a_plateau_keeps_what_it_remembers(seen):
    net, scheduler = nn.Linear(1, 1), lr.ReduceOnPlateau(1.0, factor=0.5, patience=1, cooldown=1)
    metrics = [3.0, 4.0, 4.0, 4.0, 4.0, 4.0, 2.0, 4.0]
    for metric in metrics[:seen]:
        scheduler.step(paddle.to_tensor(metric))
    _, state = jf.paddle.from_optimizer(po.SGD(scheduler, net.parameters()), net)
    for metric in metrics[seen:]:
        scheduler.step(metric)
        state = jf.optimizer.report_metric(state, metric)
        assert jf.optimizer.current_lr(state) == scheduler()


# Refusals


class Noisy(lr.LRScheduler):
    def get_lr(self):
        return random.random()


class OwnPlateau(lr.ReduceOnPlateau):
    def step(self, metrics):
        super().step(-metrics)


class OwnStep(po.SGD):
    def step(self):
        super().step()


class OwnClip(nn.ClipGradByNorm):
    def _dygraph_clip(self, pairs):
        return pairs


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: po.RAdam(parameters=p), "not a paddle.optimizer.radam.RAdam"),
        (lambda p: jf.optimizer.SGD(), "must be one of Paddle's"),
        (lambda p: OwnStep(parameters=p), "replaces SGD's method step"),
        (lambda p: po.SGD(parameters=p, grad_clip=OwnClip(1.0)), "OwnClip replaces"),
        (lambda p: po.SGD(Noisy(), p), "different rates"),
        (lambda p: po.SGD(OwnPlateau(0.1), p), "without arguments"),
        (lambda p: po.SGD(parameters=p + nn.Linear(1, 1).parameters()), "not in the layer"),
        (lambda p: po.SGD(parameters=p + p), "'weight' twice"),
        (lambda p: po.Momentum(parameters=p, rescale_grad=0.5), "rescale_grad"),
        (lambda p: po.Adam(parameters=p, beta1=paddle.to_tensor(0.5)), "beta1 is a Tensor"),
        (
            lambda p: po.RMSProp(
                0.1, parameters=[{"params": p[:1]}, {"params": p[1:], "centered": True}]
            ),
            "'centered' for a group",
        ),
    ],
)
def test_what_cannot_be_matched_is_refused(make, cause):
    net = nn.Linear(1, 1)
    with pytest.raises((ArgumentError, ArgumentTypeError), match=cause):
        jf.paddle.from_optimizer(make(net.parameters()), net)


def test_the_trainer_goes_on_from_the_moments(tmp_path):
    layer, x = paddle.nn.Linear(3, 2), np.arange(12, dtype="float32").reshape(4, 3)
    adam = paddle.optimizer.Adam(0.1, parameters=layer.parameters())

    def paddle_steps():
        for _ in range(3):
            layer(paddle.to_tensor(x)).square().mean().backward()
            adam.step()
            adam.clear_grad()

    paddle_steps()
    program, _, _ = jf.paddle.from_layer(layer, x)
    optimizer, opt_state = jf.paddle.from_optimizer(adam, layer)
    options = {"opt_state": opt_state, "save_dir": tmp_path, "quiet": True}
    arguments = program, lambda net, x: (net(x) ** 2).mean(), optimizer, x
    jf.Trainer(*arguments, epochs=1, **options).run()
    state = jf.Trainer(*arguments, epochs=3, **options).run(resume=True)
    paddle_steps()
    np.testing.assert_allclose(state.params["weight"], layer.weight.numpy(), atol=1e-5)


class Partly(Net):
    """At first `emb` has a gradient of 0, and `spare` has none. `unread` never has one."""

    def __init__(self):
        super().__init__()
        self.fc.weight.set_value(np.zeros((3, 3), "float32"))
        self.unread = nn.Linear(1, 1)

    def forward(self, ids, gate):
        hidden = paddle.tanh(self.fc(self.emb(ids)))
        if gate > 0:
            hidden = self.spare(hidden)
        return ((hidden - 1) ** 2).sum()


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_before_the_first_step_no_gradient_is_told_from_one_of_zero(kind):
    net = Partly()
    theirs = getattr(po, kind)(0.05, parameters=net.parameters(), weight_decay=0.3)
    program, params, buffers = jf.paddle.from_layer(net, ids_of(0), np.float32(0), check=False)
    optimizer, opt_state = jf.paddle.from_optimizer(theirs, net)
    state = jf.TrainState.create(params, buffers, optimizer, KEY).replace(opt_state=opt_state)
    step = jf.minimize(program, lambda net, *batch: net(*batch), optimizer)
    for index, gate in enumerate(np.float32([0, 1, 0, 1])):
        state, _ = step(state, ids_of(index), gate)
        paddle_step(net, theirs, index, paddle.to_tensor(gate))
    for key, wanted in weights(net).items():
        np.testing.assert_allclose(state.params[key], wanted, rtol=1e-4, atol=1e-5, err_msg=key)


def test_a_loop_of_ones_own_leaves_an_unread_parameter_alone_from_the_first_step():
    net = Net()
    assert_goes_on(net, po.AdamW(0.05, parameters=net.parameters(), weight_decay=0.3), before=0)
