"""A run's history: in memory as its `Progress`, in its checkpoints, and in files for people.

A checkpoint holds the history up to its step. So a run begins by writing the CSV file and
TensorBoard's events anew from what it has restored, which drops whatever a killed run wrote after
that checkpoint, and then appends.
"""

import contextlib
import csv
import importlib.util
import io
import itertools
import json
import os
import shutil
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import xxhash

from jaxfluid import _atomic, distributed
from jaxfluid._checks import check_writable
from jaxfluid._files import first_unused
from jaxfluid._storage import Location
from jaxfluid.data import Position
from jaxfluid.data.tables import protect
from jaxfluid.errors import ArgumentError, JaxfluidWarning, StorageError
from jaxfluid.trainer._metrics import Accumulator

Record = dict[str, Any]
KEYS = ("kind", "epoch", "step")  # what each record begins with
_RECENT = 10  # records that a checkpoint holds itself
_CSV_HEADER = ",".join(KEYS).encode()
_EVENTS_NAME = "events.out.tfevents.{}.jaxfluid"


@dataclass
class Progress(Position):
    """How far a run has got: everything but the `TrainState` that a resume needs."""

    step: int = 0
    metrics: Accumulator = field(default_factory=Accumulator)
    history: list[Record] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each record was made
    best: list[Record] = field(default_factory=list)  # that of the best epoch, if there is one

    def stamp(self) -> None:
        """Gives the present time to the records that have none."""
        self.times += [time.time()] * (len(self.history) - len(self.times))

    def next_epoch(self) -> None:
        self.epoch, self.batch, self.metrics = self.epoch + 1, 0, Accumulator()
        self.iterators = None


class HistoryLog:
    """Stores a `Progress` in a folder's checkpoints, at a cost that does not grow with it.

    A checkpoint holds the latest records. The earlier ones are a file of JSON lines that all the
    checkpoints share, and each knows the size and the digest of its own part of it.
    """

    def __init__(self, folder: Location) -> None:
        self.path = folder / ".jaxfluid-history"
        self._start_over()

    def store(self, progress: Progress) -> dict[str, Any]:
        """`progress` as JSON, once the records that it leaves out are on the disk."""
        progress.stamp()
        older = max(len(progress.history) - _RECENT, 0)
        if older and distributed.is_first():
            with _atomic.explaining_failure(self.path):
                self._write(progress, older)
        # As strings, since a record may hold NaN.
        return {
            "step": progress.step,
            "epoch": progress.epoch,
            "batch": progress.batch,
            "iterators": progress.iterators,
            "meter": progress.metrics.to_json(),
            "history": json.dumps(progress.history[older:]),
            "times": json.dumps(progress.times[older:]),
            "best": json.dumps(progress.best),
            "log": [self._size, self._hasher.hexdigest()] if older else None,
        }

    def restore(self, saved: dict[str, Any]) -> tuple[Progress, bool]:
        """What `store` was given, and whether its history is whole."""
        history, times, best = (
            json.loads(saved.get(k, "[]")) for k in ("history", "times", "best")
        )
        older = self._read(*saved["log"]) if saved.get("log") else []
        is_whole = older is not None
        if older is None:  # `patience` needs the best epoch.
            older = [(times[0], r) for r in best if r["step"] < history[0]["step"]]
        history[:0], times[:0] = [record for _, record in older], [when for when, _ in older]
        counts = saved["epoch"], saved["batch"], saved["step"]
        progress = Progress(*counts, Accumulator(saved["meter"]), history, times)
        progress.iterators = saved.get("iterators")
        return progress, is_whole

    def _start_over(self) -> None:
        self._count, self._size, self._hasher = 0, 0, xxhash.xxh3_64()

    def _write(self, progress: Progress, count: int) -> None:
        if isinstance(path := self.path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            size = path.stat().st_size
        else:
            size = len(old := path.read_bytes() if path.is_file() else b"")
        if size < self._size:
            self._start_over()
        new = slice(self._count, count)
        pairs = zip(progress.times[new], progress.history[new], strict=True)
        data = "".join(f"{json.dumps(pair)}\n" for pair in pairs).encode()
        # Never truncated: a resumed run writes the same bytes over what its checkpoints refer to.
        if isinstance(path, Path):
            with path.open("r+b") as file:
                file.seek(self._size)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        elif data:
            path.write_bytes(old[: self._size] + data + old[self._size + len(data) :])
        self._hasher.update(data)
        self._count, self._size = count, self._size + len(data)

    def _read(self, size: int, digest: str) -> list[tuple[float, Record]] | None:
        try:
            data = self.path.read_bytes()[:size]
        except StorageError:
            raise
        except OSError:
            return None
        is_sound = xxhash.xxh3_64_hexdigest(data) == digest
        return list(map(json.loads, data.splitlines())) if is_sound else None


class HistoryFiles:
    """Writes the history of `progress` to `outputs`, now and at each `update`."""

    def __init__(
        self, outputs: Sequence["_Output"], progress: Progress, say: Callable[[str], None]
    ) -> None:
        self._progress = progress
        self._done = dict.fromkeys(outputs, 0)
        self._failed: set[_Output] = set()
        progress.stamp()
        for output in outputs:
            with _atomic.explaining_failure(output.path):
                is_ours = progress.history and output.starts_with(
                    progress.history, progress.times[0]
                )
                if not is_ours and (kept := output.set_aside()):
                    say(f"Kept another run's history as {kept}")
            self._write(output)

    def update(self) -> None:
        """Adds the new records. A failure does not stop training, and the next call catches up."""
        self._progress.stamp()
        for output in self._done:
            try:
                self._write(output)
            except StorageError as error:
                if output not in self._failed:
                    self._failed.add(output)
                    warnings.warn(f"{error} Training goes on.", JaxfluidWarning, stacklevel=2)

    def _write(self, output: "_Output") -> None:
        history = self._progress.history
        done, self._done[output] = self._done[output], 0  # a failure may leave half a record
        with _atomic.explaining_failure(output.path):
            output.write(history, self._progress.times, done)
        self._done[output] = len(history)


class _Output(Protocol):
    """One format of the history. Making one checks its `path`, and writes nothing."""

    path: Path

    def starts_with(self, records: Sequence[Record], when: float) -> bool:
        """Whether it holds, unedited, the run that began with `records` at the time `when`."""

    def set_aside(self) -> Path | None:
        """Keeps another run's records, if there are any, and says where."""

    def write(self, records: Sequence[Record], times: Sequence[float], done: int) -> None:
        """Makes the output hold `records`, of which it has the first `done`. 0 starts it anew."""


def open_outputs(csv: Path | None, tensorboard: Path | None) -> list[_Output]:
    """The outputs that were asked for. Of several processes, only the first has any."""
    if tensorboard is not None and importlib.util.find_spec("tensorboard") is None:
        raise ArgumentError(
            "tensorboard_dir is set, but TensorBoard is not installed. Run pip install "
            '"jaxfluid[tensorboard]", or in a checkout pip install ".[tensorboard]".'
        )
    outputs: list[_Output] = []
    if csv is not None and distributed.is_first():
        outputs.append(_CsvFile(csv))
    if tensorboard is not None and distributed.is_first():
        outputs.append(_EventFolder(tensorboard))
    return outputs


class _CsvFile:
    """A row for each record, and a column for each name. It never replaces another kind of file."""

    def __init__(self, path: Path) -> None:
        self.path, self._columns = path, dict.fromkeys(KEYS)
        check_writable(path.parent, str(path))
        with _atomic.explaining_failure(path):
            is_history = path.is_file() and _CSV_HEADER.startswith(_head(path, len(_CSV_HEADER)))
            if path.exists() and not is_history:
                raise StorageError(
                    f"history_csv is {path}, which exists and is not a trainer's history. "
                    "Name a new file."
                )

    def starts_with(self, records: Sequence[Record], when: float) -> bool:
        if not self.path.exists():
            return False
        with (
            self.path.open(encoding="utf-8", errors="replace", newline="") as file,
            contextlib.suppress(csv.Error),
        ):
            rows = list(itertools.islice(csv.reader(file), 1, len(records) + 1))
            columns = dict.fromkeys(name for record in records for name in record)
            # The measured speed tells apart even two runs with the same settings.
            return bool(rows) and all(
                cell == str(record.get(name, ""))
                for row, record in zip(rows, records, strict=False)
                for cell, name in itertools.zip_longest(row, columns, fillvalue="")
            )
        return False

    def set_aside(self) -> Path | None:
        if not (self.path.exists() and self.path.stat().st_size):
            return None
        kept = first_unused(lambda n: self.path.with_stem(f"{self.path.stem}.{n}"))
        return _atomic.local_path(self.path).rename(kept)

    def write(self, records: Sequence[Record], times: Sequence[float], done: int) -> None:
        known = len(self._columns)
        self._columns |= dict.fromkeys(name for record in records[done:] for name in record)
        size = self.path.stat().st_size if self.path.exists() else None
        if size == 0:  # filled in place, so that `tail -f` follows it from the start
            self._append(self.path, records, header=True)
        elif size and done and len(self._columns) == known:
            self._append(self.path, records[done:], header=False)
        else:
            with _atomic.replace_file(self.path) as new:
                self._append(new, records, header=True)

    def _append(self, path: Path, records: Sequence[Record], *, header: bool) -> None:
        with path.open("a", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            if header and records:
                writer.writerow(protect(pa.array(list(self._columns))).to_pylist())
            writer.writerows([record.get(name) for name in self._columns] for record in records)


class _EventFolder:
    """A scalar `<kind>/<name>` for each number, by step. Other programs' files are left alone.

    It names its files and dates its events itself, which TensorBoard's `EventFileWriter` does not
    allow, so that a resume recognises them.
    """

    def __init__(self, path: Path) -> None:
        check_writable(path, f"TensorBoard's events in {path}")
        self.path = path
        self._file: Path | None = None  # where this run's events go

    def starts_with(self, records: Sequence[Record], when: float) -> bool:
        opening = _events([], [], start=when)
        return all(_head(file, len(opening)) in (opening, b"") for file in self._files())

    def set_aside(self) -> Path | None:
        files = [file for file in self._files() if file.stat().st_size]
        if not files:
            return None
        folder = first_unused(lambda n: self.path / f"earlier_{n}")
        folder.mkdir()
        for file in files:
            shutil.copy2(file, folder)
        return folder

    def write(self, records: Sequence[Record], times: Sequence[float], done: int) -> None:
        if done and self._file and self._file.exists():
            with self._file.open("ab") as events:
                events.write(_events(records[done:], times[done:]))
            return
        self.path.mkdir(parents=True, exist_ok=True)
        old = self._files()
        if records:
            # TensorBoard reads files in name order, whatever the clock did between two runs.
            number = max([int(time.time()), *(int(file.name.split(".")[-2]) + 1 for file in old)])
            self._file = self.path / _EVENTS_NAME.format(f"{number:010}")
            self._file.write_bytes(_events(records, times, start=times[0]))
        for file in old[:-1]:
            file.unlink()
        if old:  # only emptied: a running TensorBoard whose file vanishes reads no further one
            old[-1].write_bytes(b"")

    def _files(self) -> list[Path]:
        return sorted(self.path.glob(_EVENTS_NAME.format("[0-9]" * 10)))


def _events(records: Sequence[Record], times: Sequence[float], start: float | None = None) -> bytes:
    """`records` in TensorBoard's format, after the opening of a run that began at `start`."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # It is an extra.
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = []
    if start is not None:
        # START makes a running TensorBoard forget what it has read from the old files.
        events.append(Event(wall_time=start, file_version="brain.Event:2"))
        events.append(Event(wall_time=start, session_log=SessionLog(status=SessionLog.START)))
    for record, when in zip(records, times, strict=False):
        events.append(event := Event(wall_time=when, step=record["step"]))
        for name, value in record.items():
            if name not in KEYS and isinstance(value, Real):
                event.summary.value.add(tag=f"{record['kind']}/{name}", simple_value=value)
    writer = RecordWriter(data := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return data.getvalue()


def _head(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)
