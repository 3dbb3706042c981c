"""How far a run has got: everything but the `TrainState` that a resume needs."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from jaxfluid import _atomic
from jaxfluid.distributed import is_first
from jaxfluid.trainer._metrics import Meter

Record = dict[str, Any]
KEYS = ("kind", "epoch", "step")  # what each record begins with
LOG_NAME = ".jaxfluid-history"
_RECENT = 10  # records that a checkpoint holds itself


@dataclass
class Position:
    """The next batch to train on, the running metrics, and the history so far."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    meter: Meter = field(default_factory=Meter)
    history: list[Record] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each record was made
    best: list[Record] = field(default_factory=list)  # that of the best epoch, if there is one

    def stamp(self) -> None:
        """Gives the present time to the records that have none."""
        self.times += [time.time()] * (len(self.history) - len(self.times))

    def next_epoch(self) -> None:
        self.epoch, self.batch, self.meter = self.epoch + 1, 0, Meter()


class HistoryLog:
    """Stores positions in a folder's checkpoints, at a cost that does not grow with the history.

    A checkpoint holds the latest records. The earlier ones are a file of JSON lines that all the
    checkpoints share, and each knows the size and the digest of its own part of it.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / LOG_NAME
        self._start_over()

    def store(self, position: Position) -> dict[str, Any]:
        """`position` as JSON, once the records that it leaves out are on the disk."""
        position.stamp()
        older = max(len(position.history) - _RECENT, 0)
        if older and is_first():
            with _atomic.explaining_failure(self.path):
                self._write(position, older)
        # As strings, since a record may hold NaN.
        return {
            "step": position.step,
            "epoch": position.epoch,
            "batch": position.batch,
            "meter": position.meter.to_json(),
            "history": json.dumps(position.history[older:]),
            "times": json.dumps(position.times[older:]),
            "best": json.dumps(position.best),
            "log": [self._size, self._hasher.hexdigest()] if older else None,
        }

    def restore(self, saved: dict[str, Any]) -> tuple[Position, bool]:
        """What `store` was given, and whether its history is whole."""
        history, times, best = (
            json.loads(saved.get(k, "[]")) for k in ("history", "times", "best")
        )
        older = self._read(*saved["log"]) if saved.get("log") else []
        is_whole = older is not None
        if older is None:  # `patience` needs the best epoch.
            older = [(times[0], r) for r in best if r["step"] < history[0]["step"]]
        history[:0], times[:0] = [record for _, record in older], [when for when, _ in older]
        counts = saved["step"], saved["epoch"], saved["batch"]
        return Position(*counts, Meter(saved["meter"]), history, times), is_whole

    def _start_over(self) -> None:
        self._count, self._size, self._hasher = 0, 0, xxhash.xxh3_64()

    def _write(self, position: Position, count: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        if self.path.stat().st_size < self._size:
            self._start_over()
        new = slice(self._count, count)
        pairs = zip(position.times[new], position.history[new], strict=True)
        data = "".join(f"{json.dumps(pair)}\n" for pair in pairs).encode()
        # Never truncated: a resumed run writes the same bytes over what its checkpoints refer to.
        with self.path.open("r+b") as file:
            file.seek(self._size)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._hasher.update(data)
        self._count, self._size = count, self._size + len(data)

    def _read(self, size: int, digest: str) -> list[Any] | None:
        try:
            data = self.path.read_bytes()[:size]
        except OSError:
            return None
        is_sound = xxhash.xxh3_64_hexdigest(data) == digest
        return list(map(json.loads, data.splitlines())) if is_sound else None
