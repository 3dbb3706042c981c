"""The history as TensorBoard's events: a scalar `<kind>/<name>` for each number, by step."""

import io
import shutil
import time
from collections.abc import Iterable, Sequence
from numbers import Real
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from jaxfluid._checks import check_writable
from jaxfluid._files import first_unused
from jaxfluid.trainer._position import KEYS, Record

_NAME = "events.out.tfevents.{}.jaxfluid"


class EventFolder:
    """A history's `Output` in the folder `path`. Other programs' files there are left alone."""

    def __init__(self, path: Path) -> None:
        check_writable(path, f"TensorBoard's events in {path}")
        self.path = path
        self._file: Path | None = None  # where this run's events go

    def starts_with(self, records: Sequence[Record], when: float) -> bool:
        opening = _encode(_opening(when))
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
            _append(self._file, map(_event, records[done:], times[done:]))
            return
        self.path.mkdir(parents=True, exist_ok=True)
        old = self._files()
        if records:
            # TensorBoard reads files in name order, whatever the clock did between two runs.
            number = max([int(time.time()), *(_number(file) + 1 for file in old)])
            self._file = self.path / _NAME.format(f"{number:010}")
            _append(self._file, [*_opening(times[0]), *map(_event, records, times)])
        for file in old[:-1]:
            file.unlink()
        if old:  # only emptied: a running TensorBoard whose file vanishes reads no further one
            old[-1].write_bytes(b"")

    def _files(self) -> list[Path]:
        return sorted(self.path.glob(_NAME.format("[0-9]" * 10)))


def _number(file: Path) -> int:
    return int(file.name.split(".")[-2])


def _head(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _opening(when: float) -> list[Event]:
    # START makes a running TensorBoard forget what it has read from the old files.
    return [
        Event(wall_time=when, file_version="brain.Event:2"),
        Event(wall_time=when, session_log=SessionLog(status=SessionLog.START)),
    ]


def _event(record: Record, when: float) -> Event:
    event = Event(wall_time=when, step=record["step"])
    for name, value in record.items():
        if name not in KEYS and isinstance(value, Real):
            event.summary.value.add(tag=f"{record['kind']}/{name}", simple_value=value)
    return event


def _encode(events: Iterable[Event]) -> bytes:
    data = io.BytesIO()
    writer = RecordWriter(data)
    for event in events:
        writer.write(event.SerializeToString())
    return data.getvalue()


def _append(path: Path, events: Iterable[Event]) -> None:
    with path.open("ab") as file:
        file.write(_encode(events))
