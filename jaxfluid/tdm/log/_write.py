"""Writes recommendations as a table of user, rank, item and score."""

import codecs
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from jaxfluid import _atomic
from jaxfluid.data.tables import protect
from jaxfluid.errors import ArgumentError

Scored = Sequence[Sequence[tuple[str, float]]]
_SIGNER = "jaxfluid's recommender"
_SCHEMA = pa.schema(
    {"user": pa.string(), "rank": pa.int32(), "item": pa.string(), "score": pa.float32()}
)


def write_recommendations(
    path: _atomic.PathLike, users: Sequence[str], scored: Scored, *, overwrite: bool = False
) -> None:
    """Writes the .csv, .jsonl or .parquet file `path` in one step.

    CSV and Parquet have a row for each user and rank; JSON has a line for each user. In CSV, an
    apostrophe precedes ids that a spreadsheet would run or rewrite; `read_log` takes it off.

    Args:
        path: The file, whose suffix gives the format.
        users: `U` ids.
        scored: For each user, `(item, score)` pairs from the best down, as `Recommender.scored`
            returns them.
        overwrite: Also replaces a file that this function did not write, or that was edited.
    """
    write = _writer(path)
    if len(users) != len(scored):
        raise ArgumentError(f"There are {len(users)} users but {len(scored)} lists of items.")
    replacement = _atomic.replace_file(path, writer=_SIGNER, overwrite=overwrite)
    with replacement as staging, staging.open("wb") as file:
        write(file, users, scored)


def check_recommendations(path: _atomic.PathLike, *, overwrite: bool) -> None:
    """Refuses, before the work is done, a name or a file that the writing would refuse."""
    _writer(path)
    if not overwrite:
        _atomic.check_own(_atomic.local_path(path), _SIGNER)


def _writer(path: _atomic.PathLike) -> Callable[[BinaryIO, Sequence[str], Scored], None]:
    writers = {".csv": _csv, ".jsonl": _jsonl, ".parquet": _parquet}
    if (suffix := Path(path).suffix.lower()) not in writers:
        raise ArgumentError(f"{Path(path)} names no format. End it in .csv, .jsonl or .parquet.")
    return writers[suffix]


def _table(users: Sequence[str], scored: Scored) -> pa.Table:
    columns = {
        "user": [user for user, row in zip(users, scored, strict=True) for _ in row],
        "rank": [rank for row in scored for rank in range(1, len(row) + 1)],
        "item": [item for row in scored for item, _ in row],
        "score": [score for row in scored for _, score in row],
    }
    return pa.table(columns, _SCHEMA)


def _csv(file: BinaryIO, users: Sequence[str], scored: Scored) -> None:
    table = _table(users, scored)
    for name in ("user", "item"):
        table = table.set_column(_SCHEMA.names.index(name), name, protect(table[name]))
    file.write(codecs.BOM_UTF8)  # Without it, Excel assumes the system's code page.
    pyarrow.csv.write_csv(table, file)


def _jsonl(file: BinaryIO, users: Sequence[str], scored: Scored) -> None:
    for user, row in zip(users, scored, strict=True):
        items, scores = [item for item, _ in row], [float(score) for _, score in row]
        file.write(json.dumps({"user": user, "items": items, "scores": scores}).encode() + b"\n")


def _parquet(file: BinaryIO, users: Sequence[str], scored: Scored) -> None:
    pq.write_table(_table(users, scored), file)
