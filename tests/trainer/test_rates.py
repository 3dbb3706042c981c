import time
import warnings

import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid.errors import JaxfluidWarning
from jaxfluid.optimizer import SGD, current_lr, lr

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")

DATA = (np.ones((8, 2), np.float32), np.ones((8, 1), np.float32))


def squared_error(net, x, y):
    return ((net(x) - y) ** 2).mean()


def trainer(rate, loss_fn=squared_error, **options):
    return jf.Trainer(
        nn.Linear(2, 1), loss_fn, SGD(rate), DATA, batch_size=4, quiet=True, **options
    )


@pytest.mark.parametrize(
    ("saved", "asked", "message", "rate"),
    [
        (0.1, 0.2, "was .*0.1.* is now .*0.2", 0.2),
        (lr.StepDecay(0.1, 50), lr.StepDecay(0.1, 4), "step_size=50.* now .*step_size=4", 0.01),
        (lambda step: 0.1, lambda step: 0.2, "its schedule have changed", 0.2),
    ],
)
def test_a_resume_takes_another_schedule_only_if_told_to(tmp_path, saved, asked, message, rate):
    trainer(saved, save_dir=tmp_path).run()
    changed = trainer(asked, save_dir=tmp_path, epochs=2)
    with pytest.raises(jf.JaxfluidError, match=f"{message}.* allow_changes=True"):
        changed.run(resume=True)
    state = changed.run(resume=True, allow_changes=True)
    assert (state.step, current_lr(state.opt_state)) == (4, pytest.approx(rate))
    assert changed.run(resume=True).step == 4


def test_a_plateau_that_has_cut_its_rate_resumes_silently(tmp_path):
    plateau = lr.ReduceOnPlateau(0.1, "max", factor=0.5, patience=0)
    trainer(plateau, save_dir=tmp_path, epochs=2).run()
    with warnings.catch_warnings(action="error", category=JaxfluidWarning):
        state = trainer(plateau, save_dir=tmp_path, epochs=3).run(resume=True)
    assert current_lr(state.opt_state) == pytest.approx(0.025)


def test_the_speed_leaves_compilation_out(monkeypatch):
    clock, hours = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))

    def slow_to_trace(net, x, y):
        hours.append(1)
        return squared_error(net, x, y)

    run = trainer(0.1, slow_to_trace)
    run.run()
    assert run.history[-1]["samples_per_s"] > 0.1


def test_patience_stops_after_the_best_epoch_and_a_resume_stays_stopped(tmp_path):
    def loss_fn(net, x, y):  # the output rises by 0.3 a step, and is best near 2
        output = net(x).mean()
        return -output, {"distance": abs(output - 2)}

    params = {"weight": np.zeros((2, 1), np.float32), "bias": np.zeros(1, np.float32)}
    options = {"eval_data": DATA, "epochs": 20, "save_dir": tmp_path, "save_epoch_interval": None}
    options |= {"params": params, "monitor": "distance", "patience": 2}
    with pytest.raises(jf.JaxfluidError, match="mode is not given"):
        trainer(0.1, loss_fn, **options)
    run = trainer(0.1, loss_fn, mode="min", **options)
    assert run.run().step == 10  # 1.8 after the third epoch is the best
    assert run.final_checkpoint == run.best_checkpoint == tmp_path / "4"  # the only one saved
    assert run.run(resume=True).step == 10


def test_an_epoch_whose_metric_is_nan_is_not_the_best():
    settings = trainer(0.1, epochs=9, monitor="precision", mode="max", patience=2).settings
    values = [float("nan"), 0.1, 0.2, 0.3, 0.3, float("nan")]
    history = [{"kind": "epoch", "epoch": i, "precision": x} for i, x in enumerate(values)]
    assert [n for n in range(7) if settings.is_finished(n, history[:n])] == [6]
