"""A resume continues its own experiment and no other, and a run destroys nothing of another's."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning, StorageError
from jaxfluid.optimizer import SGD, Adam, Adamax
from jaxfluid.trainer import Dataset, Field, Fields, _fingerprint

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")

FIXTURES = Path(__file__).parent / "fixtures"
X = np.arange(24, dtype="float32").reshape(8, 3) / 24
OTHER = np.where(X[-1, -1] == X, 0, X)  # in its last value
EXPORTS = {
    "save_inference_path": "served",
    "save_inference_interval": 1,
    "save_inference_input_spec": [jf.InputSpec([None, 3])],
}


class Killed(BaseException):
    """Ends a run with no chance to save."""


def square(net, x):
    return (net(x) ** 2).mean()


def trainer(data=X, loss_fn=square, model=None, optimizer=None, **options):
    options = {"save_dir": "run", "quiet": True} | options
    return jf.Trainer(model or nn.Linear(3, 1), loss_fn, optimizer or SGD(0.1), data, **options)


def names(folder):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


def snapshot(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a.params, b.params)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_another_experiment_is_refused_and_the_same_one_in_other_words_goes_on():
    def renamed(model, batch):
        out = model(batch)
        return jnp.mean(out**2), {"largest": out.max()}

    def model(slope=0.1, **options):
        return nn.Sequential(nn.Linear(3, 1, **options), nn.LeakyReLU(slope))

    base = {"model": model(), "optimizer": Adam(0.1), "epochs": 2}
    state = trainer(**base).run()
    jf.save(state.params, "weights")
    before = snapshot("run")
    for change, message in [
        ({"data": OTHER}, "content of train_data"),
        ({"loss_fn": lambda net, x: square(net, x) + 1e-9}, "loss_fn computes something else"),
        ({"model": model(0.2)}, "model or loss_fn"),
        ({"model": model(bias_attr=nn.initializer.Constant(1))}, "other weights"),
        ({"optimizer": Adamax(0.1)}, "was Adam.* is now Adamax"),
        ({"optimizer": Adam(0.1, beta2=0.9)}, "beta2=0.9"),
        ({"optimizer": Adam(0.1, frozen=["0.bias"])}, "frozen"),
        ({"warm_start": "weights", "epochs": 3}, "initializers, not a warm start"),
        ({"params": state.params}, "not params="),
        ({"epochs": 1}, "trained for 2 epochs, and epochs is 1"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            trainer(**base | change).run(resume=True)
    assert snapshot("run") == before

    longer = base | {"epochs": 3}
    resumed = trainer(X.astype(np.float64), renamed, **longer).run(resume=True)
    assert_same(resumed, trainer(save_dir=None, **longer).run())
    assert trainer(OTHER, **base | {"epochs": 4}).run(resume=True, allow_changes=True).step == 4


def test_the_settings_of_a_stock_optimizer_count():
    injected = optax.inject_hyperparams(optax.sgd)
    for folder, make in (("plain", optax.sgd), ("injected", injected)):
        trainer(optimizer=make(0.1), save_dir=folder).run()
        assert trainer(optimizer=make(0.1), save_dir=folder).run(resume=True).step == 1
        with pytest.raises(ArgumentError, match="the optimizer, its settings"):
            trainer(optimizer=make(0.2), save_dir=folder, epochs=2).run(resume=True)


def test_another_frozen_takes_effect_in_the_epochs_to_come():
    states = [
        trainer(optimizer=Adam(0.1, frozen=frozen), epochs=epochs).run(resume=True).params
        for epochs, frozen in enumerate((["bias"], ["weight"], []), 1)
    ]
    assert states[0]["bias"] == 0 != states[1]["bias"] != states[2]["bias"]
    assert (states[0]["weight"] == states[1]["weight"]).all()
    assert (states[1]["weight"] != states[2]["weight"]).all()
    warm = trainer(optimizer=Adam(0.1), warm_start="run/0", save_dir=None).run()
    np.testing.assert_allclose(warm.params["bias"], states[1]["bias"], rtol=1e-5)


def test_other_libraries_trace_otherwise_so_only_what_holds_across_them_counts(monkeypatch):
    trainer(optimizer=Adamax(0.1)).run()
    monkeypatch.setattr(_fingerprint, "_tracer_version", lambda: "newer")
    for change, message in [({"optimizer": Adam(0.1)}, "Adamax"), ({"data": OTHER}, "train_data")]:
        with pytest.raises(ArgumentError, match=message):
            trainer(**{"optimizer": Adamax(0.1)} | change).run(resume=True)
    same = trainer(loss_fn=lambda net, x: (net(x) * net(x)).mean(), optimizer=Adamax(0.1))
    assert same.run(resume=True).step == 1


@pytest.mark.parametrize("parser", [Fields(Field("x", 3)), lambda line: np.float32(line.split())])
def test_files_count_by_their_samples(parser):
    np.savetxt("data", X)
    trainer(dataset := Dataset("data", parser), batch_size=8).run()
    Path("moved").write_bytes(Path("data").read_bytes().replace(b"\n", b" \r\n"))
    assert trainer(Dataset("moved", parser), batch_size=8).run(resume=True).step == 1
    np.savetxt("data", OTHER)
    with pytest.raises(ArgumentError, match="content of train_data"):
        trainer(Dataset("data", parser), batch_size=8).run(resume=True)
    with pytest.raises(FormatError, match="has changed since it was checked"):
        trainer(dataset, batch_size=8).run(resume=True)


@pytest.mark.parametrize("wrap", [list, iter, lambda batches: lambda epoch: iter(batches)])
def test_a_loader_counts_by_its_batches(wrap):
    trainer(wrap(np.split(X, 2))).run()
    assert trainer(wrap(np.split(X, 2))).run(resume=True).step == 2
    with pytest.raises(ArgumentError, match="batches of train_data have changed"):
        trainer(wrap(np.split(OTHER, 2))).run(resume=True)


def shuffled(data, rng=np.random.default_rng(0)):  # noqa: B008
    return lambda: np.split(rng.permutation(data), 2)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (shuffled(X), shuffled(OTHER)),
        (lambda: [X] * 66, lambda: [X] * 65 + [OTHER]),
        (lambda: [X] * 66, lambda: [X] * 99),
    ],
)
def test_a_loader_counts_by_its_whole_epoch_in_any_order(before, after):
    steps = trainer(before).run().step
    assert trainer(before, epochs=2).run(resume=True).step == 2 * steps
    with pytest.raises(ArgumentError, match="train_data ha.* changed"):
        trainer(after, epochs=2).run(resume=True)


def test_data_that_is_drawn_at_random_resumes():
    rng = np.random.default_rng(0)
    np.savetxt("data", X)
    noisy = Dataset("data", lambda line: np.float32(line.split()) + rng.normal())
    for epochs in (1, 2):
        loader = trainer(lambda: [rng.permutation(X)], epochs=epochs)
        files = trainer(
            Dataset("data", noisy.parser), batch_size=8, epochs=epochs, save_dir="files"
        )
        assert loader.run(resume=True).step == files.run(resume=True).step == epochs


def test_other_eval_data_is_evaluated_unless_it_has_steered_the_run():
    first = trainer(eval_data=X, eval_interval=1, keep_best=1)
    weights = first.run().params
    with pytest.raises(ArgumentError, match="content of eval_data"):
        trainer(eval_data=OTHER, keep_best=1).run(resume=True)
    for data, records in ((X, 2), (OTHER, 3)):
        (again := trainer(eval_data=data)).run(resume=True)
        expected = ((data @ weights["weight"] + weights["bias"][None]) ** 2).mean()
        assert again.context["eval"]["loss"] == pytest.approx(float(expected))
        assert len(again.history) == records


@pytest.mark.filterwarnings("ignore:.*already holds")
def test_a_fresh_run_that_died_before_its_first_save_resumes_as_itself():
    def die(run):
        def killed(context):
            raise Killed

        run.register("train_pass", killed)
        with pytest.raises(Killed):
            run.run()

    earlier = trainer(epochs=2).run()
    die(trainer(epochs=2))  # by mistake, without resume
    assert_same(trainer(epochs=2).run(resume=True), earlier)
    assert names("run") == ["0", "1"]

    die(trainer(optimizer=SGD(0.5), epochs=2))
    resumed = trainer(optimizer=SGD(0.5), epochs=2).run(resume=True)
    assert_same(resumed, trainer(optimizer=SGD(0.5), epochs=2, save_dir=None).run())
    assert_same(jf.load("run/earlier_1/1"), earlier)
    with pytest.raises(ArgumentError, match="the optimizer was"):
        trainer(epochs=2).run(resume=True)


def test_a_run_in_the_first_format_resumes():
    shutil.copytree(FIXTURES / "version-1", "run")
    options = {"data": lambda: np.split(X, 2), "epochs": 3}
    with pytest.raises(ArgumentError, match="learning_rate is 0.2, but the state's is 0.1"):
        trainer(optimizer=Adam(0.2), **options).run(resume=True)
    for _ in range(2):
        state = (run := trainer(optimizer=Adam(0.1), **options)).run(resume=True)
        # What version 0.1.0 gave without stopping.
        np.testing.assert_allclose(
            state.params["weight"][:, 0], [0.540286, -0.625959, -0.64102], 1e-5
        )
        np.testing.assert_allclose(
            [r["loss"] for r in run.history], [1.04863, 0.362892, 0.0648548], 1e-5
        )
    assert names("run") == ["1", "2", "step_3"]


def test_keys_that_names_made_in_the_first_format_are_renamed():
    class Swapped(nn.Layer):
        def setup(self):
            self.a, self.b = nn.Linear(3, 3, name="b"), nn.Linear(3, 3, name="a")

        def __call__(self, x):
            return self.b(jnp.tanh(self.a(x)))

    shutil.copytree(FIXTURES / "version-1-names", "run")
    options = {"model": Swapped(), "optimizer": Adam(0.1)}
    warm = trainer(warm_start="run/0", save_dir=None, **options)
    resumed = trainer(epochs=2, **options)
    weights = (state.params["a.weight"] for state in (warm.run(), resumed.run(resume=True)))
    np.testing.assert_allclose(*weights, rtol=1e-5)
    assert resumed.history[-1]["loss"] == pytest.approx(0.0402809, rel=1e-5)  # as in version 0.1.0


@pytest.mark.parametrize(
    "place", [{"save_dir": "run"}, EXPORTS, {"history_csv": "history.csv"}], ids=lambda p: min(p)
)
def test_a_second_live_trainer_is_refused(place):
    def batches():
        with pytest.raises(StorageError, match="Another trainer is running with"):
            second.run()
        yield X

    second = trainer(**{"save_dir": "other", "epochs": 0} | place)
    trainer(batches, **place).run()
    assert not Path("other").exists()


def test_the_lock_holds_across_processes_until_its_holder_dies():
    Path("run").mkdir()
    code = (
        "import pathlib; from jaxfluid import _atomic\n"
        "with _atomic.lock(pathlib.Path('run/trainer')): input('\\n')"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as holder:
        holder.stdout.readline()
        with pytest.raises(StorageError, match="save_dir run"):
            trainer().run()
        holder.kill()
    assert trainer().run().step == 1


def test_earlier_exports_are_kept_apart():
    trainer(epochs=2, save_dir=None, **EXPORTS).run()
    before = snapshot("served")
    trainer(seed=1).run()
    for epochs in (1, 2):  # The first resume has nothing to train, and owes only the export.
        state = trainer(seed=1, epochs=epochs, **EXPORTS).run(resume=True)
        assert names("served") == [*map(str, range(epochs)), "earlier_1"]
        np.testing.assert_array_equal(
            jf.load(f"served/{epochs - 1}")["weight"], state.params["weight"]
        )
    assert snapshot("served/earlier_1") == before


def test_a_resume_keeps_a_checkpoint_that_was_saved_by_hand():
    trainer().run()
    jf.save({"mine": X}, "run/1")
    trainer(epochs=2).run(resume=True)
    np.testing.assert_array_equal(jf.load("run/earlier_1/1")["mine"], X)


def test_a_warm_start_stays_where_it_is():
    trainer(epochs=2).run()
    before, options = snapshot("run/1"), {"warm_start": "run/1", "keep_last": 1}
    with pytest.warns(JaxfluidWarning, match="already holds"):
        (run := trainer(epochs=2, **options)).run()
    assert (names("run"), run.final_checkpoint.name) == (["1", "1_new", "earlier_1"], "1_new")
    state = trainer(epochs=3, keep_last=1).run(resume=True)
    assert names("run") == ["1", "2", "earlier_1"]
    assert snapshot("run/1") == before
    whole = trainer(epochs=5, save_dir=None).run()
    np.testing.assert_allclose(state.params["weight"], whole.params["weight"], rtol=1e-5)
    assert trainer(epochs=3, **options).run(resume=True).step == 3
    for other in ("run/earlier_1/0", None):
        with pytest.raises(ArgumentError, match="it began"):
            trainer(epochs=3, warm_start=other).run(resume=True)


def test_a_warm_start_takes_no_moments_from_another_kind_of_optimizer():
    trainer(optimizer=Adamax(0.1)).run()
    with pytest.warns(JaxfluidWarning, match="does not fit this optimizer"):
        state = trainer(optimizer=Adam(0.1), warm_start="run/0", save_dir=None, epochs=0).run()
    assert not any(map(np.any, jax.tree.leaves(state.opt_state.moments)))


def test_the_initial_model_replaces_nothing_unasked():
    def start(**options):
        return trainer(save_dir=None, epochs=0, init_model_dir="first", **options).run().params

    jf.save_persistables({"precious": X}, "first")
    before = snapshot("first")
    with pytest.raises(StorageError, match="init_model_dir is first.* overwrite=True"):
        start()
    assert snapshot("first") == before
    weights = [start(overwrite=True), start(), start(seed=1)]
    assert names(".") == ["first", "first.1"]
    for folder, expected in zip(("first.1", "first"), weights[1:], strict=True):
        np.testing.assert_array_equal(jf.load_persistables(folder)[0]["weight"], expected["weight"])


def test_checkpoints_do_not_grow_with_the_history_and_a_resume_has_all_of_it():
    options = {"data": [X] * 12, "print_interval": 1, "optimizer": SGD(0.0), "patience": 4}
    (first := trainer(epochs=3, **options)).run()
    sizes = [Path(f"run/{epoch}/jaxfluid.json").stat().st_size for epoch in range(3)]
    assert max(sizes) < min(sizes) + 100  # An epoch's records take 1,500 bytes.
    (longer := trainer(epochs=4, keep_last=1, **options)).run(resume=True)
    assert longer.history[:39] == first.history
    (again := trainer(epochs=4, **options)).run(resume=True)
    assert again.history == longer.history

    shutil.copytree("run/3", "alone/3")
    with pytest.warns(JaxfluidWarning, match="history lacks its earlier records"):
        assert trainer(epochs=9, save_dir="alone", **options).run(resume=True).step == 5 * 12
