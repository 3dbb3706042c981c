import json
import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import optimizer as O
from jaxfluid.optimizer import decay, lr
from tests.optimizer.traces import PADDLE, SCHEDULES, build

pytestmark = pytest.mark.usefixtures("compile_quickly")

METRICS = PADDLE["metrics"]


def run(optimizer, metrics, start=None):
    """The rate before each step, and the last weight and state."""

    def step(carry, metric):
        return advance(optimizer, carry, metric), O.current_lr(carry[1])

    def scan(start):
        return jax.lax.scan(step, start or first(optimizer), jnp.asarray(metrics, float))

    end, rates = jax.jit(scan)(start)
    return np.asarray(rates), end


def first(optimizer):
    return jnp.ones(()), optimizer.init(jnp.ones(()))


def advance(optimizer, carry, metric):
    weight, state = carry
    update, state = optimizer.update(jnp.sin(weight), state, weight, value=metric)
    return weight + update, state


def run_together(optimizers, carries, metrics):
    """The weights and states after each metric. All the optimizers make one program."""
    step = jax.jit(lambda old, x: {e: advance(optimizers[e], old[e], x) for e in optimizers})
    return [carries := step(carries, np.float32(metric)) for metric in metrics]


def test_every_class_has_a_trace():
    names = {f"{m.__name__.split('.')[-1]}.{name}" for m in (decay, lr) for name in m.__all__}
    assert names == {expression.split("(")[0] for expression in SCHEDULES}


@pytest.mark.parametrize("expression", SCHEDULES)
def test_rates_follow_paddle(expression):
    schedule, expected = build(expression), SCHEDULES[expression]
    np.testing.assert_allclose(run(O.SGD(schedule), METRICS)[0], expected, rtol=2e-6, atol=1e-7)
    if "Plateau" not in expression:
        stock = optax.sgd(schedule)
        _, updates = jax.lax.scan(
            lambda state, _: stock.update(-jnp.ones(()), state)[::-1], stock.init(0.0), length=24
        )
        np.testing.assert_allclose(updates, expected, rtol=2e-6, atol=1e-7)


def test_rates_follow_the_reference_traces(shared_data):
    def make(case, module):
        arguments = dict(case["kwargs"])
        if isinstance(arguments.get("learning_rate"), dict):
            arguments["learning_rate"] = make(arguments["learning_rate"], module)
        if "lr_lambda" in arguments:
            arguments["lr_lambda"] = lambda n: case["kwargs"]["lr_lambda"]["power_base"] ** n
        return getattr(module, case["class"])(**arguments)

    for case in json.loads((shared_data / "paddle-files/schedules.json").read_text()):
        schedule = make(case, decay if case["paddle"] == "1.8.5" else lr)
        expected = np.array(case["values"])
        if case["class"] == "LinearLrWarmup":  # Fluid forgets to add start_lr
            expected[: schedule.warmup_steps - 1] += schedule.start_lr
        rates = (
            run(O.SGD(schedule), case["metrics"])[0]
            if "metrics" in case
            else jax.jit(schedule)(np.arange(40))
        )
        np.testing.assert_allclose(rates, expected, rtol=2e-6, atol=1e-8, err_msg=str(schedule))


@pytest.mark.slow
def test_a_new_process_resumes_every_schedule_bit_for_bit(tmp_path):
    expressions = [*SCHEDULES, "lambda n: 0.1 / (1 + n)"]
    optimizers = {e: O.Adam(build(e)) for e in expressions}
    starts = jax.jit(lambda: {e: first(optimizer) for e, optimizer in optimizers.items()})()
    straight = run_together(optimizers, starts, METRICS)
    jf.save(straight[8], tmp_path / "half")
    script = """
import sys
import jax, jaxfluid as jf
from tests.optimizer.test_schedules import METRICS, build, run_together
from tests.conftest import OPTIMISED
jax.config.update("jax_disable_most_optimizations", not OPTIMISED)
starts = jf.load(sys.argv[1] + "/half")
# Only a function has to be given again; any other schedule comes from the state.
optimizers = {e: jf.optimizer.Adam(build(e) if "lambda" in e else 123.0) for e in starts}
starts = {e: jf.optimizer.with_schedule(start, start) for e, start in starts.items()}
jf.save(run_together(optimizers, starts, METRICS[9:])[-1], sys.argv[1] + "/end")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    resumed = jf.load(tmp_path / "end")
    for e in expressions:
        got, expected = jax.tree.leaves(resumed[e]), jax.tree.leaves(straight[-1][e])
        assert jax.tree.all(jax.tree.map(np.array_equal, got, expected)), e


def test_a_function_must_be_given_again(tmp_path):
    _, (weight, state) = run(O.SGD(lr.LambdaDecay(0.5, lambda n: math.pow(2, -n))), [0, 0])
    jf.save(state, tmp_path / "state")
    state = jf.load(tmp_path / "state")
    assert O.current_lr(state) == 0.125
    with pytest.raises(jf.JaxfluidError, match="LambdaDecay.*only its position"):
        O.SGD(0.1).update(weight, O.with_schedule(state, state))


def test_with_schedule_keeps_the_moments():
    optimizer = O.Adam(0.1)
    _, (weight, state) = run(optimizer, [0] * 3)
    _, (_, saved) = run(O.SGD(lr.ExponentialDecay(1.0, 0.5)), [0] * 2)
    for schedule, options, expected in [
        (0.5, {}, [0.5, 0.5]),
        (lr.ExponentialDecay(1.0, 0.5), {}, [1, 0.5]),
        (lambda n: 1 / n, {"position": 4}, [0.25, 0.2]),
        (saved, {}, [0.25, 0.125]),
    ]:
        swapped = O.with_schedule(state, schedule, **options)
        assert jax.tree.all(jax.tree.map(np.array_equal, swapped.moments, state.moments))
        np.testing.assert_allclose(run(optimizer, [0, 0], (weight, swapped))[0], expected, 1e-6)


def test_per_epoch_holds_a_rate_and_averages_a_plateaus_metric():
    rates, _ = run(O.SGD(decay.StepDecay(1.0, 1, 0.5).per_epoch(2)), [0] * 5)
    np.testing.assert_allclose(rates, [1, 1, 0.5, 0.5, 0.25], 1e-6)
    plateau = lr.ReduceOnPlateau(1.0, factor=0.5, patience=0).per_epoch(2)
    assert run(O.SGD(plateau), [1, 5, 4, 1, 0, 9, 0])[0].tolist() == [1] * 6 + [0.5]


def test_a_plateau_sees_each_loss_in_a_step_and_each_epoch_in_the_trainer():
    model, x = jf.nn.Linear(1, 1), np.ones((8, 1), "f")
    optimizer = O.SGD(lr.ReduceOnPlateau(1.0, factor=0.5, patience=0))

    def stuck(net, x):
        return 0 * net(x).sum() + 1

    key = jax.random.key(0)
    state = jf.TrainState.create(*jf.init(model, key), optimizer, key)
    step = jf.minimize(model, stuck, optimizer)
    for _ in range(3):
        state, _ = step(state, x)
    assert O.current_lr(state.opt_state) == 0.25
    trainer = jf.Trainer(model, stuck, optimizer, x, x, epochs=4, batch_size=2, quiet=True)
    trainer.run()
    assert [r["lr"] for r in trainer.history if r["kind"] == "epoch"] == [1, 1, 0.5, 0.25]


def test_a_function_written_for_python_ints_gives_pythons_answer():
    for function in (lambda n: 10 ** -(n // 2), lambda n: [1, 1, 0.1, 0.1, 0.01][n]):
        rates = jax.jit(lr.LambdaDecay(1.0, function))(np.arange(5))
        np.testing.assert_allclose(rates, [1, 1, 0.1, 0.1, 0.01], 1e-6)


def test_slow_decays_stay_accurate():
    np.testing.assert_allclose(lr.ExponentialDecay(1.0, 0.99999)(10**5), 0.99999**10**5, 1e-6)
    assert lr.OneCycleLR(0.5, 10)(50) == np.float32(1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: O.SGD(decay.StepDecay(0.1, 2)), "per_epoch"),
        (lambda: O.SGD(lr.LinearWarmup(decay.StepDecay(0.1, 2), 2, 0, 1)), "per_epoch"),
        (lambda: O.SGD(-0.1), "learning_rate must be"),
        (lambda: O.SGD("0.1"), "learning_rate must be"),
        (lambda: lr.PiecewiseDecay([5, 3], [1, 2, 3]), "increasing"),
        (lambda: lr.PiecewiseDecay([3], [1]), "need 2 values"),
        (lambda: lr.StepDecay(0.1, 0), "step_size"),
        (lambda: lr.ReduceOnPlateau(0.1, mode="best"), "min, max"),
        (lambda: lr.ReduceOnPlateau(0.1)(0), "follows a metric"),
        (lambda: O.current_lr(optax.adam(0.1).init(0.0)), "stock optax"),
    ],
)
def test_misuse_is_explained(make, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        make()


def test_a_rate_that_was_read_outlives_the_donated_state():
    optimizer, params = O.SGD(lr.StepDecay(0.5, 1)), {"w": jnp.ones(2)}
    state = optimizer.init(params)
    rate = O.current_lr(state)
    jax.jit(optimizer.update, donate_argnums=1)(params, state)
    assert float(rate) == 0.5


def test_a_plateau_schedule_that_could_never_cut_is_refused():
    with pytest.raises(jf.JaxfluidError, match="below 1"):
        decay.ReduceLROnPlateau(0.1, decay_rate=1.0)
