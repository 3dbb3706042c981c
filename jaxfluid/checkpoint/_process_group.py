"""The processes that save or load one checkpoint together, and how they keep in step.

They talk through the key-value store of `jax.distributed` and use no device, so a background
thread can take part while the main one trains.
"""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxfluid import _compat, errors
from jaxfluid._pytrees import PyTree
from jaxfluid.checkpoint import _nodes

# JAX's heartbeat ends the survivors of a dead process. This is for a live one that never comes.
PATIENCE_SECONDS = 1800
_POLL_MS = 1000  # Python handles Ctrl-C only between two waits.

_groups = itertools.count()  # The same in every process, as all make the same calls in order.


class ProcessGroup:
    """This process alone, or with `together` all processes, for one operation."""

    def __init__(self, *, together: bool = False) -> None:
        self._client: Any = _compat.cluster.client if together else None
        self.size = 1 if self._client is None else jax.process_count()
        self.rank = jax.process_index() if self.size > 1 else 0
        self._prefix = f"jaxfluid/checkpoint/{next(_groups)}" if self.size > 1 else ""
        self._round = 0
        self._failed = False

    @classmethod
    def holding(cls, *trees: PyTree) -> "ProcessGroup":
        """All processes if an array or a template in `trees` spans several, or else this one."""
        distributed = _compat.cluster.client is not None
        return cls(together=distributed and any(map(_spans_processes, trees)))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def exchange(self, value: Any = None) -> list[Any]:
        """Waits for all processes, and returns the JSON value of each, or raises one's failure."""
        if self.size == 1:
            return [value]
        self._post({"value": value})
        self._failed = True  # Unless this gets to the end, there is nobody left to tell.
        messages = self._collect()
        for rank, message in enumerate(messages):
            if "failure" in message:
                kind = getattr(errors, message["kind"], None)
                cause = message["failure"] if kind else f"{message['kind']}: {message['failure']}"
                raise (kind or errors.JaxfluidError)(f"Process {rank} failed. {cause}")
        if self._round:  # Everyone has posted again, so has read the last round.
            self._client.key_value_delete(self._key(self._round - 1, self.rank))
        self._round += 1
        self._failed = False
        return [message["value"] for message in messages]

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """An error in the block is raised in the other processes too, by their next `exchange`."""
        try:
            yield
        except BaseException as error:
            if self.size > 1 and not self._failed:
                self._failed = True
                # Whatever goes wrong in telling them, the first error is the one to report.
                with contextlib.suppress(errors.StorageError, jax.errors.JaxRuntimeError):
                    ours = (k for k in type(error).__mro__ if k.__module__ == errors.__name__)
                    self._post({"kind": next(ours, type(error)).__name__, "failure": str(error)})
                    if isinstance(error, Exception):
                        self._collect()  # Nobody may still be writing when the folder is cleared.
            raise

    def _key(self, round: int, rank: int) -> str:
        return f"{self._prefix}/{round}/{rank}"

    def _post(self, message: dict[str, Any]) -> None:
        self._client.key_value_set(self._key(self._round, self.rank), json.dumps(message))

    def _collect(self) -> list[dict[str, Any]]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        return [self._receive(rank, deadline) for rank in range(self.size)]

    def _receive(self, rank: int, deadline: float) -> Any:
        while time.monotonic() < deadline:
            try:
                key = self._key(self._round, rank)
                return json.loads(self._client.blocking_key_value_get(key, _POLL_MS))
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise errors.StorageError(
                        f"Lost contact with the other processes during a checkpoint: {error}. "
                        "Restart the job, and resume from the last checkpoint."
                    ) from error
        raise errors.StorageError(
            f"Process {rank} did not take its part in a checkpoint within {PATIENCE_SECONDS} "
            "seconds. Make the same calls to save and load in every process, in the same order."
        )


def _spans_processes(tree: PyTree) -> bool:
    # Not `jax.tree.leaves`, which refuses dicts whose keys cannot be sorted.
    pending, seen = [tree], {}
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, jax.core.Tracer):
            continue
        seen[id(value)] = value
        if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
            if value.sharding is not None and not value.sharding.is_fully_addressable:
                return True
        elif parts := _nodes.split(value):
            pending += [child for _, child in parts[1]]
    return False
