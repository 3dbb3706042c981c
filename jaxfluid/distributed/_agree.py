"""Small exchanges that keep the processes in step. In a lone process they cost nothing."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfluid.distributed import _watchdog
from jaxfluid.distributed._join import process_count
from jaxfluid.errors import JaxfluidError, TrainingError


def gather(array: Any) -> np.ndarray:
    """Every process's `array`, which has the same shape in all, stacked: `[processes, ...]`."""
    if process_count() == 1:
        return np.asarray(array)[None]
    return np.asarray(_start_gather(array))


def barrier() -> None:
    """Waits until every process has come here."""
    gather(np.int32(0))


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
    _watchdog.joint_work.append(object())
    try:
        yield
        barrier()
    except (RuntimeError, ValueError) as error:
        text = str(error).lower()
        if isinstance(error, JaxfluidError) or not ("gloo" in text or "nccl" in text):
            raise
        raise TrainingError(
            f"Process {jax.process_index()} lost its connection to another process, which has "
            f"probably died. {_watchdog.ADVICE}"
        ) from error
    finally:
        _watchdog.joint_work.pop()


def _start_gather(array: Any) -> jax.Array:
    split, replicate = _exchange()
    return replicate(jax.make_array_from_process_local_data(split, np.asarray(array)[None]))


@functools.cache
def _exchange() -> tuple[NamedSharding, Any]:
    firsts = [jax.local_devices(process)[0] for process in range(process_count())]
    mesh = Mesh(np.array(firsts), "processes")
    replicate = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("processes")), replicate
