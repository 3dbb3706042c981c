"""`read_log`: any source of events becomes a `Log`."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid._atomic import PathLike
from jaxfluid.data.tables import Parquet, as_utf8, is_parquet, read_parts
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning
from jaxfluid.tdm.log import _frames, _placeholders, _text, _times
from jaxfluid.tdm.log._log import Log
from jaxfluid.tdm.log._source import FILE_ORDER, TEXT, Column, Events, Layout, Options, Table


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
    na_values: Sequence[str] | None = None,
) -> Log:
    """Reads who touched which item, and when. Options left at None are found from the source.

    Ids are text, as typed. Rows that lack a user, an item or a time are skipped with a warning.

    Args:
        source: A CSV, TSV, JSON or Parquet file, which may be compressed; a folder of Parquet; a
            file with a user and their items on each line; a data frame or a dict of columns; a
            dict of each user's items; a list of histories; or a `Log`, which is returned as it is.
        user_column: A column's name, or its number from 1.
        item_column: The same.
        time_column: The same, or several as in "date,time", or False to keep the source's order.
        day_first: Whether 01/02/2024 is the first of February.
        layout: "events" if each row is one event, "histories" if it is all of one user's.
        header: Whether a text file's first row names its columns.
        delimiter: What separates a text file's cells. " " stands for any run of blanks.
        encoding: A text file's encoding, such as "gb18030".
        na_values: The ids that stand for a missing one, in place of NA, null and the like.

    Example:
        >>> jf.tdm.read_log({"user": ["a", "b", "a"], "item": ["007", "8", "8"], "time": [3, 2, 1]})
        Log(2 users, 2 items, 3 events)
    """
    if isinstance(source, Log):
        return source
    delimiter = "\t" if delimiter in {"\\t", "tab"} else delimiter
    options = Options(
        user_column,
        item_column,
        time_column,
        day_first,
        layout,
        header,
        delimiter,
        encoding,
        na_values,
    )
    _check(options)
    read = _read_file if isinstance(source, str | os.PathLike) else _frames.read
    return _assemble(read(source, options), options)


def _read_file(path: PathLike, options: Options) -> Events:
    name, parts = os.fsdecode(path), read_parts(path)
    if not all(map(is_parquet, parts.values())):
        return _text.read(name, as_utf8(name, parts.popitem()[1], options.encoding), options)
    parquet = Parquet(name, parts)
    table = Table(name, parquet.names, lambda i: parquet.read([parquet.names[i]])[0])
    return _frames.from_table(table, options)


def _check(options: Options) -> None:
    if options.layout not in {None, "events", "histories"}:
        raise ArgumentError(f"layout (--layout) is {options.layout!r}. Use events or histories.")
    words = options.na_values or ()
    if not isinstance(words, list | tuple | set) or not all(isinstance(w, str) for w in words):
        raise ArgumentError(f"na_values is {words!r}. Give a list of text, such as ['0', 'NA'].")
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


def _assemble(events: Events, options: Options) -> Log:
    users, no_user = _placeholders.users_of(events, options.na_values)
    items = _placeholders.encode(events.items)
    absent = {"user": no_user, "item": _placeholders.missing(items, options.na_values)}
    rows = _complete_rows(events, absent)
    times = events.times
    if len(rows) < len(users):
        users, items = (
            _placeholders.encode(ids.take(rows).dictionary_decode()) for ids in (users, items)
        )
        times = [dataclasses.replace(column, values=column.values.take(rows)) for column in times]
    _check_text(events, rows, users, items)
    owners = np.asarray(users.indices)
    order = _times.order(
        events.name, owners, times, options.day_first, lambda row: events.place(int(rows[row]))
    )
    log = Log(
        users=users.dictionary.to_pylist(),
        items=items.dictionary.to_pylist(),
        offsets=np.concatenate([[0], np.bincount(owners).cumsum()]).astype(np.int64),
        events=np.asarray(items.indices)[order],
    )
    return log if events.earlier is None else _with_earlier(log, events, rows[order], options)


def _complete_rows(events: Events, absent: dict[str, np.ndarray]) -> np.ndarray:
    if not (identified := ~(absent["user"] | absent["item"])).any():
        raise FormatError(f"{events.name} has no events: no row has both a user and an item.")
    if events.times and events.times[0].role == "main":
        absent = absent | {"time": np.asarray(events.times[0].values.is_null())}
        if 2 * (timeless := (absent["time"] & identified).sum()) > identified.sum():
            raise FormatError(
                f"{events.name}: the time column {events.times[0].title!r} is empty in "
                f"{timeless:,} of {identified.sum():,} rows. Name another time_column "
                f"(--time-column), or pass {FILE_ORDER}."
            )
    gaps = np.array(list(absent.values()))
    if len(partial := np.flatnonzero(gaps.any(axis=0) & ~gaps.all(axis=0))):
        row = int(partial[0])
        role = next(role for role, lacks in absent.items() if lacks[row])
        advice = f" To keep rows without a time, pass {FILE_ORDER}."
        if role != "time":
            word = (events.users if role == "user" else events.items)[row].as_py()
            advice = f" If {word!r} is an id, pass na_values=[] (--na-value '')." if word else ""
        warnings.warn(
            f"{events.place(row)} has no {role}. Skipped {len(partial):,} incomplete "
            f"{'row' if len(partial) == 1 else 'rows'}.{advice}",
            JaxfluidWarning,
            stacklevel=4,
        )
    return np.flatnonzero(~gaps.any(axis=0))


def _check_text(events: Events, rows: np.ndarray, *columns: pa.DictionaryArray) -> None:
    for ids in columns:
        if (damaged := np.asarray(pc.match_substring(ids.dictionary, "\0"))).any():
            row = int(rows[damaged[np.asarray(ids.indices)].argmax()])
            raise FormatError(
                f"{events.place(row)} has a NUL character in an id, as after a write that was cut "
                "short. Correct or remove the row."
            )


def _with_earlier(log: Log, events: Events, rows: np.ndarray, options: Options) -> Log:
    """Puts the history that each user's first row lists before their events.

    `rows` has the source's row for each of the log's events.
    """
    assert events.earlier is not None
    starts = log.offsets[:-1]
    own = pa.array(log.items, TEXT).take(log.events)
    if events.chained:
        later = np.setdiff1d(np.arange(len(rows)), starts)
        ends = np.asarray(events.earlier.offsets)[rows[later] + 1]
        last = events.earlier.values.take(pa.array(ends - 1, mask=ends == 0))
        if not (follows := np.asarray(pc.equal(last, own.take(later - 1)).fill_null(False))).all():
            raise FormatError(
                f"{events.place(int(rows[later[follows.argmin()]]))}: the list in "
                f"{events.times[0].title!r} does not continue the user's other rows. Pass "
                f"{FILE_ORDER} if the rows are in order, or name one item_column (--item-column)."
            )
    first = events.earlier.take(rows[starts])
    owners = [
        np.repeat(np.arange(len(starts)), n)
        for n in (pc.list_value_length(first), np.diff(log.offsets))
    ]
    users = pa.array(log.users, TEXT).take(np.concatenate(owners))
    items = pa.concat_arrays([first.flatten(), own])

    def where(row: int) -> str:
        return f"user {users[row].as_py()!r}"

    return _assemble(Events(events.name, users, items, [], where, from_histories=True), options)
