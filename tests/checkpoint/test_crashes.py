"""Real processes that are killed, run out of space or race each other while they save."""

import sys

import pytest

from jaxfluid import checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing JAX")

# Imports once and forks for each trial. The parent starts no JAX backend, so forking is safe.
PRELUDE = """
import errno, itertools, os, resource, shutil, signal, sys, time, traceback
import numpy as np, orbax.checkpoint
from jaxfluid import atomic, checkpoint
from jaxfluid.errors import StorageError

def save(path, value, size=70_000):
    checkpoint.save({"w": np.full(size, value), "value": np.array(value)}, path)

def start(function, *args):
    if pid := os.fork():
        return pid
    try:
        os._exit(function(*args) or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)

def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""

# Trial n fails just before the save's n-th change to the file system, until one gets through.
AT_EVERY_STEP = """
def trial(n):
    steps = itertools.count()
    def hook(event, args):
        changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")
        creates = event == "open" and args[2] & os.O_CREAT
        if (changes or creates) and next(steps) == n:
            if FAULT == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "No space left on device")
    sys.dont_write_bytecode = True
    sys.addaudithook(hook)
    try:
        save(f"trials/{n}/c", 2)
    except StorageError as error:
        assert "No space left" in str(error)
        return 3
    return 0 if next(steps) <= n else 4

os.fsync = lambda descriptor: None  # It is slow, and matters only when the power fails.
if not EXCHANGE:
    atomic._exchange = lambda first, second: False
assert finish(start(save, "old/c", 1)) == 0
for n in itertools.count():
    shutil.copytree("old", f"trials/{n}")
    status = finish(start(trial, n))
    assert status in ((0, -signal.SIGKILL) if FAULT == "kill" else (0, 3, 4)), status
    if status == 0:
        break
"""


def whole(path):
    tree = checkpoint.load(path)
    assert (tree["w"] == tree["value"]).all()
    return int(tree["value"])


@pytest.mark.parametrize(("fault", "exchange"), [("kill", True), ("kill", False), ("full", False)])
def test_a_failure_at_any_step_leaves_the_old_or_the_new(
    fault, exchange, run_python, tmp_path, monkeypatch
):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    run_python(f"{PRELUDE}\nFAULT, EXCHANGE = {fault!r}, {exchange}\n{AT_EVERY_STEP}")
    trials = sorted((tmp_path / "trials").iterdir(), key=lambda path: int(path.name))
    values = [whole(trial / "c") for trial in trials]
    assert len(values) > 12
    assert values == sorted(values) or fault == "full"  # A save outlives some failed calls.
    assert (values[0], values[-2]) == (1, 2)
    if fault == "kill" and not exchange:
        assert any(not (trial / "c").exists() for trial in trials)  # Between the two renames.
    for trial in trials:
        checkpoint.save(3, trial / "c")
        assert [child.name for child in trial.iterdir()] == ["c"]


def test_kills_limits_and_races_in_the_middle_of_writing(run_python, tmp_path):
    script = """
def forever(path, ready):
    for value in itertools.count():
        save(path, value, size=1_200_000)
        os.write(ready, b".")

for n in range(6):
    read, write = os.pipe()
    pid = start(forever, f"killed/{n}", write)
    os.close(write)
    assert os.read(read, 1)
    time.sleep(n * 0.007)
    os.kill(pid, signal.SIGKILL)
    finish(pid)

def limited():
    save("limited/c", 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    try:
        save("limited/c", 2, size=1_200_000)
    except StorageError as error:
        print(error, flush=True)
assert finish(start(limited)) == 0

def race(value):
    for _ in range(8):
        save("raced/c", value)
        tree = checkpoint.load("raced/c")
        assert (tree["w"] == tree["value"]).all()
assert [finish(pid) for pid in [start(race, value) for value in (1, 2, 3)]] == [0, 0, 0]
"""
    assert "limited/c: File too large" in run_python(PRELUDE + script).stdout
    for n in range(6):
        assert whole(tmp_path / "killed" / str(n)) >= 0
    assert whole(tmp_path / "limited" / "c") == 1
    assert whole(tmp_path / "raced" / "c") in (1, 2, 3)
    for name in ("limited", "raced"):
        assert [child.name for child in (tmp_path / name).iterdir()] == ["c"]
