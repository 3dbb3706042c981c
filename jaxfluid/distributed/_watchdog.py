"""Ends this process when another has died, even while the main thread is stuck in a collective.

Each process keeps a note in the coordinator's key-value store: a count that rises while it works,
then how it ended. JAX's own heartbeats miss a process that has raised and waits to shut down.
"""

import atexit
import contextlib
import itertools
import os
import sys
import threading
import time
from typing import NoReturn

import jax

from jaxfluid._compat import cluster

ADVICE = "See its output for the cause, then resume from the last whole checkpoint (--resume)."
_FOLDER = "jaxfluid/processes/"
_LEFT, _FAILED, _ABORTED = "left", "failed", "aborted"
_TICK = 0.5
# Time for this process to reach the same end, or the same error, as one that has just exited.
_GRACE = 5.0

joint_work: list[object] = []  # not empty while this process counts on all the others


def start(timeout: float) -> None:
    """Watches the other processes until all have left."""
    watchdog = _Watchdog(timeout)
    watchdog.start()
    atexit.register(watchdog.leave)  # runs before JAX's own shutdown, which was registered first


class _Watchdog(threading.Thread):
    def __init__(self, timeout: float) -> None:
        super().__init__(name="jaxfluid-watchdog", daemon=True)
        self._timeout = timeout
        self._ending: str | None = None
        self._heard: dict[int, tuple[str | None, float]] = {}  # the latest note, and since when

    def leave(self) -> None:
        self._ending = _FAILED if hasattr(sys, "last_value") else _LEFT
        self.join()

    def run(self) -> None:
        for count in itertools.count():
            if (client := cluster.client) is None:  # jax.distributed.shutdown was called
                return
            # If the coordinator is gone, JAX ends the process itself.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._post(self._ending or str(count))
                pairs = client.key_value_dir_get(_FOLDER)
                notes = {int(key.rpartition("/")[2]): note for key, note in pairs}
                if all(notes.get(i) in (_LEFT, _FAILED) for i in range(cluster.num_processes)):
                    return
                self._check(notes)
            time.sleep(_TICK if self._ending is None else _TICK / 10)

    def _post(self, note: str) -> None:
        assert cluster.client is not None
        cluster.client.key_value_set(f"{_FOLDER}{cluster.process_id}", note, allow_overwrite=True)

    def _check(self, notes: dict[int, str]) -> None:
        now = time.monotonic()
        for process in range(cluster.num_processes):
            note = notes.get(process)
            if process not in self._heard or self._heard[process][0] != note:
                self._heard[process] = note, now
            age = now - self._heard[process][1]
            if note in (_LEFT, _FAILED):
                missed = self._ending is None and (note == _FAILED or bool(joint_work))
                if missed and age > min(_GRACE, self._timeout):
                    self._abort(f"Process {process} exited before the work was done")
            elif note == _ABORTED and self._ending is not None:
                self._abort(None)  # this process is the cause, or has reported it
            elif age > self._timeout:
                self._abort(f"Process {process} has died, or been silent for {self._timeout} s")

    def _abort(self, cause: str | None) -> NoReturn:
        try:
            if cause is not None:
                message = f"error: {cause}, so process {cluster.process_id} stops. {ADVICE}\n"
                os.write(2, message.encode())
            self._post(_ABORTED)
            if cluster.process_id == 0:
                time.sleep(3 * _TICK)  # the others need the coordinator to reach their own verdict
            if self._ending is not None:  # otherwise the main thread may hold the stream's lock
                sys.stdout.flush()
        finally:
            os._exit(1)
