"""Reads data frames, dicts of columns, records and histories that are already in memory."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError, JaxfluidError
from jaxfluid.tdm.log import _columns, _tables
from jaxfluid.tdm.log._source import (
    Events,
    Options,
    Table,
    as_array,
    as_ids,
    is_list,
    keys_of,
    option,
)


def read(source: Any, options: Options, name: str = "The log") -> Events:
    if isinstance(source, pa.Table | pa.RecordBatch):
        return from_table(Table(name, source.column_names, source.column), options)
    if isinstance(source, Mapping):
        if not _holds_columns(source, options):
            return _from_histories(name, list(source), list(source.values()), options)
        return _from_keys(name, source, list(source), options)
    if all(hasattr(source, attribute) for attribute in ("__len__", "__getitem__", "columns")):
        return _from_keys(name, source, list(source.columns), options)
    if isinstance(source, list | tuple):
        return _from_rows(name, source, options)
    raise ArgumentTypeError(
        "A log is a path, a data frame, a dict of columns, a dict of each user's items or a list "
        f"of histories, not {type(source).__name__}."
    )


def from_table(table: Table, options: Options) -> Events:
    """The events of a table whose cells may be records, or lists of them."""
    if not table.header:
        return _tables.events(table, options)
    every = range(len(table.names))
    ids = [*_columns.named(table.names, "user"), *_columns.named(table.names, "item")]
    index = _with_records(table, ids if _columns.roles_named(table.names, options) == 2 else every)
    if index is None:
        events = _tables.events(table, options)
        if events.times or options.time_column is False:
            return events
        if (index := _with_records(table, every, in_lists=False)) is None:
            return events
    return from_table(_unnested(table, index, own_names=index not in ids), options)


def _with_records(table: Table, indices: Iterable[int], *, in_lists: bool = True) -> int | None:
    for index in indices:
        with contextlib.suppress(JaxfluidError):
            kind = table.column(index).type
            if pa.types.is_struct(kind.value_type if in_lists and is_list(kind) else kind):
                return index
    return None


def _unnested(table: Table, index: int, *, own_names: bool) -> Table:
    """With a column for each field of the records in column `index`, and a row for each record."""
    records, prefix = table.column(index), f"{table.names[index].removesuffix('s')}."
    rows = np.arange(len(records))
    if is_list(records.type):
        rows = np.repeat(rows, pc.list_value_length(records).fill_null(0))
        records, own_names = records.flatten(), True
    fields = records.flatten()
    kept = [i for i in range(len(table.names)) if i != index]
    names = [table.names[i] for i in kept]
    for name in (field.name for field in records.type):
        is_id = any(_columns.named([name], role) for role in ("user", "item"))
        clear = (own_names or is_id) and name not in {"id", *names}
        names.append(name if clear else prefix + name)

    def fetch(i: int) -> pa.Array:
        return table.column(kept[i]).take(rows) if i < len(kept) else fields[i - len(kept)]

    return Table(table.name, names, fetch, lambda row: table.where(int(rows[row])))


def from_records(name: str, rows: Sequence[Mapping[Any, Any]]) -> Table:
    keys = keys_of(rows, name)
    return Table(name, list(map(str, keys)), lambda i: [row.get(keys[i]) for row in rows])


def _from_keys(name: str, frame: Any, keys: list[Any], options: Options) -> Events:
    for asked in (options.user_column, options.item_column, options.time_column):
        if type(asked) is int and asked in keys and keys.index(asked) != asked - 1:
            raise ArgumentError(
                f"The log's columns are named by numbers, so {asked} could be a name or a "
                f"position. Give names as text, as in user_column={str(keys[0])!r}."
            )
    # pandas keeps some columns, often the time, in an index.
    index = getattr(frame, "index", None)
    levels = [index.get_level_values(i) for i in range(getattr(index, "nlevels", 0))]  # type: ignore[union-attr]
    levels = [v for v in levels if v.name not in keys and (v.name or v.dtype.kind == "M")]
    names = [*map(str, keys), *(str(level.name or "index") for level in levels)]

    def fetch(i: int) -> Any:
        return frame[keys[i]] if i < len(keys) else levels[i - len(keys)]

    header = bool(options.names_columns) or keys != list(range(len(keys)))
    return from_table(Table(name, names, fetch, header=header), options)


def _holds_columns(source: Mapping[Any, Any], options: Options) -> bool:
    if options.names_columns:
        return True
    names = list(map(str, source)) if len(source) <= 100 else []
    if options.layout is not None:
        return options.layout == "events" or _columns.roles_named(names, options) == 2
    if not names:
        return False
    if _columns.roles_named(names, options):
        return True
    sizes = {len(value) if hasattr(value, "__len__") else 0 for value in source.values()}
    if len(sizes) > 1 or 0 in sizes:
        return False
    # Rectangular, and far longer than wide or with times in it: the reader will ask which it is.
    return sizes.pop() > 10 * len(source) or _unlike_items(
        lambda i: list(source.values())[i], names
    )


def _unlike_items(column: Callable[[int], Any], names: Sequence[Any]) -> bool:
    try:
        columns = [as_array(column(i), "") for i in range(len(names))]
    except JaxfluidError:
        return False
    return _columns.holds_times(columns)


def _from_rows(name: str, rows: Sequence[Any], options: Options) -> Events:
    if rows and all(isinstance(row, Mapping) for row in rows):
        return from_table(from_records(name, rows), options)
    widths = {len(row) if isinstance(row, list | tuple) else 0 for row in rows}
    regular = len(widths) == 1 and 0 not in widths
    if regular and _columns.roles_named(list(map(str, rows[0])), options) == 2:  # a header
        table = Table(name, list(map(str, rows[0])), lambda i: [row[i] for row in rows[1:]])
        return from_table(table, options)

    def column(i: int) -> list[Any]:
        return [row[i] for row in rows]

    records = regular and (
        (isinstance(rows[0], tuple) and (len(rows[0]) <= 5 or hasattr(rows[0], "_fields")))
        or _unlike_items(column, rows[0])
    )
    if not options.names_columns and (
        options.layout == "histories" or not (options.layout or records)
    ):
        return _from_histories(name, list(range(len(rows))), rows, options)
    if not regular:
        raise ArgumentError("The log's rows differ in length, so they are not events in columns.")
    names = getattr(rows[0], "_fields", None)
    return from_table(
        Table(name, names or [""] * len(rows[0]), column, header=bool(names)), options
    )


def _from_histories(
    name: str, users: list[Any], histories: Sequence[Any], options: Options
) -> Events:
    items: list[Any] = []
    lengths = []
    for user, history in zip(users, histories, strict=True):
        if isinstance(history, str | bytes | set | Mapping) or not isinstance(history, Iterable):
            raise ArgumentTypeError(
                f"The history of user {user!r} is of type {type(history).__name__}. Pass a list of "
                f"items, oldest first, or {option('layout', 'events')} for a dict of columns."
            )
        before = len(items)
        items.extend(history.tolist() if hasattr(history, "tolist") else history)
        lengths.append(len(items) - before)
    owners = np.repeat(np.arange(len(users)), lengths)
    user_ids = as_ids(as_array(users, name), name).take(owners)

    def where(row: int) -> str:
        return f"user {users[owners[row]]!r}"

    if items and all(isinstance(item, Mapping) for item in items):
        inner = from_records(name, items)
        table = Table(
            name, ["user", *inner.names], lambda i: inner.fetch(i - 1) if i else user_ids, where
        )
        return from_table(table, dataclasses.replace(options, user_column=1))
    values = as_array(items, name)
    if is_list(values.type):
        raise FormatError(
            f"{name}: a history holds lists or pairs in place of items. Pass plain ids, oldest "
            "first, or records such as {'item': 7, 'time': 1700000000}."
        )
    return Events(name, user_ids, as_ids(values, name), [], where, from_histories=True)
