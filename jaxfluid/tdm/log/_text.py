"""Reads a text file: says which kind it is, and reads those with a user's items on each line."""

import dataclasses
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables import unprotect
from jaxfluid.errors import FormatError, JaxfluidWarning
from jaxfluid.tdm.log import _columns, _delimited, _lists, _records, _tables, _times
from jaxfluid.tdm.log._dialect import Dialect, sniff
from jaxfluid.tdm.log._source import Events, Options, option, sample, share

_ITEM_AND_MORE = r"^[^:,|]+([:,|]-?[\d.]+)+$|^[^:,|]+(,[^:,|]+)+$"  # item:7, 7:4.5, 7,8,9


def read(name: str, data: bytes, options: Options) -> Events:
    """The events in `data`, which is UTF-8."""
    if _records.is_json(data):
        return _records.read_json(name, data, options)
    if options.layout != "histories" and options.delimiter is None and _records.has_slots(data):
        return _records.read_slots(name, data, options)
    dialect = sniff(data, options)
    if dialect is None:
        raise FormatError(f"{name} is empty. A log needs a row for each event.")
    named = _columns.roles_named(dialect.first, options) == 2
    if options.names_columns:
        by_line = False
    elif options.layout == "histories":
        by_line = not (named and dialect.regular and (b'"' in data or dialect.width > 2))
    elif named:  # "user items", above a user and their items
        by_line = dialect.width == 2 and _columns.names_lists(dialect.first[1]) and dialect.wider
    else:
        by_line = dialect.delimiter == " " and options.layout is None
    if by_line and (events := _histories(name, data, dialect, options)):
        return events
    if (
        dialect.delimiter == "::"
        and dialect.width == 4
        and not (options.names_columns or dialect.header)
    ):
        # MovieLens: user::movie::rating::timestamp
        time = 4 if options.time_column is None else False
        options = dataclasses.replace(options, user_column=1, item_column=2, time_column=time)
    return _tables.events(_delimited.table(name, data, dialect), options)


def _all_lines(data: bytes) -> pa.Array:
    whole = pa.array([data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")], pa.large_string())
    return pc.utf8_trim_whitespace(pc.split_pattern(whole, "\n").flatten())


def _histories(name: str, data: bytes, dialect: Dialect, options: Options) -> Events | None:
    """None if the lines turn out to be a table's rows."""
    rows = _all_lines(data)
    if dialect.delimiter != " " and b'"' in data:
        raise FormatError(f"{name} has quotes, which histories cannot. Write an event a row.")
    numbers = np.flatnonzero(np.asarray(pc.binary_length(rows)))
    numbers = numbers[numbers >= dialect.skip]
    words = _words(rows.take(numbers), dialect.delimiter)
    first = f"{name}, line {numbers[0] + 1}"
    skipped = int(dialect.header) if options.header is not None else _title(first, words, dialect)
    if options.layout is None and _is_table(words, skipped, dialect):
        return None
    if skipped and options.header is None and not _columns.roles_named(dialect.first, options):
        warnings.warn(
            f"{first} is skipped as a title. If it is a user's history, "
            f"pass {option('header', False)}.",
            JaxfluidWarning,
            stacklevel=2,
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


def _title(place: str, words: pa.Array, dialect: Dialect) -> int:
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
    return pc.split_pattern_regex(rows, rf"[\s{''.join(_lists.SEPARATORS)}]+")  # "7,1|2|3"
