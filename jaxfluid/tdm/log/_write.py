"""Writes recommendations as a table of user, rank, item and score, and vectors with their ids."""

import codecs
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from jaxfluid import _atomic
from jaxfluid.data.tables import protect
from jaxfluid.errors import ArgumentError

Scored = Sequence[tuple[str, float]]
_Chunks = Iterable[list[tuple[str, Scored]]]
_CHUNK = 4096  # users
_SIGNER = "jaxfluid's recommender"
_SCHEMA = pa.schema(
    {"user": pa.string(), "rank": pa.int32(), "item": pa.string(), "score": pa.float32()}
)


def write_recommendations(
    path: _atomic.PathLike,
    users: Sequence[str],
    scored: Iterable[Scored],
    *,
    overwrite: bool = False,
) -> None:
    """Writes the .csv, .jsonl or .parquet file `path` in one step.

    CSV and Parquet have a row for each user and rank; JSON has a line for each user. In CSV, an
    apostrophe precedes ids that a spreadsheet would run or rewrite; `read_log` takes it off.

    Args:
        path: The file, whose suffix gives the format.
        users: `U` ids.
        scored: For each user, `(item, score)` pairs from the best down, as `Recommender.scored`
            returns them. An iterator, as from `Recommender.stream`, is never held whole.
        overwrite: Also replaces a file that this function did not write, or that was edited.
    """
    write = _writer(path)
    replacement = _atomic.replace_file(path, writer=_SIGNER, overwrite=overwrite)
    with replacement as staging, staging.open("wb") as file:
        write(file, _chunks(users, iter(scored)))


def write_vectors(
    path: _atomic.PathLike, ids: Sequence[str], vectors: np.ndarray, *, overwrite: bool
) -> None:
    """Writes the Parquet columns `id` and `vector` in one step."""
    if Path(path).suffix.lower() != ".parquet":
        raise ArgumentError(f"Vectors are written as Parquet. End {Path(path)} in .parquet.")
    rows = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    with (
        _atomic.replace_file(path, writer=_SIGNER, overwrite=overwrite) as staging,
        staging.open("wb") as file,
    ):
        pq.write_table(pa.table({"id": pa.array(ids, pa.string()), "vector": rows}), file)


def check_recommendations(path: _atomic.PathLike, *, overwrite: bool) -> None:
    """Refuses, before the work is done, a name or a file that the writing would refuse."""
    _writer(path)
    if not overwrite:
        _atomic.check_own(_atomic.local_path(path), _SIGNER)


def _writer(path: _atomic.PathLike) -> Callable[[BinaryIO, _Chunks], None]:
    writers = {".csv": _csv, ".jsonl": _jsonl, ".parquet": _parquet}
    if (suffix := Path(path).suffix.lower()) not in writers:
        raise ArgumentError(f"{Path(path)} names no format. End it in .csv, .jsonl or .parquet.")
    return writers[suffix]


def _chunks(users: Sequence[str], scored: Iterator[Scored]) -> _Chunks:
    count = 0
    while rows := list(itertools.islice(scored, _CHUNK)):
        yield list(zip(map(str, users[count : count + len(rows)]), rows, strict=False))
        count += len(rows)
    if count != len(users):
        raise ArgumentError(f"There are {len(users)} users but {count} lists of items.")


def _table(chunk: list[tuple[str, Scored]]) -> pa.Table:
    columns = {
        "user": [user for user, row in chunk for _ in row],
        "rank": [rank for _, row in chunk for rank in range(1, len(row) + 1)],
        "item": [item for _, row in chunk for item, _ in row],
        "score": [score for _, row in chunk for _, score in row],
    }
    return pa.table(columns, _SCHEMA)


def _csv(file: BinaryIO, chunks: _Chunks) -> None:
    file.write(codecs.BOM_UTF8)  # Without it, Excel assumes the system's code page.
    with pyarrow.csv.CSVWriter(file, _SCHEMA) as writer:
        for table in map(_table, chunks):
            columns = {name: table[name] for name in _SCHEMA.names}
            safe = {name: protect(columns[name]) for name in ("user", "item")}
            writer.write_table(pa.table(columns | safe, _SCHEMA))


def _jsonl(file: BinaryIO, chunks: _Chunks) -> None:
    for user, row in itertools.chain.from_iterable(chunks):
        items, scores = [item for item, _ in row], [float(score) for _, score in row]
        file.write(json.dumps({"user": user, "items": items, "scores": scores}).encode() + b"\n")


def _parquet(file: BinaryIO, chunks: _Chunks) -> None:
    with pq.ParquetWriter(file, _SCHEMA) as writer:
        for table in map(_table, chunks):
            writer.write_table(table)
