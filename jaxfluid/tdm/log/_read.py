"""`read_log`: any source of events becomes a `Log`."""

import os
import warnings
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxfluid.atomic import PathLike
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning
from jaxfluid.tdm._decoding import as_utf8, is_parquet, parsing_arrow, read_unpacked
from jaxfluid.tdm.log import _frames, _text, _times
from jaxfluid.tdm.log._log import Log
from jaxfluid.tdm.log._source import FILE_ORDER, Column, Events, Layout, Options


def read_log(
    source: Any,
    *,
    user_column: Column | None = None,
    item_column: Column | None = None,
    time_column: Column | Literal[False] | None = None,
    day_first: bool | None = None,
    layout: Layout | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Log:
    """Reads who touched which item, and when. Options left at None are found from the source.

    Ids are text, as typed. Rows that lack a user, an item or a time are skipped with a warning.

    Args:
        source: A CSV, TSV or Parquet file, or one with a user and their items on each line; a
            data frame or a dict of columns; a dict of each user's items; a list of histories; or
            a `Log`, which is returned as it is.
        user_column: A column's name, or its number from 1.
        item_column: The same.
        time_column: The same, or False to keep the source's order.
        day_first: Whether 01/02/2024 is the first of February.
        layout: "events" if each row is one event, "histories" if it is all of one user's.
        header: Whether a text file's first row names its columns.
        delimiter: What separates a text file's cells. " " stands for any run of blanks.
        encoding: A text file's encoding, such as "gb18030".

    Example:
        >>> read_log({"user": ["a", "b", "a"], "item": ["007", "8", "8"], "time": [3, 2, 1]})
        Log(2 users, 2 items, 3 events)
    """
    if isinstance(source, Log):
        return source
    delimiter = "\t" if delimiter in {"\\t", "tab"} else delimiter
    options = Options(
        user_column, item_column, time_column, day_first, layout, header, delimiter, encoding
    )
    _check(options)
    read = _read_file if isinstance(source, str | os.PathLike) else _frames.read
    return _assemble(read(source, options), day_first)


def _read_file(path: PathLike, options: Options) -> Events:
    name, data = os.fsdecode(path), read_unpacked(path)
    if not is_parquet(data):
        return _text.read(name, as_utf8(name, data, options.encoding), options)
    with parsing_arrow(name):
        parquet = pq.ParquetFile(pa.BufferReader(data))
        names = parquet.schema_arrow.names
        return _frames.from_columns(name, names, lambda i: parquet.read([names[i]])[0], options)


def _check(options: Options) -> None:
    if options.layout not in {None, "events", "histories"}:
        raise ArgumentError(f"layout (--layout) is {options.layout!r}. Use events or histories.")
    if options.layout == "histories" and options.names_columns:
        raise ArgumentError("Histories have no columns. Leave out the layout, or the columns.")
    if options.delimiter is not None and set(options.delimiter) <= set('"\r\n\0'):
        raise ArgumentError(f"delimiter (--delimiter) is {options.delimiter!r}. Use another.")
    for role in ("user", "item", "time"):
        column = getattr(options, f"{role}_column")
        if column is None or (column is False and role == "time"):
            continue
        if type(column) not in {int, str} or column == "" or (type(column) is int and column < 1):
            raise ArgumentError(
                f"{role}_column (--{role}-column) is {column!r}. Give a name, or a number from 1."
            )


def _assemble(events: Events, day_first: bool | None) -> Log:
    times = _times.prepare(events.name, events.times) if events.times else None
    rows = _complete_rows(events, times)
    users, items = events.users, events.items
    if len(rows) < len(users):
        users, items = users.take(rows), items.take(rows)
        times = None if times is None else times.take(rows)
    users, items = users.dictionary_encode(), items.dictionary_encode()
    owners = np.asarray(users.indices)
    order = _times.order(owners, times, day_first, lambda row: events.place(int(rows[row])))
    return Log(
        users=users.dictionary.to_pylist(),
        items=items.dictionary.to_pylist(),
        offsets=np.concatenate([[0], np.bincount(owners).cumsum()]).astype(np.int64),
        events=np.asarray(items.indices)[order],
    )


def _complete_rows(events: Events, times: pa.Array | None) -> np.ndarray:
    present = {
        role: np.asarray(pc.binary_length(ids).fill_null(0)) > 0
        for role, ids in (("user", events.users), ("item", events.items))
    }
    if not (identified := present["user"] & present["item"]).any():
        raise FormatError(f"{events.name} has no events: no row has both a user and an item.")
    if times is not None:
        present["time"] = np.asarray(times.is_valid())
        if not (present["time"] & identified).any():
            raise FormatError(f"{events.name} has an empty time column. Pass {FILE_ORDER}.")
    filled = np.array(list(present.values()))
    complete = filled.all(axis=0)
    if len(partial := np.flatnonzero(filled.any(axis=0) & ~complete)):
        row = int(partial[0])
        role = next(role for role, there in present.items() if not there[row])
        warnings.warn(
            f"{events.place(row)} has no {role}. Skipped {len(partial):,} incomplete "
            f"{'row' if len(partial) == 1 else 'rows'}."
            + (f" To keep rows without a time, pass {FILE_ORDER}." if role == "time" else ""),
            JaxfluidWarning,
            stacklevel=4,
        )
    return np.flatnonzero(complete)
