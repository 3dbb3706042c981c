"""Columns whose cells list several items, as real lists or written out as text."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables import unprotect
from jaxfluid.errors import FormatError
from jaxfluid.tdm.log import _columns, _times
from jaxfluid.tdm.log._source import TEXT, Layout, Table, is_list, option, sample, share

_BRACKETED = r"(?s)^(\[.*\]|\{.*[,'\"].*\}|\(.*,.*\))$"
_LITERAL = r"""(-?\d+|'[^']*'|"[^"]*")"""
_PLAIN_LIST = rf"^\[{_LITERAL}(, ?{_LITERAL})+\]$"
_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
SEPARATORS = (",", ";", "|", "^", "\x02", "\N{FULLWIDTH COMMA}", "、", " ")
_ID = r"([A-Za-z_]*\d[\w.-]*|[A-Za-z])"
_ITEM_AND_NUMBER = r"^([^:]*\d[^:]*|[^:])(:-?[\d.]+)+$"  # 7:4.5, but not movie:7
_THOUSANDS = r"^\d{1,3}([, ]\d{3})*$"


def in_column(table: Table, index: int, users: pa.Array, layout: Layout | None) -> pa.Array | None:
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


def _separated(
    table: Table, index: int, text: pa.Array, users: pa.Array, layout: Layout | None
) -> pa.Array | None:
    cells = _times.filled(sample(text))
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


def _bracketed(table: Table, index: int, text: pa.Array) -> pa.Array | None:
    """Lists as Python, NumPy, JSON and SQL print them."""
    cells = _times.filled(sample(text))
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


def spread(table: Table, index: int, lists: pa.Array) -> Table:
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

    return Table(
        table.name,
        table.names,
        fetch,
        lambda row: table.where(int(rows[row])),
        header=table.header,
        typed=table.typed,
    )


def _parallel(table: Table, index: int, values: pa.Array) -> pa.Array | None:
    if values.type != TEXT or _times.kind(cells := _times.filled(sample(values))) == "date":
        return None
    if share(cells, r"^\[[^\[{\\]*\]$") == 1:
        return _bracketed(table, index, values)
    for separator in SEPARATORS:
        if pc.any(pc.match_substring(cells, separator)).as_py():
            pieces = _split(cells, separator).flatten()
            return _split(values, separator) if _times.kind(pieces) else None
    return None
