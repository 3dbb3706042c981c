"""Real processes that are killed, run out of space or race each other while they save."""

import sys

import pytest

from jaxfluid import checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing JAX")

# Imports once and forks for each trial. The parent starts no JAX backend, so forking is safe.
PRELUDE = """
import errno, importlib.metadata, itertools, os, resource, shutil, signal, sys, time, traceback
import numpy as np, orbax.checkpoint
from jaxfluid import _atomic, checkpoint
from jaxfluid.errors import StorageError

os.fsync = lambda descriptor: None  # It is slow, and matters only when the power fails.
# Each child would search every installed package for JAX's plugins, which takes most of its time.
importlib.metadata.entry_points = lambda **selection: ()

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
def trial(path, n, fault):
    steps = itertools.count()
    def hook(event, args):
        changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")
        creates = event == "open" and args[2] & os.O_CREAT
        if (changes or creates) and next(steps) == n:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "No space left on device")
    sys.dont_write_bytecode = True
    sys.addaudithook(hook)
    try:
        save(path, 2)
    except StorageError as error:
        assert "No space left" in str(error)
        return 3
    return 0 if next(steps) <= n else 4

assert finish(start(save, "old/c", 1)) == 0
exchange_paths = _atomic._exchange
for fault, exchange in FAULTS:
    _atomic._exchange = exchange_paths if exchange else lambda first, second: False
    for n in itertools.count():
        folder = shutil.copytree("old", f"{fault}-{exchange}/{n}")
        status = finish(start(trial, f"{folder}/c", n, fault))
        assert status in ((0, -signal.SIGKILL) if fault == "kill" else (0, 3, 4)), status
        if status == 0:
            break
"""
FAULTS = [("kill", True), ("kill", False), ("full", False)]

MID_WRITE = """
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


@pytest.fixture(scope="module")
def aftermath(run_python, tmp_path_factory):
    """The folder in which all the failures have happened, and what was printed."""
    folder = tmp_path_factory.mktemp("crashes")
    script = f"{PRELUDE}{MID_WRITE}FAULTS = {FAULTS}{AT_EVERY_STEP}"
    return folder, run_python(script, folder).stdout


def whole(path):
    tree = checkpoint.load(path)
    assert (tree["w"] == tree["value"]).all()
    return int(tree["value"])


@pytest.mark.parametrize(("fault", "exchange"), FAULTS)
def test_a_failure_at_any_step_leaves_the_old_or_the_new(fault, exchange, aftermath, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    folder = aftermath[0] / f"{fault}-{exchange}"
    trials = sorted(folder.iterdir(), key=lambda path: int(path.name))
    values = [whole(trial / "c") for trial in trials]
    assert len(values) > 12
    assert values == sorted(values) or fault == "full"  # A save outlives some failed calls.
    assert (values[0], values[-2]) == (1, 2)
    if fault == "kill" and not exchange:
        assert any(not (trial / "c").exists() for trial in trials)  # Between the two renames.
    for trial in trials:
        checkpoint.save(3, trial / "c")
        assert [child.name for child in trial.iterdir()] == ["c"]


def test_kills_limits_and_races_in_the_middle_of_writing(aftermath):
    folder, printed = aftermath
    assert "limited/c: File too large" in printed
    for n in range(6):
        assert whole(folder / "killed" / str(n)) >= 0
    assert whole(folder / "limited" / "c") == 1
    assert whole(folder / "raced" / "c") in (1, 2, 3)
    for name in ("limited", "raced"):
        assert [child.name for child in (folder / name).iterdir()] == ["c"]
