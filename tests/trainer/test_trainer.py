import functools
import io
import math
import os
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid.checkpoint._manifest import NAME as MANIFEST
from jaxfluid.distributed import _launch
from jaxfluid.errors import ArgumentError, FormatError, StorageError, TrainingError
from jaxfluid.trainer import Dataset, Field, Fields, auc

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(22, 3)).astype(np.float32)
Y = X @ np.array([1, -2, 0.5], np.float32)
IDS = RNG.integers(0, 9, 22)


def squared_error(net, x, y):
    return jnp.mean((net(x)[:, 0] - y) ** 2)


def regression(data=(X, Y), loss_fn=squared_error, model=None, optimizer=None, **options):
    defaults = {"batch_size": 8 if isinstance(data, tuple) else None, "quiet": True}
    model, optimizer = model or nn.Linear(3, 1), optimizer or jf.optimizer.SGD(0.1)
    return jf.Trainer(model, loss_fn, optimizer, data, **defaults | options)


def records(trainer, kind):
    return [record for record in trainer.history if record["kind"] == kind]


def names(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def assert_same_state(a, b):
    a, b = (state.replace(key=jax.random.key_data(state.key)) for state in (a, b))
    jax.tree.map(np.testing.assert_array_equal, a, b)


def test_matches_gradient_descent_written_by_hand():
    params = {"weight": jnp.zeros((3, 1)), "bias": jnp.zeros(1)}
    trainer = regression(epochs=2, shuffle=False, params=params, print_interval=2)
    state = trainer.run()

    w, b, losses = np.zeros(3), 0.0, []
    for start in (0, 8, 16) * 2:
        x, y = X[start : start + 8], Y[start : start + 8]
        error = x @ w + b - y
        losses.append(np.mean(error**2))
        w, b = w - 0.2 * x.T @ error / len(x), b - 0.2 * error.mean()
    np.testing.assert_allclose(state.params["weight"][:, 0], w, rtol=1e-5)
    by_epoch = np.average(np.reshape(losses, (2, 3)), axis=1, weights=[8, 8, 6])
    np.testing.assert_allclose([r["loss"] for r in records(trainer, "epoch")], by_epoch, rtol=1e-5)
    by_period = [np.mean(losses[:2]), losses[3], np.average(losses[4:], weights=[8, 6])]
    np.testing.assert_allclose([r["loss"] for r in records(trainer, "step")], by_period, rtol=1e-5)
    assert trainer.history[-1]["lr"] == pytest.approx(0.1)
    assert not params["weight"].any()  # the caller's arrays were not donated


def test_the_short_last_batch_compiles_once():
    traced = []

    def loss_fn(net, x, y):
        traced.append(len(x))
        return squared_error(net, x, y)

    assert regression(loss_fn=loss_fn, epochs=4).run().step == 12
    assert traced == [8, 6]


def test_each_epoch_sees_every_sample_once_in_a_new_order():
    def loss_fn(net, batch):
        return net(batch["x"]).sum() * 0, {"id": batch["id"][0]}

    data = {"x": X, "id": np.arange(22)}
    trainer = regression(data, loss_fn, batch_size=1, print_interval=1, epochs=2)
    trainer.run()
    first, second = np.reshape([r["id"] for r in records(trainer, "step")], (2, 22)).tolist()
    assert sorted(first) == sorted(second) == list(range(22))
    assert first != second


def test_a_stock_linen_model_and_optimizer_train_from_a_generator():
    batches = ((X[i : i + 11], Y[i : i + 11]) for i in (0, 11))
    trainer = regression(batches, model=linen.Dense(1), optimizer=optax.sgd(0.1))
    state = trainer.run()
    assert state.step == 2  # the batch that gave the shapes was trained on too
    assert state.params["kernel"].shape == (3, 1)
    assert "lr" not in trainer.history[-1]


def test_dicts_keep_their_order_in_batches_and_metrics(tmp_path):
    def loss_fn(net, batch):
        x = jnp.stack(list(batch["x"].values()), 1)
        return squared_error(net, x, batch["y"]), {"z": x[:, 0].mean(), "a": x[:, 2].mean()}

    def parse(line):
        *x, y = map(float, line.split())
        return {"y": y, "x": dict(zip("cab", x, strict=True))}

    np.savetxt(tmp_path / "data", np.column_stack([X, Y]))
    arrays = {"y": Y, "x": dict(zip("cab", X.T, strict=True))}
    plain = regression(eval_data=(X, Y), batch_size=22, shuffle=False)
    expected = plain.run().params["weight"]
    for data in (arrays, Dataset(tmp_path / "data", parse), [arrays]):
        size = None if isinstance(data, list) else 22
        trainer = regression(data, loss_fn, eval_data=data, batch_size=size, shuffle=False)
        np.testing.assert_allclose(trainer.run().params["weight"], expected, rtol=1e-5)
        assert trainer.context["eval"]["loss"] == pytest.approx(plain.context["eval"]["loss"], 1e-5)
        assert list(trainer.context["eval"])[-3:] == ["loss", "z", "a"]


def test_a_function_gives_the_batches_of_each_epoch():
    assert regression(lambda epoch: [(X, Y)] * (epoch + 1), epochs=3).run().step == 6


def test_evaluation_is_in_eval_mode_and_weighs_batches_by_size():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 1))
    trainer = regression(model=model, eval_data=(X, Y), epochs=2, eval_interval=1)
    params = trainer.run().params
    expected = np.mean(((X @ params["1.weight"] + params["1.bias"][None])[:, 0] - Y) ** 2)
    assert [r["epoch"] for r in records(trainer, "eval")] == [0, 1]
    assert trainer.context["eval"]["loss"] == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": iter([(X, Y)]), "epochs": 2}, "read only once"),
        ({"data": []}, "no batches"),
        ({"data": (X, Y[:5])}, "first axis"),
        ({"data": "train.txt"}, "Dataset"),
        ({"data": [(X, Y)], "batch_size": 4}, "Leave batch_size out"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"epochs": 1.5}, "epochs is 1.5"),
        ({"keep_last": 2}, "nowhere to save"),
        ({"eval_interval": 1}, "no eval_data"),
        ({"loss_fn": lambda net, x, y: (net(x).sum(), {"y": y})}, "'y' .* not a scalar"),
        ({"loss_fn": lambda net, x, y: (net(x).sum(), {"step": y[0]})}, "named 'step'"),
        ({"loss_fn": lambda net, x, y: (net(x).sum(), y[0])}, "name: metric"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        regression(**options).run()


def test_bad_data_and_bad_folders_are_refused_before_anything_is_written(tmp_path):
    (tmp_path / "data").write_text("1 2 3\t1\n1 2\t1\n")
    dataset = Dataset(tmp_path / "data", Fields(Field("x", 3), Field("y")))
    with pytest.raises(FormatError, match="line 2"):
        regression(eval_data=dataset, init_model_dir=tmp_path / "init").run()
    with pytest.raises(StorageError, match="not a folder"):
        regression(save_dir=tmp_path / "data" / "run", init_model_dir=tmp_path / "init").run()
    assert names(tmp_path) == ["data"]


def test_stages_can_be_replaced_and_added():
    trainer, seen = regression(), []

    def infer(context):
        context["status"] = "report"

    def report(context):
        seen.append(int(context["state"].step))
        context["is_exit"] = True

    trainer.register("infer_pass", infer)
    trainer.regist_context_processor("report", report)
    assert trainer.run().step == 3
    assert seen == [3]


def test_bind_replaces_the_model_and_data_and_keeps_the_rest(tmp_path):
    trainer = regression(model=nn.Linear(5, 1), save_dir=tmp_path)
    trainer.register("infer_pass", lambda context: context.update(is_exit=True, mine=True))
    trainer.bind(nn.Linear(3, 1), (X[:16], Y[:16]))
    assert trainer.final_checkpoint is None
    assert trainer.run().step == 2
    assert trainer.context["mine"]
    assert trainer.final_checkpoint == tmp_path / "0"


@pytest.mark.parametrize(
    ("handler", "message"),
    [(lambda c: None, "did not move on"), (lambda c: c.update(status="tain"), "no stage 'tain'")],
)
def test_a_stage_must_lead_somewhere(handler, message):
    trainer = regression()
    trainer.register("init_pass", handler)
    with pytest.raises(TrainingError, match=message):
        trainer.run()


def test_checkpoints_follow_the_intervals(tmp_path, capsys):
    folder = tmp_path / "[red]run"
    options = {"save_epoch_interval": 2, "save_step_interval": 5, "print_interval": 4}
    state = regression(epochs=4, save_dir=folder, quiet=False, **options).run()
    assert names(folder) == ["0", "2", "3", "step_10", "step_5"]
    weights, optimizers = jf.load_persistables(folder / "3")
    np.testing.assert_array_equal(weights["weight"], state.params["weight"])
    assert list(optimizers) == ["optimizer"]
    out = capsys.readouterr().out
    assert "epoch 1  step 4  loss " in out
    assert f"Saved {folder / 'step_5'}\n" in out
    assert "\x1b" not in out


@pytest.mark.parametrize("own_start", [False, True])
def test_a_fresh_run_neither_prunes_nor_competes_with_an_earlier_one(tmp_path, own_start):
    first = regression(epochs=5, save_dir=tmp_path, keep_best=1, keep_last=2).run()
    with pytest.warns(jf.JaxfluidWarning, match="already holds"), pytest.raises(TrainingError):
        regression((X, Y * np.nan), save_dir=tmp_path).run()
    assert names(tmp_path) == ["3", "4"]

    worsening = regression(epochs=3, save_dir=tmp_path, keep_best=1, eval_data=(X, -Y))
    assert worsening.best_checkpoint is None
    if own_start:
        start = regression(epochs=0).run()
        worsening.register("startup_pass", lambda c: c.update(state=start, status="train_pass"))
    with pytest.warns(jf.JaxfluidWarning, match="already holds checkpoints.*earlier_1"):
        worsening.run()
    assert names(tmp_path) == ["0", "2", "earlier_1"]
    assert worsening.best_checkpoint == tmp_path / "0"
    assert names(tmp_path / "earlier_1") == ["3", "4"]
    assert_same_state(jf.load(tmp_path / "earlier_1" / "4"), first)


def test_patience_keeps_the_best_epoch_from_keep_last(tmp_path):
    run = regression(epochs=9, save_dir=tmp_path, keep_last=1, patience=2, eval_data=(X, -Y))
    run.run()
    assert (names(tmp_path), run.best_checkpoint) == (["0", "2"], tmp_path / "0")


def test_a_wrapped_library_loss_is_a_loss_fn():
    @functools.wraps(jf.functional.mse_loss)
    def adapter(net, x, y):
        return jf.functional.mse_loss(net(x)[:, 0], y)

    weights = (regression(loss_fn=f).run().params["weight"] for f in (adapter, squared_error))
    np.testing.assert_allclose(*weights, rtol=1e-6)


def test_a_path_is_no_value_for_resume(tmp_path):
    with pytest.raises(TypeError, match="warm_start="):
        regression(save_dir=tmp_path).run(resume="run/3")


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())

    def loss_fn(net, x, y):
        return squared_error(net, x, y), {"[/mean]\x1b[2J": y.mean()}

    regression(loss_fn=loss_fn, epochs=2, print_interval=1, quiet=False).run()
    assert "0/6" in screen.getvalue()
    assert r"[/mean]\x1b[2J" in screen.getvalue()
    assert "\x1b[2J" not in screen.getvalue()


def test_the_best_epoch_on_the_eval_data_is_kept(tmp_path):
    # The targets are reversed, so every epoch makes the evaluation worse.
    regression(eval_data=(X, -Y), epochs=4, save_dir=tmp_path, keep_best=1).run()
    assert names(tmp_path) == ["0", "3"]


def test_a_non_finite_loss_names_its_step_and_is_not_saved(tmp_path):
    def batches(epoch):
        return [(X, Y), (X, Y * (math.nan if epoch else 1)), (X, Y), (X, Y)]

    with pytest.raises(TrainingError, match=r"step 6 \(batch 2 of epoch 1\).*checkpoint is .*0\."):
        regression(batches, epochs=2, save_dir=tmp_path, save_step_interval=7).run()
    assert names(tmp_path) == ["0"]


def test_non_finite_weights_are_not_saved_after_a_finite_loss(tmp_path):
    def loss_fn(net, x, y):
        return jnp.sqrt(net(x).sum() * 0)

    with pytest.raises(TrainingError, match="'bias' is not finite after step 1"):
        regression([(X, Y)], loss_fn, save_dir=tmp_path).run()
    assert names(tmp_path) == []


@pytest.mark.parametrize("bad", [0, 2])
def test_a_fault_names_its_batch_and_leaves_the_state_before_it(tmp_path, bad):
    def run(ids, **options):
        def batches(epoch):
            return [(IDS[:2] if (epoch, i) != (1, bad) else ids,) for i in range(3)]

        model = nn.Embedding(9, 3)
        return regression(batches, lambda net, ids: net(ids).sum(), model, epochs=2, **options)

    good = run(IDS[:2], save_dir=tmp_path / "good", save_step_interval=3 + bad)
    good.run()
    trainer = run(np.array([1, 9]), save_dir=tmp_path / "bad")
    with pytest.raises(ArgumentError, match=rf"step {4 + bad} \(batch {bad + 1} of epoch 1\).* 9"):
        trainer.run()
    assert_same_state(trainer.context["state"], jf.load(tmp_path / "good" / f"step_{3 + bad}"))
    assert names(tmp_path / "bad") == ["0"]


def test_a_programs_method_and_mode_are_trained_and_evaluated():
    class Net(nn.Layer):
        def setup(self):
            self.norm = nn.BatchNorm1D(3)

        def shifted(self, x):
            y = self.norm(x)
            return y + 100 if y.max() > 0 else y

    program = jf.to_static(Net(), method="shifted").eval()
    options = {"optimizer": jf.optimizer.SGD(0.0), "eval_data": X}
    trainer = regression(X, lambda net, x: net(x).mean(), program, **options)
    trainer.run()
    np.testing.assert_allclose([r["loss"] for r in trainer.history], [X.mean() + 100] * 2, 1e-6)


class Marked(jf.Trainer):
    def cold_start(self, params, buffers):
        return params | {"bias": np.full(1, 7, np.float32)}, buffers


def test_resume_beats_warm_start_which_beats_cold_start(tmp_path):
    def run(resume=False, rate=0.1, **options):
        optimizer = jf.optimizer.Adam(rate)
        trainer = Marked(nn.Linear(3, 1), squared_error, optimizer, (X, Y), quiet=True, **options)
        return trainer.run(resume)

    trained = run(save_dir=tmp_path / "a", init_model_dir=tmp_path / "init")
    assert jf.load_persistables(tmp_path / "init")[0]["bias"] == 7

    warm = run(epochs=0, rate=0.5, warm_start=tmp_path / "a" / "0")
    np.testing.assert_array_equal(warm.params["bias"], trained.params["bias"])
    jax.tree.map(np.testing.assert_array_equal, warm.opt_state.moments, trained.opt_state.moments)
    assert (warm.step, jf.optimizer.current_lr(warm.opt_state)) == (0, 0.5)

    options = {"warm_start": tmp_path / "missing", "init_model_dir": tmp_path / "init"}
    assert_same_state(run(resume=True, save_dir=tmp_path / "a", **options), trained)
    assert jf.load_persistables(tmp_path / "init")[0]["bias"] == 7

    with pytest.warns(jf.JaxfluidWarning, match="does not fit this optimizer"):
        assert regression(warm_start=tmp_path / "init").run().step == 3
    with pytest.raises(ArgumentError, match=r"'bias' is float32\[1\] there and float32\[2\] here"):
        regression(model=nn.Linear(3, 2), warm_start=tmp_path / "init").run()


def test_resume_must_match_the_saved_run(tmp_path, capsys):
    regression(save_dir=tmp_path, quiet=False).run(resume=True)
    assert "starts afresh" in capsys.readouterr().out
    for change, message in [
        ({"batch_size": 4}, "batch_size was 8 and is now 4"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"data": (X[:20], Y[:20])}, "samples was 22 and is now 20"),
        ({"model": nn.Linear(3, 2)}, "params/bias"),
        ({"optimizer": jf.optimizer.Adam()}, "optimizer was SGD.* and is now Adam"),
        ({"optimizer": optax.adam(0.1)}, "opt_state"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            regression(save_dir=tmp_path, **change).run(resume=True)
    with pytest.raises(ArgumentError, match="nowhere to resume"):
        regression().run(resume=True)


def test_resume_takes_the_latest_run_and_passes_over_damage(tmp_path):
    folders = {"save_dir": tmp_path / "epochs", "step_save_dir": tmp_path / "steps"}
    regression(epochs=3, save_step_interval=8, **folders).run()
    with warnings.catch_warnings(action="ignore"):
        expected = regression(seed=1, save_step_interval=2, **folders).run()
    assert_same_state(regression(seed=1, **folders).run(resume=True), expected)

    # Everything but the manifest, so that the checkpoint is still listed as the newest.
    for path in (tmp_path / "epochs" / "0").rglob("*"):
        if path.is_file() and path.name != MANIFEST:
            path.write_bytes(b"")
    with pytest.warns(jf.JaxfluidWarning, match="Restoring .*step_2"):
        assert_same_state(regression(seed=1, **folders).run(resume=True), expected)


class Clicks(nn.Layer):
    def setup(self):
        self.table = nn.Embedding(9, 3, sparse=True)
        self.dropout = nn.Dropout(0.3)

    def __call__(self, x, ids):
        return (self.dropout(x) * self.table(ids)).sum(-1)


def click_loss(net, x, ids):
    logits, labels = net(x, ids), x[:, 0] > 0
    loss = optax.sigmoid_binary_cross_entropy(logits, labels).mean()
    return loss, {"auc": auc(jax.nn.sigmoid(logits), labels), "mean": logits.mean()}


def clicks(data, **options):
    """Three epochs with dropout, a sparse table and a schedule."""
    optimizer = jf.optimizer.Adam(optax.exponential_decay(0.1, 4, 0.5))
    defaults = {"epochs": 3, "print_interval": 4}
    return jf.Trainer(Clicks(), click_loss, optimizer, data, quiet=True, **defaults | options)


def assert_same_run(a, b):
    assert_same_state(a.context["state"], b.context["state"])
    np.testing.assert_equal(*([r | {"samples_per_s": 0} for r in t.history] for t in (a, b)))


def click_batches(epoch, before=lambda step: None):
    for i in range(5):
        before(5 * epoch + i + 1)
        yield np.roll(X, epoch + i, axis=0)[:5], IDS[:5]


@pytest.fixture(scope="module")
def uninterrupted():
    trainer = clicks(click_batches)
    trainer.run()
    return trainer


@pytest.mark.parametrize("kind", ["arrays", "files"])
def test_resume_from_an_epoch_or_a_step_is_exact(tmp_path, kind):
    data = (X[:20], IDS[:20])
    if kind == "files":
        lines = (f"{' '.join(map(str, x))}\t{i}\n" for x, i in zip(X, IDS[:18], strict=False))
        (tmp_path / "data").write_text("".join(lines))
        data = Dataset(tmp_path / "data", Fields(Field("x", 3), Field("id", dtype="int32")))
    # Only the files have a short last batch, because each shape costs a compilation.
    options = {"print_interval": 3, "batch_size": 5}
    whole = clicks(data, **options)
    whole.run()

    options |= {"save_dir": tmp_path / "run", "background_saves": True}
    clicks(data, epochs=1, **options).run()
    # Its only save is at step 7, mid-epoch and mid-period, as if it had been killed later.
    sparing = {"save_epoch_interval": None, "save_last": False, "save_step_interval": 7}
    resumed = clicks(data, **options, **sparing)
    for _ in range(2):
        resumed.run(resume=True)
        assert_same_run(resumed, whole)
    assert names(tmp_path / "run") == ["0", "step_7"]


@pytest.mark.parametrize(("number", "at"), [(signal.SIGTERM, 7), (signal.SIGINT, 10)])
def test_a_signal_saves_between_steps_and_resume_is_exact(tmp_path, uninterrupted, number, at):
    sent = []

    def send(step):
        if step == at and not sent:
            sent.append(step)
            os.kill(os.getpid(), number)

    def handler(*_):
        seen.append(names(tmp_path))

    seen, previous = [], signal.signal(number, handler)
    trainer = clicks(lambda epoch: click_batches(epoch, send), save_dir=tmp_path)
    with pytest.raises(TrainingError, match=f"interrupted by {number.name} after step {at}"):
        trainer.run()
    assert trainer.context["state"].step == at
    assert trainer.interrupted
    assert trainer.context["signal"] == number
    assert signal.signal(number, previous) is handler
    assert seen == [["0", f"step_{at}"]]

    trainer.run(resume=True)
    assert not trainer.interrupted
    assert_same_run(trainer, uninterrupted)


def test_ctrl_c_is_passed_on_with_nowhere_to_save():
    def batches():
        signal.raise_signal(signal.SIGINT)
        yield from [(X, Y)] * 2

    trainer = regression(batches)
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert trainer.context["state"].step == 1


def test_a_second_ctrl_c_is_not_deferred():
    def batches():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        yield X, Y

    with pytest.raises(KeyboardInterrupt):
        regression(batches).run()


def test_runs_and_stops_off_the_main_thread():
    def batches():
        yield X, Y
        trainer.stop()
        yield from [(X, Y)] * 5

    trainer = regression(batches)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(trainer.run).result().step == 2
    assert trainer.interrupted


def test_a_loader_can_still_terminate_its_forked_workers():
    code = """
import multiprocessing, runpy, signal, sys

with runpy.run_path(sys.argv[1])["deferred_signals"](print):
    worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[15])
    worker.start()
    worker.join()
print(worker.exitcode)
"""
    command = [sys.executable, "-c", code, _launch.__file__]  # by path, which skips JAX's import
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "-15\n"
