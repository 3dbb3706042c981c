"""Accumulation, averages, 16 bits, datasets and iterators with a state, in whole runs."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid import optimizer as opt
from jaxfluid.data._loader import as_column
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from tests.trainer.recipes import Points, X, Y, loss_fn, on_a_table, trainer

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stopped_at(step, run):
    """Runs until the record of `step`."""
    record = run._record
    run._record = lambda entry: (record(entry), entry["step"] == step and run.stop())
    run.run()
    assert run.interrupted


def assert_same(a, b):
    trees = [(s.params, s.buffers, jax.tree.leaves(s.opt_state)) for s in (a, b)]
    jax.tree.map(np.testing.assert_array_equal, *trees)


def records(run):
    return [{k: v for k, v in r.items() if k != "samples_per_s"} for r in run.history]


def test_groups_from_a_dataset_train_as_large_batches_from_arrays():
    large, small = trainer((X, Y), batch_size=12), trainer(Points(), batch_size=4, accumulate=3)
    ends = large.run().params, small.run().params
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), *ends)
    assert records(small) == [pytest.approx(record, abs=1e-6) for record in records(large)]


@pytest.mark.slow
def test_a_stopped_run_resumes_bit_for_bit_and_reads_only_what_is_left():
    def make(data, **options):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1D(3), nn.Dropout(0.2))
        options = {"batch_size": 6, "accumulate": 2, "save_epoch_interval": None} | options
        return trainer(data, model=model, optimizer=opt.averaged(opt.Adam(0.1), 0.5), **options)

    whole, data = make(Points()), Points()
    stopped_at(4, make(Points(), save_dir="run"))
    with pytest.raises(ArgumentError, match="accumulate was 2"):
        make(Points(), save_dir="run", accumulate=3).run(resume=True)
    with pytest.raises(ArgumentError, match="content of train_data"):
        make(Points(X + 1), save_dir="run").run(resume=True)
    resumed = make(data, save_dir="run")
    assert_same(resumed.run(resume=True), whole.run())
    assert records(resumed) == records(whole)
    assert len(data.read) == 1 + len(X) - 12  # the one is compared


@pytest.mark.slow
def test_evaluation_and_exports_use_the_average_and_a_resume_may_switch_to_bfloat16():
    def make(rate=0.5, **options):
        optimizer = opt.averaged(optax.inject_hyperparams(opt.SGD)(rate), 0.9)
        return trainer((X, Y), eval_data=(X, Y), optimizer=optimizer, **options)

    spec = {"save_inference_path": "out", "save_inference_input_spec": [jf.InputSpec([None, 3])]}
    run = make(save_dir="run", keep_best=1, monitor="accuracy", mode="max", **spec)
    state = run.run()
    before, after = jf.load("run/1"), state.averaged().params
    jax.tree.map(np.testing.assert_array_equal, before.averaged().params, after)
    jax.tree.map(np.testing.assert_array_equal, jf.load_program("out/1")[1], after)
    logits = X @ np.asarray(after["weight"]) + np.asarray(after["bias"])
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(Y)), Y])
    assert run.history[-1]["loss"] == pytest.approx(expected, abs=1e-6)
    assert run.history[-1]["accuracy"] == np.mean(logits.argmax(1) == Y)
    assert not np.allclose(after["weight"], state.params["weight"], atol=1e-3)

    narrow = make(save_dir="run", epochs=3, compute_dtype="bfloat16").run(resume=True).params
    difference = abs(narrow["weight"] - make(epochs=3).run().params["weight"]).max()
    assert narrow["weight"].dtype == "float32" and 0 < difference < 0.01
    for options in ({"save_dir": "run"}, {"warm_start": "run/2"}):
        slower = make(0.25, epochs=4, **options)
        slower.run(resume="save_dir" in options, allow_changes=True)
        assert slower.history[-2]["lr"] == 0.25


@pytest.mark.parametrize("kind", ["dataset", "loader", "iterator"])
def test_grain_resumes_from_its_state(kind):
    grain = pytest.importorskip("grain")

    def batches(source):
        if kind == "loader":
            sampler = grain.samplers.IndexSampler(len(X), shuffle=True, num_epochs=1, seed=1)
            options = {"operations": [grain.transforms.Batch(6)], "read_options": serial}
            return grain.DataLoader(data_source=source, sampler=sampler, **options)
        dataset = grain.MapDataset.source(source).shuffle(1).batch(6).to_iter_dataset(serial)
        return iter(dataset) if kind == "iterator" else dataset

    serial, source = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0), Points()
    stopped_at(4, trainer(batches(Points()), epochs=1, save_dir="run"))
    resumed = trainer(batches(source), epochs=1, save_dir="run").run(resume=True)
    assert_same(resumed, trainer(batches(Points()), epochs=1).run())
    assert len(source.read) == 6 + 6  # the first batch is compared, and the last trained on


def test_a_fault_names_the_batches_of_its_step():
    ids = np.where(np.arange(len(Y)) == 17, 9, Y)
    run = on_a_table((ids, Y), batch_size=5, accumulate=2, print_interval=100)
    with pytest.raises(ArgumentError, match=r"step 2 \(the batches from 3 of epoch 0\)"):
        run.run()
    assert run.context["state"].step == 1


def test_an_indexed_sequence_of_batches_is_still_one():
    class Batches(Points):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return [(X, Y)][index]

    plain, beside = trainer(Batches()), trainer((X, Y), eval_data=Batches(), batch_size=len(X))
    both = trainer(Batches(), eval_data=Points(), batch_size=len(X))
    for other in (beside, both):
        ends = plain.run().params, other.run().params
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), *ends)


def test_bfloat16_that_comes_as_its_bits_keeps_its_values():
    class Tensor:
        dtype = "paddle.bfloat16"

        def __array__(self, dtype=None, copy=None):
            return np.array([1.5, -2], jnp.bfloat16).view(np.uint16)

    assert as_column(Tensor()).astype(float).tolist() == [1.5, -2]


def test_samples_that_cannot_be_stacked_are_named():
    ragged = Points([x[:2] if i == 2 else x for i, x in enumerate(X)])
    with pytest.raises(ArgumentError, match=r"train_data\[2\] is \(\[2\], \[\]\).*Pad"):
        trainer(ragged, batch_size=4, shuffle=False).run()
    with pytest.raises(ArgumentTypeError, match="must be numbers"):
        trainer(Points("text" * 8), batch_size=4).run()


@pytest.mark.slow
def test_two_processes_train_and_resume_as_one():
    command = [sys.executable, sys.modules[loss_fn.__module__].__file__]
    script = f"import sys, jaxfluid as jf; sys.exit(jf.distributed.launch({command}, 2, cpu=True))"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    alone = on_a_table((Y, Y), batch_size=8).run().averaged().params
    for folder in ("dataset", "iterator"):
        found = jf.load(f"{folder}/0").averaged().params
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, alone)
