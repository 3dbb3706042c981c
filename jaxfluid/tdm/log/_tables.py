"""Turns a table of any origin into events."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.tdm.log import _columns, _lists, _time_columns
from jaxfluid.tdm.log._source import Events, Options, Table, Times, as_ids


def events(table: Table, options: Options) -> Events:
    user, item = _columns.user_and_item(table, options)
    asked = _time_columns.asked_for(table, options.time_column) if options.time_column else []
    chosen = [user, item, *asked]
    if len(set(chosen)) < len(chosen):
        raise FormatError(
            f"{table.name}: the user, the item and the time need a column each, out of "
            f"{table.listing()}. Check user_column (--user-column), item_column (--item-column) "
            "and time_column (--time-column)."
        )
    _check_lengths(table, chosen)
    session = None if options.user_column else _beside(table, "session", chosen)
    history = None if options.item_column else _beside(table, "history", chosen)
    if (lists := _lists.in_column(table, item, table.ids(user), options.layout)) is not None:
        table, history = _lists.spread(table, item, lists), None
    users, items = table.ids(user), table.ids(item)
    times = _time_columns.given(table, asked) if asked else []
    if options.time_column is None and len(items):
        taken = [i for i in (user, item, session, history) if i is not None]
        times = _time_columns.found(table, taken, users, items)
    if any(len(column.values) != len(items) for column in times):
        _check_lengths(table, list(range(len(table.names))))
    sessions = None if session is None else table.ids(session)
    found = Events(table.name, users, items, times, table.where, sessions)
    return found if history is None else _with_earlier(found, table, history, options)


def _check_lengths(table: Table, indices: list[int]) -> None:
    if len({len(table.column(i)) for i in indices}) > 1:
        sizes = ", ".join(f"{table.names[i]!r} {len(table.column(i))}" for i in indices)
        raise ArgumentError(
            f"{table.name} has columns of different lengths ({sizes}). Make them equal."
        )


def _beside(table: Table, role: str, chosen: list[int]) -> int | None:
    found = [i for i in _columns.named(table.names, role) if i not in chosen and table.header]
    if found:
        _check_lengths(table, [chosen[0], found[0]])
    return found[0] if found else None


def _with_earlier(found: Events, table: Table, history: int, options: Options) -> Events:
    """For rows that give an item and the history before it, as in RecBole's sessions."""
    lists = _lists.in_column(table, history, found.users, "histories")
    assert lists is not None
    lengths = pc.list_value_length(lists).fill_null(0)
    offsets = np.concatenate([[0], np.asarray(lengths).cumsum()])
    earlier = pa.LargeListArray.from_arrays(offsets, as_ids(lists.flatten(), table.label(history)))
    if found.times or options.time_column is False:
        return dataclasses.replace(found, earlier=earlier)
    times = [Times(table.title(history), lengths, "main")]
    return dataclasses.replace(found, earlier=earlier, times=times, chained=True)
