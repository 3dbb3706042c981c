"""The history as a CSV file: a row for each record, and a column for each name."""

import contextlib
import csv
import itertools
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from jaxfluid import _atomic
from jaxfluid._checks import check_writable
from jaxfluid._files import first_unused
from jaxfluid.data.tables import protect
from jaxfluid.errors import StorageError
from jaxfluid.trainer._position import KEYS, Record

_HEADER = ",".join(KEYS).encode()


class CsvFile:
    """A history's `Output` at `path`. It never replaces a file that is something else."""

    def __init__(self, path: Path) -> None:
        self.path, self._columns = path, dict.fromkeys(KEYS)
        check_writable(path.parent, str(path))
        with _atomic.explaining_failure(path):
            if path.exists() and not (path.is_file() and _is_history(path)):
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


def _is_history(path: Path) -> bool:
    with path.open("rb") as file:
        return _HEADER.startswith(file.read(len(_HEADER)))
