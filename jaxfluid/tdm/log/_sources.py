"""Says what kind of source a log is: a table of events, or each user's history."""

import dataclasses
import os
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data import tables
from jaxfluid.data.tables import Dialect, Table, Text, as_array, as_ids, sample, share, unprotect
from jaxfluid.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
)
from jaxfluid.tdm.log import _columns, _times
from jaxfluid.tdm.log._events import SEPARATORS, Events, table_events
from jaxfluid.tdm.log._options import Options, option

_ITEM_AND_MORE = r"^[^:,|]+([:,|]-?[\d.]+)+$|^[^:,|]+(,[^:,|]+)+$"  # item:7, 7:4.5, 7,8,9


def read_events(source: object, options: Options) -> Events:
    if not isinstance(source, str | os.PathLike):
        return _from_memory("The log", source, options)
    content = tables.read_file(source)
    if isinstance(content, Table):
        return table_events(content, options)
    text = Text(os.fsdecode(source), content, options.encoding)
    del content  # The text is a copy, and may be large.
    if tables.is_json(text):
        return _from_json(text, options)
    if options.layout != "histories" and options.delimiter is None and tables.has_slots(text):
        return table_events(tables.read_slots(text), options)
    return _from_delimited(text, options)


def _from_json(text: Text, options: Options) -> Events:
    source = tables.read_json(text, lambda keys: _columns.is_header(keys, options))
    if isinstance(source, Table):
        return table_events(source, options)
    try:
        return _from_memory(text.name, source, options)
    except (ArgumentError, ArgumentTypeError):
        raise FormatError(
            f"{text.name} is JSON, but not a log. Write an object for each event, such as "
            '{"user": 1, "item": 7, "time": 1700000000}, or one that lists each user\'s items.'
        ) from None


def _from_delimited(text: Text, options: Options) -> Events:
    dialect = tables.sniff(
        text,
        lambda cells: _columns.roles_named(cells, options),
        delimiter=options.delimiter,
        header=options.header,
        ragged=options.layout == "histories",
    )
    if _may_be_histories(text, dialect, options) and (events := _by_line(text, dialect, options)):
        return events
    movielens = dialect.delimiter == "::" and dialect.width == 4  # user::movie::rating::timestamp
    if movielens and not (options.names_columns or dialect.header):
        time = 4 if options.time_column is None else False
        options = dataclasses.replace(options, user_column=1, item_column=2, time_column=time)
    advice = f"If each row is one user's history, pass {option('layout', 'histories')}."
    return table_events(tables.read_columns(text, dialect, if_ragged=advice), options)


# Text with a user and their items on each line


def _may_be_histories(text: Text, dialect: Dialect, options: Options) -> bool:
    if options.names_columns:
        return False
    named = _columns.is_header(dialect.first, options)
    if options.layout == "histories":
        regular = dialect.widths <= {dialect.width}
        return not (named and regular and (b'"' in text.data or dialect.width > 2))
    if named:  # "user items", above a user and their items
        wider = max(dialect.widths, default=0) > dialect.width
        return dialect.width == 2 and _columns.names_lists(dialect.first[1]) and wider
    return dialect.delimiter == " " and options.layout is None


def _by_line(text: Text, dialect: Dialect, options: Options) -> Events | None:
    """None if the lines turn out to be a table's rows."""
    name, data = text.name, text.data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    rows = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([data], tables.TEXT), "\n").flatten())
    if dialect.delimiter != " " and b'"' in data:
        raise FormatError(f"{name} has quotes, which histories cannot. Write an event a row.")
    numbers = np.flatnonzero(np.asarray(pc.binary_length(rows)))
    numbers = numbers[numbers >= dialect.skip]
    words = _words(rows.take(numbers), dialect.delimiter)
    first = f"{name}, line {numbers[0] + 1}"
    skipped = _title_lines(first, words, dialect) if options.header is None else int(dialect.header)
    if options.layout is None and _is_table(words, skipped, dialect):
        return None
    if skipped and options.header is None and not _columns.roles_named(dialect.first, options):
        warnings.warn(
            f"{first} is skipped as a title. If it is a user's history, "
            f"pass {option('header', False)}.",
            JaxfluidWarning,
            stacklevel=5,
        )
    numbers, words = numbers[skipped:], words[skipped:]
    users, items = pc.list_element(words, 0), pc.list_slice(words, 1)
    if options.layout is None and (doubt := _doubt(users, items)):
        raise FormatError(
            f"{name} has no header, and {doubt}. If each line is a user and their items, pass "
            f"{option('layout', 'histories')}. If each is one event, give the columns' numbers, "
            f"as in {option('user_column', 1)}, {option('item_column', 2)} and "
            f"{option('time_column', 3)}."
        )
    owners = np.repeat(np.arange(len(users)), pc.list_value_length(items))
    users, items = unprotect(users).take(owners), unprotect(items.flatten())
    filled = np.flatnonzero(np.asarray(pc.binary_length(items)))  # Spreadsheets pad short rows.
    line = numbers[owners[filled]] + 1
    users, items = users.take(filled), items.take(filled)
    return Events(name, users, items, [], lambda row: f"line {line[row]}", from_histories=True)


def _words(rows: pa.Array, delimiter: str) -> pa.Array:
    if delimiter == " ":
        return pc.utf8_split_whitespace(rows)
    if pc.any(pc.greater(pc.count_substring(rows, delimiter), 1)).as_py():
        return pc.split_pattern(rows, delimiter)
    # The delimiter only sets the user apart, as in "7<tab>1 2 3".
    rows = pc.replace_substring(rows, delimiter, " ")
    words = pc.split_pattern_regex(rows, r"[\s,]+")
    if pc.max(pc.list_value_length(words)).as_py() > 2:
        return words
    return pc.split_pattern_regex(rows, rf"[\s{''.join(SEPARATORS)}]+")  # "7,1|2|3"


def _title_lines(place: str, words: pa.Array, dialect: Dialect) -> int:
    """How many lines stand above the histories: those with words, where the rest has numbers."""
    numeric = np.asarray(pc.ascii_is_decimal(words.flatten()))
    starts = np.asarray(words.offsets)
    wordy = np.unique(np.searchsorted(starts, np.flatnonzero(~numeric), "right"))
    count = len(wordy)
    if not count or wordy[-1] > count or 2 * count >= len(words):
        count = int(dialect.header)
    items = pc.list_slice(words[:count], 1).flatten()
    if numeric[starts[:count]].any() or (
        pc.all(pc.ascii_is_decimal(items)).as_py() and words[0][0].as_py()[-1:].isalnum()
    ):
        raise FormatError(
            f"{place} could be a title or a user's history. Say which with "
            f"{option('header', True)} or {option('header', False)}."
        )
    return count


def _is_table(words: pa.Array, skipped: int, dialect: Dialect) -> bool:
    widths = pc.list_value_length(words[skipped:]).unique().to_pylist()
    if len(widths) != 1 or widths[0] < 3:
        return False
    if skipped and dialect.header and len(dialect.first) == widths[0]:
        return True
    rows = sample(words[skipped:])
    columns = [pc.list_element(rows, i) for i in range(min(widths[0], 50))]
    return _columns.holds_times(columns[1:]) or _times.kind(columns[0]) == "date"


def _doubt(users: pa.Array, items: pa.Array) -> str | None:
    """Why lines of blank-separated words may be something else than histories."""
    lengths = np.asarray(pc.list_value_length(items))
    words = sample(items.flatten())
    if share(words, _ITEM_AND_MORE) > 0.5 or share(words, r"^\[|[,\]]$") > 0.5:
        return f"{words[0].as_py()[:40]!r} and the like seem to be more than an item's id"
    if lengths.max(initial=0) < 2:
        return None  # Pairs read the same either way.
    if len(users.unique()) < len(users):
        return "some users are on several lines"
    rows = sample(items.filter(lengths > 1))
    regular = lengths.min() == lengths.max()
    columns = [pc.list_element(rows, i) for i in range(min(lengths[0], 50) if regular else 2)]
    if _columns.holds_times(columns) or (
        (regular or len(rows) > 9) and _columns.holds_remarks(columns)
    ):
        return "some of its columns look like ratings, labels or times"
    return None


# Data frames, dicts and lists


def _from_memory(name: str, source: object, options: Options) -> Events:
    if isinstance(source, Mapping) and not _holds_columns(source, options):
        return _from_histories(name, list(source), list(source.values()), options)
    if (keys := tables.frame_keys(source)) is not None:
        for asked in (options.user_column, options.item_column, options.time_column):
            if type(asked) is int and asked in keys and keys.index(asked) != asked - 1:
                raise ArgumentError(
                    f"The log's columns are named by numbers, so {asked} could be a name or a "
                    f"position. Give names as text, as in user_column={str(keys[0])!r}."
                )
        header = options.names_columns or keys != list(range(len(keys)))
        return table_events(tables.from_frame(name, source, keys, header=header), options)
    if isinstance(source, list | tuple):
        return _from_rows(name, source, options)
    raise ArgumentTypeError(
        "A log is a path, a data frame, a dict of columns, a dict of each user's items or a list "
        f"of histories, not {type(source).__name__}."
    )


def _holds_columns(source: Mapping[Hashable, object], options: Options) -> bool:
    if options.names_columns:
        return True
    names = list(map(str, source)) if len(source) <= 100 else []
    if options.layout is not None:
        return options.layout == "events" or _columns.is_header(names, options)
    if _columns.roles_named(names, options):
        return True
    columns = source.values() if names else ()
    sizes = {len(column) if isinstance(column, Sized) else 0 for column in columns}
    if len(sizes) != 1 or 0 in sizes:
        return False
    # Rectangular, and far longer than wide or with times in it: the reader will ask which it is.
    return sizes.pop() > 10 * len(source) or _unlike_items(columns)


def _unlike_items(columns: Iterable[object]) -> bool:
    try:
        arrays = [as_array(column, "") for column in columns]
    except JaxfluidError:
        return False
    return _columns.holds_times(arrays)


def _from_rows(name: str, rows: Sequence[Any], options: Options) -> Events:
    if rows and all(isinstance(row, Mapping) for row in rows):
        return table_events(tables.from_records(name, rows), options)
    widths = {len(row) if isinstance(row, list | tuple) else 0 for row in rows}
    regular = len(widths) == 1 and 0 not in widths
    if regular and _columns.is_header(list(map(str, rows[0])), options):
        table = Table(name, list(map(str, rows[0])), lambda i: [row[i] for row in rows[1:]])
        return table_events(table, options)

    def column(i: int) -> list[object]:
        return [row[i] for row in rows]

    records = regular and (
        (isinstance(rows[0], tuple) and (len(rows[0]) <= 5 or hasattr(rows[0], "_fields")))
        or _unlike_items(map(column, range(len(rows[0]))))
    )
    histories = options.layout == "histories" if options.layout else not records
    if histories and not options.names_columns:
        events = _from_histories(name, list(range(len(rows))), rows, options)
        return dataclasses.replace(events, anonymous=True)
    if not regular:
        raise ArgumentError("The log's rows differ in length, so they are not events in columns.")
    names = getattr(rows[0], "_fields", None)
    table = Table(name, names or [""] * len(rows[0]), column, header=bool(names))
    return table_events(table, options)


def _from_histories(
    name: str, users: Sequence[object], histories: Sequence[object], options: Options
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
        inner = tables.from_records(name, items)
        names = ["user", *inner.names]
        table = Table(name, names, lambda i: inner.fetch(i - 1) if i else user_ids, where)
        return table_events(table, dataclasses.replace(options, user_column=1))
    values = as_array(items, name)
    if tables.is_list(values.type):
        raise FormatError(
            f"{name}: a history holds lists or pairs in place of items. Pass plain ids, oldest "
            "first, or records such as {'item': 7, 'time': 1700000000}."
        )
    return Events(name, user_ids, as_ids(values, name), [], where, from_histories=True)
