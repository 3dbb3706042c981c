import jax
import optax
import pytest

from jaxfluid import optimizer as O
from jaxfluid.optimizer import decay, lr
from tests.optimizer.traces import OPTIMIZERS, SCHEDULES, build


def test_every_schedule_and_optimizer_can_be_made_again_from_its_repr():
    for expression in (e for e in SCHEDULES if "lambda" not in e):
        schedule = build(expression)
        assert eval(repr(schedule), dict(vars(O))) == schedule
    for expression in (e for e in OPTIMIZERS if "lambda" not in e):
        optimizer = build(expression)
        assert build(repr(optimizer)).arguments == optimizer.arguments


@pytest.mark.parametrize(
    "text",
    [
        "Adam(learning_rate=0.001)",
        "Adam(learning_rate=0.1, beta2=0.9, lazy_mode=False, weight_decay=L1Decay(coeff=0.1))",
        "SGD(learning_rate=0.1, grad_clip=ClipGradByNorm(clip_norm=1.0), frozen=['emb'])",
        "AdamW(learning_rate=decay.NoamDecay(d_model=64, warmup_steps=9), weight_decay=0.1)",
        "decay.MultiStepDecay(learning_rate=0.1, milestones=[2, 5]).per_epoch(7)",
        "lr.LambdaDecay(learning_rate=0.1, lr_lambda=abs, last_epoch=3)",
    ],
)
def test_only_the_arguments_that_matter_are_shown(text):
    assert repr(build(text)) == text


def test_a_state_shows_its_schedule_and_position():
    state = O.ScheduleState.create(lr.StepDecay(0.5, 2), 3)
    schedule = "lr.StepDecay(learning_rate=0.5, step_size=2)"
    assert repr(state) == f"ScheduleState({schedule}, count=3, rate=0.05)"
    assert repr(O.SGD(0.1).init(0.0).schedule) == "ScheduleState(constant, count=0, rate=0.1)"
    assert "best=inf, bad_count=0" in repr(O.ScheduleState.create(decay.ReduceLROnPlateau(0.1)))


def test_a_state_has_a_repr_whatever_it_holds():
    state, texts = O.SGD(optax.constant_schedule(0.5)).init(0.0).schedule, []
    assert repr(state) == "ScheduleState(<function>, count=0, rate=0.5)"
    assert "lr.Future(...)" in repr(state.replace(spec=("lr.Future", ())))
    assert "count=None" in repr(jax.tree.map(lambda _: None, state))
    jax.eval_shape(lambda traced: texts.append(repr(traced)), state)
    state.rate.delete()
    assert "rate=float32[]" in texts[0] and "rate=float32[]" in repr(state)
