"""Turns a table into `Events`, with a row for each item where a cell lists several."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables import TEXT, Table, as_ids, is_list, sample, share, unnest, unprotect
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidError
from jaxfluid.tdm.log import _columns, _time_columns, _times
from jaxfluid.tdm.log._options import Layout, Options, option
from jaxfluid.tdm.log._times import Times
from jaxfluid.tdm.log._types import EventTypes, types_in

SEPARATORS = (",", ";", "|", "^", "\x02", "\N{FULLWIDTH COMMA}", "、", " ")
_BRACKETED = r"(?s)^(\[.*\]|\{.*[,'\"].*\}|\(.*,.*\))$"
_LITERAL = r"""(-?\d+|'[^']*'|"[^"]*")"""
_PLAIN_LIST = rf"^\[{_LITERAL}(, ?{_LITERAL})+\]$"
_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_ID = r"([A-Za-z_]*\d[\w.-]*|[A-Za-z])"
_ITEM_AND_NUMBER = r"^([^:]*\d[^:]*|[^:])(:-?[\d.]+)+$"  # 7:4.5, but not movie:7
_THOUSANDS = r"^\d{1,3}([, ]\d{3})*$"


@dataclasses.dataclass(frozen=True)
class Events:
    """Columns of one length, as the source has them.

    Attributes:
        name: The source, for messages.
        users: Text, with null or "" where it is missing.
        items: The same.
        times: What orders each user's events, from the most significant column down.
        where: A row's place in the source, such as "line 7". May be slow.
        sessions: Ids that tell visitors apart where the user is missing.
        earlier: For each row, a list of the items before it.
        chained: Whether only those lists give the order, so that each must continue the last.
        from_histories: Whether the source gave each user's events together.
        types: The kind of each event, if a column says so.
        anonymous: Whether the users are only places in a list.
    """

    name: str
    users: pa.Array
    items: pa.Array
    times: list[Times]
    where: Callable[[int], str]
    sessions: pa.Array | None = None
    earlier: pa.Array | None = None
    chained: bool = False
    from_histories: bool = False
    types: EventTypes | None = None
    anonymous: bool = False

    def place(self, row: int) -> str:
        return f"{self.name}, {self.where(row)}"


def table_events(table: Table, options: Options) -> Events:
    """The events of a table, whose cells may be records, or lists of them, if it is typed."""
    if not (table.header and table.typed):
        return _flat_events(table, options)
    every = range(len(table.names))
    ids = _columns.ids_named(table.names)
    index = _with_records(table, ids if _columns.is_header(table.names, options) else every)
    if index is None:
        events = _flat_events(table, options)
        if events.times or options.time_column is False:
            return events
        if (index := _with_records(table, every, in_lists=False)) is None:  # may hold the time
            return events
    # The fields of a user or an item, such as created_at, are not the event's.
    flat = unnest(table, index, lambda field: index not in ids or bool(_columns.ids_named([field])))
    return table_events(flat, options)


def _with_records(table: Table, indices: Iterable[int], *, in_lists: bool = True) -> int | None:
    for index in indices:
        with contextlib.suppress(JaxfluidError):
            kind = table.column(index).type
            if pa.types.is_struct(kind.value_type if in_lists and is_list(kind) else kind):
                return index
    return None


def _flat_events(table: Table, options: Options) -> Events:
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
    if (lists := _as_lists(table, item, table.ids(user), options.layout)) is not None:
        table, history = _spread(table, item, lists), None
    users, items = table.ids(user), table.ids(item)
    times = _time_columns.given(table, asked)
    if options.time_column is None and len(items):
        taken = [i for i in (user, item, session, history) if i is not None]
        times = _time_columns.found(table, taken, users, items)
    if any(len(column.values) != len(items) for column in times):
        _check_lengths(table, list(range(len(table.names))))
    sessions = None if session is None else table.ids(session)
    used = [*map(table.title, chosen), *(column.title for column in times)]
    types = types_in(table, options.event_column, used, len(items))
    found = Events(table.name, users, items, times, table.where, sessions, types=types)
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
    lists = _as_lists(table, history, found.users, "histories")
    assert lists is not None
    lengths = pc.list_value_length(lists).fill_null(0)
    offsets = np.concatenate([[0], np.asarray(lengths).cumsum()])
    earlier = pa.LargeListArray.from_arrays(offsets, as_ids(lists.flatten(), table.label(history)))
    if found.times or options.time_column is False:
        return dataclasses.replace(found, earlier=earlier)
    times = [Times(table.title(history), lengths, "main")]
    return dataclasses.replace(found, earlier=earlier, times=times, chained=True)


# Cells that list several items, as real lists or written out as text


def _as_lists(table: Table, index: int, users: pa.Array, layout: Layout | None) -> pa.Array | None:
    """The column as lists, or None if each cell is one id."""
    values = table.column(index)
    if is_list(values.type):
        return values
    if layout == "events" or (values.type != TEXT and layout is None):
        return None
    text = table.ids(index) if values.type != TEXT else values
    lists = _bracketed(table, index, text)
    if lists is None:
        lists = _separated(table, index, text, users, layout)
    if lists is not None and layout is None:
        words = sample(lists.flatten())
        if share(words, _ITEM_AND_NUMBER) > 0.9:
            raise FormatError(
                f"{table.label(index)}: {words[0].as_py()!r} and the like seem to be an item with "
                "a rating or a time. Write an event a row or, if they are ids, pass "
                f"{option('layout', 'histories')}."
            )
    return lists


def _bracketed(table: Table, index: int, text: pa.Array) -> pa.Array | None:
    """Lists as Python, NumPy, JSON and SQL print them."""
    cells = _times.sample_text(text)
    if share(cells, _BRACKETED) < 1 and not (
        pc.any(pc.starts_with(text, "[")).as_py() and share(text, _PLAIN_LIST)
    ):
        return None
    rows = []
    for row, cell in enumerate(pc.utf8_trim_whitespace(text).to_pylist()):
        if not cell or cell[0] not in "[({":
            rows.append([cell] if cell else [])
            continue
        inner = re.sub(r"np\.\w+\(([^)]*)\)", r"\1", cell[1:-1])
        bare = re.sub(_QUOTED, "", inner)
        if cell[-1] not in "])}" or re.search(r"[\[({]|\.\.\.|:(\s|$)", bare) or "\\" in inner:
            raise FormatError(
                f"{table.name}, {table.where(row)}: {cell[:40]!r} is not a whole, plain list of "
                f"items. Write an event a row or, for an id, pass {option('layout', 'events')}."
            )
        word = r"[^,\s](?:[^,]*[^,\s])?" if "," in bare else r"\S+"
        words = re.findall(f"{_QUOTED}|{word}", inner)
        rows.append([w[1:-1] if w[0] in "'\"" else re.sub(r"^(\d+)\.0?$", r"\1", w) for w in words])
    return pa.array(rows, pa.large_list(TEXT))


def _separated(
    table: Table, index: int, text: pa.Array, users: pa.Array, layout: Layout | None
) -> pa.Array | None:
    cells = _times.sample_text(text)
    separator = next((s for s in SEPARATORS if pc.any(pc.match_substring(cells, s)).as_py()), None)
    name = table.names[index] if table.header else ""
    if layout is None and not _columns.names_lists(name):
        if separator is None or not _are_lists(table, index, cells, separator, users):
            return None
    elif layout is None and separator == " " and _are_titles(name, cells, users):
        return None
    return _split(text, separator or " ")


def _split(text: pa.Array, separator: str) -> pa.Array:
    text = unprotect(text)
    text = pc.if_else(pc.equal(text, ""), None, text)
    if separator == " ":
        return pc.utf8_split_whitespace(text)
    return pc.split_pattern_regex(pc.utf8_trim(text, separator), rf"\s*{re.escape(separator)}\s*")


def _one_row_each(users: pa.Array) -> bool:
    filled = users.filter(pc.not_equal(users, ""))
    return pc.count_distinct(filled).as_py() == len(filled)


def _are_titles(name: str, cells: pa.Array, users: pa.Array) -> bool:
    """Whether the blanks in a column such as "products" are those inside names."""
    plural = _columns.plain(name).endswith("s") and not name.endswith(":token_seq")
    return plural and share(cells, rf"^{_ID}( +{_ID})*$") < 0.9 and not _one_row_each(users)


def _are_lists(table: Table, index: int, cells: pa.Array, separator: str, users: pa.Array) -> bool:
    """Whether cells with a separator, under a name such as item_id, are more than odd ids."""
    mark = re.escape(separator)
    if share(cells, mark) < 0.3:
        return False
    pieces = _split(cells.unique(), separator)
    sizes = pc.list_value_length(pieces).unique()
    recur = len(pieces.flatten().unique()) < len(pieces.flatten())
    word = rf"{_ID}(:-?[\d.]+)*"
    like_ids = share(cells, rf"^{word}( *{mark} *{word})*$") > 0.9
    like_words = separator != " " and share(cells, r"\s") == 0 and recur
    if not (like_ids or like_words) or (
        share(cells, _THOUSANDS) == 1 and pc.max(sizes).as_py() < 3
    ):
        return False
    if _one_row_each(users):
        return recur or share(cells, r"\d") > 0.9 or pc.max(sizes).as_py() > 2
    if len(sizes) == 1 or not recur:
        return False  # ids of several parts, such as shop|sku
    example = cells.filter(pc.match_substring(cells, separator))[0].as_py()
    raise FormatError(
        f"{table.label(index)}: {example[:40]!r} could be one id or a list of items. Pass "
        f"{option('layout', 'histories')} for lists, or {option('layout', 'events')} for ids."
    )


def _spread(table: Table, index: int, lists: pa.Array) -> Table:
    """A row for each item in `lists`. Lists as long as those, such as of times, go along."""
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    rows = np.repeat(np.arange(len(lists)), lengths)

    def fetch(other: int) -> pa.Array:
        if other == index:
            return lists.flatten()
        values = table.column(other)
        if len(values) != len(lists):
            return values
        parallel = values if is_list(values.type) else _parallel(table, other, values)
        if parallel is not None and np.array_equal(
            pc.list_value_length(parallel).fill_null(0), lengths
        ):
            return parallel.flatten()
        return values.take(rows)

    return dataclasses.replace(table, fetch=fetch, where=lambda row: table.where(int(rows[row])))


def _parallel(table: Table, index: int, values: pa.Array) -> pa.Array | None:
    if values.type != TEXT or _times.kind(cells := _times.sample_text(values)) == "date":
        return None
    if share(cells, r"^\[[^\[{\\]*\]$") == 1:
        return _bracketed(table, index, values)
    for separator in SEPARATORS:
        if pc.any(pc.match_substring(cells, separator)).as_py():
            pieces = _split(cells, separator).flatten()
            return _split(values, separator) if _times.kind(pieces) else None
    return None
