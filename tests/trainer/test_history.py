import csv
import errno
import shutil
import sys
import time

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid.errors import ArgumentError, StorageError
from jaxfluid.trainer import Dataset, _history, auc

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")

X = np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)
MODEL, OPTIMIZER = nn.Linear(2, 1), jf.optimizer.SGD(0.1)


class Killed(BaseException):
    """Ends a run with no chance to save."""


def loss_fn(net, x):
    y = net(x)[:, 0]
    return (y**2).mean(), {"=cmd": y.mean(), "a,\né": auc(jax.nn.sigmoid(y), x[:, 0] > 0)}


def trainer(before=lambda step: None, **options):
    """Three epochs of three steps, in the current folder. `before` runs ahead of each step."""

    def batches(epoch):
        for i, batch in enumerate(np.split(X, 3)):
            before(3 * epoch + i + 1)
            yield batch

    defaults = {"epochs": 3, "print_interval": 4, "save_dir": "run", "quiet": True}
    return jf.Trainer(MODEL, loss_fn, OPTIMIZER, batches, [X[:4]], **defaults | options)


def kill_once(at):
    kills = [at]

    def before(step):
        if step in kills:
            kills.clear()
            raise Killed

    return before


def read_csv(path="run/history.csv"):
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    return [
        {k.removeprefix("'"): v if k == "kind" else float(v) for k, v in row.items() if v}
        for row in rows
    ]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_csv_follows_the_history_through_a_kill(tmp_path):
    kill, watched = kill_once(9), []

    def watch(step):
        if run.context["status"] != "train_pass":  # The resume is checking the data.
            return
        np.testing.assert_equal(read_csv(), run.history)
        watched.append(len(run.history))
        kill(step)

    run = trainer(watch, history_csv="run/history.csv")
    with pytest.raises(Killed):
        run.run()
    with (tmp_path / "run/history.csv").open("a") as file:
        file.write("step,2,")  # half a row
    run.run(resume=True)
    assert watched == [0, 0, 0, 1, 2, 2, 3, 3, 4, 3, 3, 4]
    np.testing.assert_equal(read_csv(), run.history)
    assert [row["step"] for row in read_csv()] == [3, 4, 6, 8, 9, 9]
    header = (tmp_path / "run/history.csv").read_text("utf-8")
    assert header.startswith("kind,epoch,step,loss,'=cmd,")
    assert repr(run).splitlines()[1:-1] == [
        "    model=Linear,",
        "    train_data=batches,",
        "    eval_data=list,",
        "    devices=1,",
        "    save_dir='run',",
        "    epochs=3/3,",
        "    step=9,",
        f"    loss={run.history[-2]['loss']:.4g},",
        f"    eval_loss={run.history[-1]['loss']:.4g},",
    ]

    # A fresh run loses none of it.
    trainer(history_csv="run/history.csv", epochs=0, save_dir=None).run()
    np.testing.assert_equal(read_csv("run/history.1.csv"), run.history)
    assert [row["kind"] for row in read_csv()] == ["eval"]


def test_tensorboard_shows_the_history_whether_it_was_open_or_not(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    def reader(folder):
        return EventAccumulator(folder, tensor_size_guidance={"scalars": 0})

    def points(reader):
        tags = reader.Reload().Tags()["tensors"]
        return {tag: found for tag in tags if (found := reader.Tensors(tag))}

    def assert_shows(reader, history):
        expected = {}
        for record in history:
            for name in record.keys() - {"kind", "epoch", "step"}:
                point = record["step"], np.float32(record[name])
                expected.setdefault(f"{record['kind']}/{name}", []).append(point)
        shown = {
            tag: [(event.step, np.float32(event.tensor_proto.float_val[0])) for event in events]
            for tag, events in points(reader).items()
        }
        np.testing.assert_equal(shown, expected)

    running, kill = reader("run"), kill_once(9)

    def watch(step):
        if run.context["status"] == "train_pass":
            assert_shows(running, run.history)
        kill(step)

    run = trainer(watch, tensorboard_dir="run")
    with pytest.raises(Killed):
        run.run()
    killed = time.time()
    run.run(resume=True)
    for each in (running, reader("run")):
        assert_shows(each, run.history)
        assert [event.wall_time < killed for event in points(each)["epoch/loss"]] == [1, 1, 0]

    fresh = trainer(tensorboard_dir="run", epochs=0, save_dir=None)
    fresh.run()
    assert_shows(running, fresh.history)
    assert_shows(reader("run"), fresh.history)
    assert_shows(reader("run/earlier_1"), run.history)
    assert not {"tensorflow", "torch"} & set(sys.modules)


def test_a_resume_keeps_what_another_run_has_written_since(tmp_path):
    outputs = {"history_csv": "h.csv", "tensorboard_dir": "events"}
    trainer(epochs=1, **outputs).run()
    other = trainer(save_dir=None, **outputs)
    other.run()
    for epochs in (2, 3):  # The second resume finds its own records.
        resumed = trainer(epochs=epochs, **outputs)
        resumed.run(resume=True)
    assert sorted(path.name for path in tmp_path.glob("h*")) == ["h.1.csv", "h.2.csv", "h.csv"]
    assert sorted(path.name for path in tmp_path.glob("events/ea*")) == ["earlier_1", "earlier_2"]
    np.testing.assert_equal(read_csv("h.2.csv"), other.history)
    np.testing.assert_equal(read_csv("h.csv"), resumed.history)
    (events,) = tmp_path.glob("events/earlier_2/*")
    assert events.read_bytes().count(b"epoch/loss") == 3


def test_a_resume_keeps_a_csv_that_was_edited(tmp_path):
    trainer(epochs=1, history_csv="h.csv").run()
    edited = (tmp_path / "h.csv").read_bytes().replace(b"\r\n", b",my note\r\n")
    (tmp_path / "h.csv").write_bytes(edited)
    trainer(epochs=1, history_csv="h.csv").run(resume=True)
    assert (tmp_path / "h.1.csv").read_bytes() == edited


def test_a_history_among_the_data_is_refused():
    data = Dataset("data", float)
    with pytest.raises(ArgumentError, match="history_csv is data/h.csv, .* read as data"):
        jf.Trainer(MODEL, loss_fn, OPTIMIZER, data, batch_size=2, history_csv="data/h.csv")


def test_a_failed_write_costs_neither_the_run_nor_a_row(monkeypatch):
    append, full = _history._CsvFile._append, []

    def on_a_full_disk(self, path, records, *, header):
        if full:
            with path.open("a") as file:
                file.write("ep")
            raise OSError(errno.ENOSPC, "No space left on device")
        append(self, path, records, header=header)

    def before(step):
        full[:] = [step] if step in (6, 7, 8) else []
        if step == 9:
            assert [row.get("step") for row in read_csv("logs/h.csv")] == [3, 4, None]
            shutil.rmtree("logs")

    monkeypatch.setattr(_history._CsvFile, "_append", on_a_full_disk)
    run = trainer(before, history_csv="logs/h.csv", save_dir=None)
    with pytest.warns(jf.JaxfluidWarning, match="No space left .* Training goes on") as caught:
        run.run()
    assert len(caught) == 1
    np.testing.assert_equal(read_csv("logs/h.csv"), run.history)


def test_only_the_first_process_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(_history.distributed, "is_first", lambda: False)
    trainer(history_csv="h.csv", epochs=0, save_dir=None).run()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"history_csv": "clicks.csv"}, StorageError, "not a trainer's history"),
        ({"history_csv": "."}, ArgumentError, "needs as a folder"),
        ({"history_csv": ".", "save_dir": None, "init_model_dir": None}, StorageError, "new file"),
        ({"history_csv": "clicks.csv/h.csv"}, StorageError, "clicks.csv is not a folder"),
        ({"history_csv": "first/h.csv"}, ArgumentError, "a save replaces as a whole"),
        ({"history_csv": True}, TypeError, "history_csv: The path must be"),
        ({"tensorboard_dir": "remote://logs"}, ArgumentError, "tensorboard_dir: .* not a local"),
        ({"tensorboard_dir": "events"}, ArgumentError, r'pip install "\.\[tensorboard\]"'),
    ],
)
def test_refusals_come_before_anything_is_written(tmp_path, monkeypatch, options, error, message):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    (tmp_path / "clicks.csv").write_text("user,item\n")
    with pytest.raises(error, match=message):
        trainer(**{"init_model_dir": "first"} | options).run()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user,item\n"]
