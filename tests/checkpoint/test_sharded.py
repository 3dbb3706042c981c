"""Arrays on several devices and in several processes."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxfluid as jf
from jaxfluid import checkpoint
from jaxfluid.checkpoint import check_replaceable
from jaxfluid.errors import ArgumentError
from jaxfluid.sharding import RowSharded
from tests.checkpoint.sharded_trees import HEIGHT, check_placed, check_whole, placed, values
from tests.checkpoint.test_versions import FIXTURES

pytestmark = pytest.mark.usefixtures("compile_quickly")

ROOT = Path(__file__).parents[2]


def test_a_tree_moves_between_device_counts(run_python, tmp_path):
    script = """
        import gc, os, tracemalloc
        import jax, jax.numpy as jnp, numpy as np, orbax.checkpoint as ocp
        from jaxfluid import checkpoint
        from jaxfluid.checkpoint import _writer
        from jaxfluid.sharding import RowSharded
        from tests.checkpoint.sharded_trees import check_placed, placed, use_small_chunks

        use_small_chunks()
        tree = placed(jax.devices(), 1)
        for turn, count in enumerate([2, 1, 2, 4]):
            checkpoint.save(tree, str(turn))
            tree = checkpoint.load(str(turn), like=placed(jax.devices()[:count]))
            check_placed(tree, jax.devices()[:count], 1)

        rows = tree["table"].array.sharding
        table = RowSharded(jax.ShapeDtypeStruct((4, 3), "float32", sharding=rows), 2)
        like = {"state": {"params": {"fc.weight": table}}}
        old = checkpoint.load(os.environ["OLD"], keys=[("state", "params")], like=like)
        assert old["state"]["params"]["fc.weight"].array.sum(1).tolist() == [3, 12, 0, 0]
        ocp.PyTreeCheckpointer().save(os.path.abspath("stock"), {"table": jnp.arange(5.0)})
        like = {"table": RowSharded(jax.ShapeDtypeStruct((8,), "float32", sharding=rows), 5)}
        assert checkpoint.load("stock", like=like)["table"].array.tolist() == [*range(5), 0, 0, 0]

        _writer.CHUNK_BYTES = 1 << 18
        table = RowSharded(jnp.ones((2**16, 64), device=rows), 2**16 - 1)
        checkpoint.save(table, "large")
        tracemalloc.start()
        checkpoint.save(table, "large")
        print(tracemalloc.get_traced_memory()[1] / table.array.nbytes)
        tracemalloc.stop()
        loaded = checkpoint.load("large", like=table)
        assert np.asarray(loaded.array).sum() == table.height * 64

        def addresses(array):
            return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]

        gc.disable()
        step = jax.jit(lambda x: x + 1, donate_argnums=0)
        array = step(table.array)
        before = addresses(array)
        checkpoint.save(array, "large")
        assert addresses(step(array)) == before  # No view of the shards outlived the save.

        weak = jax.ShapeDtypeStruct((4,), "float32", sharding=rows, weak_type=True)
        checkpoint.save(jnp.full(4, 0.5), "weak")
        loaded = checkpoint.load("weak", like=weak)
        assert loaded.weak_type and loaded.sharding == rows
    """
    result = run_python(script, tmp_path, JAX_NUM_CPU_DEVICES="4", OLD=str(FIXTURES / "version-1"))
    assert float(result.stdout) < 1 / 4  # The save never had a copy of even one shard.
    for turn in range(4):
        check_whole(tmp_path / str(turn), 1)


def test_a_table_must_have_the_height_that_was_saved(tmp_path):
    checkpoint.save(RowSharded(np.arange(4, dtype="int32"), 3), tmp_path)
    assert checkpoint.load(tmp_path).tolist() == [0, 1, 2]
    with pytest.raises(ArgumentError, match=r"saved as int32\[3\], but like= has int32\[4\]"):
        checkpoint.load(tmp_path, like=RowSharded(jnp.zeros(4, "int32"), 4))


def test_a_state_dict_of_tables_loads_as_persistables(tmp_path):
    jf.save({"table": jnp.arange(3)}, tmp_path)
    state, _ = jf.load_persistables(tmp_path, like={"table": RowSharded(jnp.ones(4, int), 3)})
    assert (state["table"].height, state["table"].array.tolist()) == (3, [0, 1, 2, 0])


def test_shapes_are_read_without_the_data_and_make_a_template(tmp_path):
    tree = {"w": jnp.ones((2, 3)), "key": jax.random.key(0), "rate": jnp.asarray(0.5), "n": 3}
    checkpoint.save(tree, tmp_path)
    assert checkpoint.load(tmp_path, like=checkpoint.read_shapes(tmp_path))["w"].sum() == 6
    for file in tmp_path.glob("*/0*"):
        file.unlink()
    assert checkpoint.read_shapes(tmp_path) == {**jax.eval_shape(lambda: tree), "n": 3}
    assert list(checkpoint.read_shapes(tmp_path, keys=["w"])) == ["w"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder in which two_processes.py has run, and what each process reported."""
    folder = tmp_path_factory.mktemp("job")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    command = [sys.executable, "-m", "tests.checkpoint.two_processes", address]
    workers = [subprocess.Popen([*command, rank], cwd=folder, env=environment) for rank in "01"]
    try:
        assert [worker.wait(90) for worker in workers] == [0, -signal.SIGKILL]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    lines = [(folder / f"report-{rank}").read_text().splitlines() for rank in "01"]
    return folder, [dict(map(json.loads, report)) for report in lines]


def test_each_process_writes_and_reads_its_own_shards(job):
    folder, reports = job

    # Each process holds 20 of the padded rows, and a chunk has 5.
    for action in ("written", "read"):
        assert [report[action] for report in reports] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [checkpoint.load(folder / f"alone-{rank}")["rank"] for rank in "01"] == [0, 1]


def test_one_process_reads_what_two_wrote(job, tmp_path):
    saved = job[0] / "saved"
    check_whole(saved, 1)
    check_placed(jf.load(saved, like=placed(jax.devices()[:1])), jax.devices()[:1], 1)
    check_replaceable(saved)  # Nothing that the processes passed around is left.
    stock = ocp.StandardCheckpointer().restore(saved)
    for name in ("table", "columns", "copied"):
        np.testing.assert_array_equal(stock[name], values(1)[name])
    assert len(stock["table"]) == HEIGHT


@pytest.mark.parametrize(
    ("scenario", "kind", "cause"),
    [
        ("full-0", "StorageError", "No space left"),
        ("full-1", "StorageError", "No space left"),
        ("commit", "StorageError", "No space left"),
        ("leaf", "ArgumentTypeError", "set is not an array"),
        ("tree", "ArgumentError", "process 1 has other keys, shapes"),
        ("name", "ArgumentError", "process 1 saves 'name-1'"),
        ("folder", "StorageError", "a disk that they share"),
        ("damaged", "FormatError", "does not match its checksum"),
    ],
)
def test_a_failure_in_one_process_is_raised_in_both(job, scenario, kind, cause):
    for report in job[1]:
        assert report[scenario].startswith(kind)
        assert cause in report[scenario]
        assert not report["leftovers"]


def test_both_go_back_when_one_finds_damage(job):
    for report in job[1]:
        assert report["kept"] == [4, 5]
        step, warning = report["restored"]
        assert step == 4
        assert "run/5/default/table/6.0" in warning


def test_a_killed_process_leaves_the_old_checkpoint_and_an_error(job):
    folder, (survivor, _) = job
    assert "Process 1 did not take its part" in survivor["killed"]
    check_whole(folder / "saved", 1)
