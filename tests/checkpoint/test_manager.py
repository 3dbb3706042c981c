import errno
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfluid import checkpoint
from jaxfluid.checkpoint import CheckpointManager, _manifest, _save
from jaxfluid.errors import (
    ArgumentError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    StorageError,
)


def names(folder):
    return sorted(child.name for child in folder.iterdir())


def test_the_newest_is_the_last_saved_not_the_highest_step(tmp_path):
    assert CheckpointManager(tmp_path / "absent").restore_latest() is None
    for step in (10, 20, 30):
        CheckpointManager(tmp_path).save(step, "long run")
    manager = CheckpointManager(tmp_path)
    manager.save(20, "short run")
    path = manager.save(jnp.int32(5), "latest", name="step_5", metric=0.5, metadata={"epoch": 1})
    entry, tree = manager.restore_latest()
    assert entry == checkpoint.CheckpointEntry(path, "step_5", 5, 0.5, {"epoch": 1}, sequence=4)
    assert tree == "latest"
    assert [entry.name for entry in manager.entries()] == ["10", "30", "20", "step_5"]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, "012345"),
        ({"keep_last": 2}, "45"),
        ({"keep_best": 1}, "25"),
        ({"keep_last": 2, "keep_best": 2, "mode": "max"}, "1345"),
        ({"keep_last": 1, "keep_best": 2, "background": True}, "235"),
    ],
)
def test_pruning_keeps_the_last_and_the_best(options, kept, tmp_path):
    with CheckpointManager(tmp_path, **options) as manager:
        for step, metric in enumerate([float("nan"), 9, 1, 5, None, None]):
            manager.save(step, step, metric=metric)
    assert "".join(names(tmp_path)) == kept


def test_pruning_spares_what_the_manager_did_not_save(tmp_path):
    manager = CheckpointManager(tmp_path, keep_last=1)
    checkpoint.save(1, tmp_path / "export")
    (manager.save(0, 0) / "notes.txt").touch()
    (tmp_path / "best").symlink_to("0")
    (tmp_path / ".7.jaxfluid-0123abcd").mkdir()  # What a killed save of step 7 leaves.
    with pytest.warns(JaxfluidWarning, match="notes.txt"):
        manager.save(1, 1)
    assert names(tmp_path) == ["0", "1", "best", "export"]
    assert [entry.name for entry in manager.entries()] == ["0", "1"]


@pytest.mark.parametrize("file", ["default/w/0", "jaxfluid.json"])
def test_restoring_falls_back_to_the_newest_that_verifies(file, tmp_path):
    manager = CheckpointManager(tmp_path)
    for step in (1, 2):
        manager.save(step, {"w": np.array([step])})
    (lost,) = tmp_path.glob(f"2/{file}")
    lost.unlink()
    with pytest.warns(JaxfluidWarning, match=re.escape(f"{lost} is missing")):
        entry, tree = manager.restore_latest()
    assert entry.step == tree["w"][0] == 1
    next(tmp_path.glob(f"1/{file}")).unlink()
    with pytest.raises(FormatError, match="No checkpoint in .* verifies"):
        manager.restore_latest()


@pytest.mark.parametrize("options", [{}, {"keep_last": 8, "keep_best": 2}])
def test_a_save_does_not_read_the_earlier_ones_again(options, tmp_path, monkeypatch):
    reads, read, counts = [], _manifest.read, []
    monkeypatch.setattr(_manifest, "read", lambda folder: reads.append(folder) or read(folder))
    manager = CheckpointManager(tmp_path, **options)
    for step in range(7):
        reads.clear()
        manager.save(step, step, metric=step)
        counts.append(len(reads))
    assert len(set(counts)) == 1


def test_a_manager_sees_what_another_has_saved_and_ignores_what_it_is_told_to(tmp_path):
    first, second = (
        CheckpointManager(tmp_path, keep_last=2, ignore={"9"}),
        CheckpointManager(tmp_path),
    )
    for manager, step in [(second, 9), (first, 8), (second, 7), (second, 8), (first, 6)]:
        manager.save(step, step)
    assert [entry.name for entry in first.entries()] == ["8", "6"]
    assert [entry.name for entry in second.entries()] == ["9", "8", "6"]


def test_a_wrong_template_does_not_fall_back(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.save(1, np.ones(1))
    manager.save(2, np.ones(2))
    with pytest.raises(ArgumentError, match="like="):
        manager.restore_latest(like=np.ones(1))


def test_a_background_save_keeps_the_values_of_the_call(tmp_path, monkeypatch):
    go, write = threading.Event(), _save.write
    monkeypatch.setattr(_save, "write", lambda *args: go.wait(60) and write(*args))
    device, host = jnp.ones(4), np.ones(4)
    manager = CheckpointManager(tmp_path, background=True)
    path = manager.save(0, [device, host])
    assert not path.exists()
    jax.jit(lambda x: x * 0, donate_argnums=0)(device).block_until_ready()
    host[:] = 0
    go.set()
    assert [array.sum() for array in manager.restore_latest()[1]] == [4, 4]


@pytest.mark.parametrize("call", ["wait", "entries", "restore_latest", "__exit__", "save"])
def test_a_background_failure_surfaces_once_and_prunes_nothing(call, tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    manager = CheckpointManager(tmp_path, keep_last=1, background=True)
    manager.save(0, 0)
    manager.wait()
    monkeypatch.setattr(_save, "_check_room", full)
    manager.save(1, 1)
    with pytest.raises(StorageError, match="1: No space left"):
        getattr(manager, call)(*((2, 2) if call == "save" else ()))
    assert manager.restore_latest()[1] == 0


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"keep_last": 0}, {}, "keep_last is 0"),
        ({"keep_best": 1.5}, {}, "keep_best is a float"),
        ({"mode": "best"}, {}, "mode is 'best'"),
        ({}, {"step": 1.5}, "step is a float"),
        ({}, {"name": "a/b"}, "plain folder name"),
        ({}, {"name": ".."}, "plain folder name"),
        ({}, {"metric": [1, 2]}, "one number"),
        ({"background": True}, {"tree": {1}}, "set is not an array"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, call, message, tmp_path):
    with pytest.raises(JaxfluidError, match=message):
        CheckpointManager(tmp_path, **options).save(**{"step": 0, "tree": 0, **call})
    assert not names(tmp_path)


def test_its_repr_is_the_call_that_makes_it(tmp_path):
    manager = CheckpointManager(tmp_path, keep_best=2, mode="max")
    assert repr(manager) == f"CheckpointManager({str(tmp_path)!r}, keep_best=2, mode='max')"
