"""One of two processes with two devices each. It reports how each scenario ended, as JSON."""

import errno
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

from jaxfluid import _atomic, checkpoint, distributed
from jaxfluid.checkpoint import _chunks, _process_group, _writer
from jaxfluid.errors import JaxfluidError
from tests.checkpoint.sharded_trees import check_placed, placed, use_small_chunks


def main(address, rank):
    distributed.initialize(address, 2, rank)
    use_small_chunks()
    devices = jax.devices()
    like = placed(devices)

    def report(name, value):
        print(json.dumps([name, value]), file=log, flush=True)

    def attempt(name, function, *args, **options):
        try:
            function(*args, **options)
        except JaxfluidError as error:
            report(name, f"{type(error).__name__}: {error}")

    def spying(owner, name, spy):
        """Calls `spy` before the function, until the result is called."""
        original = getattr(owner, name)
        setattr(owner, name, lambda *a, **k: (spy(*a), original(*a, **k))[1])
        return lambda: setattr(owner, name, original)

    def full_in(failing):
        def fail(*args):
            if rank == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        return fail

    log = Path(f"report-{rank}").open("w")  # noqa: SIM115 (the process is killed)
    chunks = []

    def note(stored, folder, bounds, data):
        chunks.extend(number for number, _, _ in stored.chunks(bounds) if folder.name == "table")

    undo = spying(_chunks.StoredArray, "hash_part", note)
    checkpoint.save(placed(devices, 1), "saved")
    report("written", sorted(chunks))
    chunks.clear()
    check_placed(checkpoint.load("saved", like=like), devices, 1)
    report("read", sorted(chunks))
    undo()
    checkpoint.save({"rank": np.array(rank)}, f"alone-{rank}")

    other = placed(devices, 2)
    for name, owner, function, failing in [
        ("full-0", _writer._Handler, "_hash", 0),
        ("full-1", _writer._Handler, "_hash", 1),
        ("commit", _atomic, "_sync_tree", 0),
    ]:
        undo = spying(owner, function, full_in(failing))
        attempt(name, checkpoint.save, other, "saved")
        undo()
    attempt("leaf", checkpoint.save, {**other, "host": {1} if rank else other["host"]}, "saved")
    attempt("tree", checkpoint.save, {**other, "host": np.zeros(1 + rank)}, "saved")
    attempt("name", checkpoint.save, other, f"name-{rank}")
    attempt("folder", checkpoint.save, other, f"folder-{rank}/c")
    report("leftovers", [path.name for path in Path().glob(".saved*")] if rank == 0 else [])

    with checkpoint.CheckpointManager("run", keep_last=2, background=True) as manager:
        for step in (3, 4, 5):
            tree = placed(devices, step)
            manager.save(step, tree)
            tree["table"].array.delete()
    report("kept", [entry.step for entry in manager.entries()])
    if rank == 1:  # Only this process reads that chunk.
        chunk = Path("run/5/default/table/6.0")
        with chunk.open("r+b") as file:  # In place, as the other may be reading its size.
            file.write(b"!")
    attempt("damaged", checkpoint.load, "run/5", like=like)
    with warnings.catch_warnings(record=True) as caught:
        entry, tree = manager.restore_latest(like=like)
    check_placed(tree, devices, 4)
    report("restored", [entry.step, *(str(warning.message) for warning in caught)])

    def die(*args):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        _process_group.PATIENCE_SECONDS = 1

    spying(_writer, "_wait", die)
    attempt("killed", checkpoint.save, other, "saved")
    os._exit(0)  # JAX would wait for the dead one.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
