"""Keeping the processes in step: small collectives, and a watchdog for when one of them dies.

In a lone process the collectives cost nothing. The watchdog ends this process even while its main
thread is stuck in a collective. Each process keeps a note in the coordinator's key-value store: a
count that rises while it works, then how it ended. JAX's own heartbeats miss a process that has
raised and waits to shut down.
"""

import atexit
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from jaxfluid._compat import cluster
from jaxfluid.errors import JaxfluidError, TrainingError

_ADVICE = "See its output for the cause, then resume from the last whole checkpoint (--resume)."
_FOLDER = "jaxfluid/processes/"
_LEFT, _FAILED, _ABORTED = "left", "failed", "aborted"
_TICK = 0.5
# Time for this process to reach the same end, or the same error, as one that has just exited.
_GRACE = 5.0
_joint_work: list[object] = []  # not empty while this process counts on all the others


def process_count() -> int:
    """How many processes the job has. Unlike `jax.process_count`, it starts no backend."""
    return cluster.num_processes


def is_first() -> bool:
    """Whether this is the process that prints, as a lone process is."""
    return cluster.process_id == 0


def gather(array: ArrayLike) -> np.ndarray:
    """Every process's `array`, which has the same shape in all, stacked: `[processes, ...]`."""
    if process_count() == 1:
        return np.asarray(array)[None]
    return np.asarray(_start_gather(array))


def processes_with(text: str, timeout: float) -> list[int]:
    """The processes that give the same `text`. All call it once, and it starts no backend."""
    client, folder = cluster.client, "jaxfluid/texts/"
    assert client is not None
    client.key_value_set(f"{folder}{cluster.process_id}", text)
    client.wait_at_barrier(folder, int(1000 * timeout))
    pairs = client.key_value_dir_get(folder)
    return sorted(int(key.rpartition("/")[2]) for key, given in pairs if given == text)


class Vote:
    """Lets any process raise a number, such as a signal's, that all then see at the same call."""

    def __init__(self) -> None:
        self._pending: jax.Array | None = None

    def cast(self, number: int) -> int:
        """The largest `number` of the previous call, which has had a step's time to arrive."""
        previous, self._pending = self._pending, _start_gather(np.int32(number))
        return 0 if previous is None else int(np.asarray(previous).max())


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Work that needs every process. They leave it together, and if one exits the others do."""
    if process_count() == 1:
        yield
        return
    _joint_work.append(object())
    try:
        yield
        gather(np.int32(0))  # waits until every process has come here
    except (RuntimeError, ValueError) as error:
        text = str(error).lower()
        if isinstance(error, JaxfluidError) or not ("gloo" in text or "nccl" in text):
            raise
        raise TrainingError(
            f"Process {jax.process_index()} lost its connection to another process, which has "
            f"probably died. {_ADVICE}"
        ) from error
    finally:
        _joint_work.pop()


def _start_gather(array: ArrayLike) -> jax.Array:
    split, replicate = _exchange()
    return replicate(jax.make_array_from_process_local_data(split, np.asarray(array)[None]))


@functools.cache
def _exchange() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    firsts = [jax.local_devices(process)[0] for process in range(process_count())]
    mesh = Mesh(np.array(firsts), "processes")
    replicate = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("processes")), replicate


def start_watchdog(timeout: float) -> None:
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
                missed = self._ending is None and (note == _FAILED or bool(_joint_work))
                if missed and age > min(_GRACE, self._timeout):
                    self._abort(f"Process {process} exited before the work was done")
            elif note == _ABORTED and self._ending is not None:
                self._abort(None)  # this process is the cause, or has reported it
            elif age > self._timeout:
                self._abort(f"Process {process} has died, or been silent for {self._timeout} s")

    def _abort(self, cause: str | None) -> NoReturn:
        try:
            if cause is not None:
                message = f"error: {cause}, so process {cluster.process_id} stops. {_ADVICE}\n"
                os.write(2, message.encode())
            self._post(_ABORTED)
            if cluster.process_id == 0:
                time.sleep(3 * _TICK)  # the others need the coordinator to reach their own verdict
            if self._ending is not None:  # otherwise the main thread may hold the stream's lock
                sys.stdout.flush()
        finally:
            os._exit(1)
