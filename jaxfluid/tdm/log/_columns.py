"""Finds a table's columns of users, items and sessions: by name or, without a header, by shape."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import pyarrow as pa

from jaxfluid.data.tables import Table, sample, share
from jaxfluid.errors import FormatError
from jaxfluid.tdm.log import _times
from jaxfluid.tdm.log._options import Column, Options, option


def _with_id(words: str) -> set[str]:
    ends = ("", "id", "编号", "编码", "号", "标识", "編號")
    return {word + end for word in words.split() for end in ends}


_SESSIONS = _with_id("session usersession visit 会话 會話")
_LISTS = {
    start + end
    for start in ("item", "itemid", "product", "productid", "movie", "movieid", "track", "video")
    for end in ("s", "list", "seq", "sequence")
} | {"商品列表", "商品序列", "物品列表", "物品序列"}
_HISTORIES = {"history", "hist", "histitem", "histitems", "histitemid", "histitemids", "previtems"}
_HISTORIES |= {"itemhistory", "clickhistory", "historyitems", "historyitemid", "historyitemids"}
_EVENTS = "event action behavior behaviour interaction activity transaction feedback"
# For each role, groups of names. A later group counts only if no column is in an earlier one.
_NAMES = {
    "user": [
        _with_id("user 用户 用戶 ユーザー 사용자") | {"uid"},
        _with_id(
            "customer visitor reviewer client member account 客户 客戶 顾客 会员 會員 买家 访客"
        ),
        _with_id("session username 用户名"),
        _with_id("household") | {"householdkey"},
        _SESSIONS,
    ],
    "item": [
        _with_id("item 商品 物品 アイテム 상품") | {"iid"},
        _with_id("product movie article book track song video sku") | {"asin", "isbn", "stockcode"},
        _with_id("artist business game") | {"parentasin"},
        _with_id("产品 產品 宝贝 电影 電影 视频 文章 新闻 图书 歌曲 课程"),
        _with_id("targetitem nextitem clickarticle goods anime recipe") | {"aid", "newsid"},
        {"venueid", "poiid", "placeid", "locationid", "contentid"},
        {"商品名称", "商品名", "产品名称", "物品名称"},
        _LISTS,
        _HISTORIES,
    ],
    "history": [_HISTORIES | _LISTS],
    "session": [_SESSIONS],
    "event": [
        {start + end for start in _EVENTS.split() for end in ("type", "name", "")},
        {"btag", "行为", "行为类型", "事件", "事件类型", "操作", "操作类型"},
        {"rating", "ratings", "stars", "overall", "score", "评分", "評分"},
        {"type", "status", "label", "click", "clicked", "isclick", "liked", "weight", "类型"},
    ],
}
_FRACTION = r"^-?(\d\d?|1[0-7]\d)?[.,]\d+$"  # a rating, a weight or a coordinate
_RATING = r"^(-?\d|10)$"
_REMARK = r"^(-?\d|10|pv|buy|cart|fav|view|click|like|purchase)$"
_ASIN, _REVIEWER = r"^(B0[0-9A-Z]{8}|\d{9}[\dX])$", r"^A[0-9A-Z]{8,}$"


def plain(name: str) -> str:
    """Without case, spaces, punctuation, or the type that RecBole's files append."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name)


def names_lists(name: str) -> bool:
    return name.endswith(":token_seq") or plain(name) in _LISTS | _HISTORIES


def named(names: Sequence[str], role: str, asked: Column | None = None) -> list[int]:
    """The columns that have the name `asked` or, if it is None, a usual name for the role."""
    if isinstance(asked, str) and asked in names:
        return [i for i, name in enumerate(names) if name == asked]
    groups = _NAMES[role] if asked is None else [{plain(str(asked))} - {""}]
    plains = list(map(plain, names))
    matches = ([i for i, name in enumerate(plains) if name in group] for group in groups)
    return next(filter(None, matches), [])


def ids_named(names: Sequence[str]) -> list[int]:
    """The columns that have a usual name for the user or the item."""
    return [*named(names, "user"), *named(names, "item")]


def _number(asked: Column | None) -> int | None:
    return int(asked) if asked is not None and str(asked).isdecimal() else None


def roles_named(cells: Sequence[str], options: Options) -> int:
    """How many of the user and item columns these cells name."""
    roles = ("user", options.user_column), ("item", options.item_column)
    return sum(
        bool(named(cells, role) or (_number(asked) is None and named(cells, role, asked)))
        for role, asked in roles
    )


def is_header(cells: Sequence[str], options: Options) -> bool:
    return roles_named(cells, options) == 2


def find(table: Table, role: str, asked: Column | None) -> int | None:
    """The one column that `asked` or the role's usual names stand for."""
    names = table.names
    found = named(names, role, asked) if table.header and not isinstance(asked, int) else []
    if not found and (number := _number(asked)) and number <= len(names):
        return number - 1
    if not found and asked is not None:
        raise FormatError(
            f"{table.name} has no column {asked!r} for {role}_column (--{role}-column). "
            f"Give the name or the number of one of its columns: {table.listing()}."
        )
    if len(found) > 1:
        choices = " or ".join(f"{names[i]!r} (column {i + 1})" for i in found)
        raise FormatError(
            f"{table.name}: the {role} column could be {choices}. "
            f"Choose by name or number, as in {option(f'{role}_column', found[0] + 1)}."
        )
    return found[0] if found else None


def user_and_item(table: Table, options: Options) -> tuple[int, int]:
    user, item = find(table, "user", options.user_column), find(table, "item", options.item_column)
    if user is None and item is None and not table.header and (usual := _by_shape(table)):
        return usual
    if user is None or item is None:
        unknown = {"user": 1} if user is None else {}
        unknown |= {"item": 2} if item is None else {}
        raise FormatError(
            f"{table.name}: no column is named as the {' or the '.join(unknown)}. "
            f"The columns are {table.listing()}. Give names or numbers, as in "
            f"{' and '.join(option(f'{r}_column', n) for r, n in unknown.items())}, and "
            "time_column (--time-column) if there is one. If each row is one user's history, pass "
            f"{option('layout', 'histories')}."
        )
    return user, item


def _by_shape(table: Table) -> tuple[int, int] | None:
    """The two columns of ids, if the rest are times and ratings. By custom the user is first."""
    cells = [_times.sample_text(table.column(i)) for i in range(len(table.names))]
    kinds = list(map(_times.kind, cells))
    dated = [i for i, kind in enumerate(kinds) if kind in {"date", "clock"}]
    dated += [i for i, kind in enumerate(kinds) if i > 1 and kind == "unix"]
    fractions = [i for i, text in enumerate(cells) if _holds_fractions(text)]
    rest = [i for i, text in enumerate(cells) if len(text) and i not in dated + fractions]
    if len(rest) < 2 or not (dated or fractions):
        return None
    first, second, *others = rest
    if first > 0 and not (dated and dated[0] == 0):
        return None
    if len(cells) == 5 and dated == [4] and share(cells[3], "^(pv|buy|cart|fav)$") == 1:
        return first, second  # Taobao's user, item, category, behaviour and time
    # Without a time, small whole numbers could be positions.
    if others and not (dated and all(share(cells[i], _REMARK) == 1 for i in others)):
        return None
    if second > 1 and others:
        return None
    if share(cells[first], _ASIN) > 0.9 and share(cells[second], _REVIEWER) > 0.9:
        return second, first  # Amazon's ratings of 2018
    return first, second


def of_event_types(table: Table, free: Sequence[int]) -> list[int]:
    """Those of the columns `free` that seem to hold the kinds of event, or ratings."""
    if table.header:
        return [free[i] for i in named([table.names[i] for i in free], "event")]
    cells = {i: _times.sample_text(table.column(i)) for i in free}
    return [i for i, text in cells.items() if share(text, rf"{_REMARK}|^\d[.,]\d$") == 1]


def _holds_fractions(text: pa.Array) -> bool:
    return share(text, _FRACTION) > 0 and share(text, rf"{_FRACTION}|^-?\d{{1,3}}$") == 1


def holds_times(columns: Iterable[pa.Array]) -> bool:
    """Whether some columns hold times or fractions and others ids, so that not all are items."""
    cells = map(_times.sample_text, columns)
    unlike = [_times.kind(c) in {"date", "clock", "unix"} or _holds_fractions(c) for c in cells]
    return any(unlike) and not all(unlike)


def holds_remarks(columns: Sequence[pa.Array]) -> bool:
    """Whether a column after the first looks like ratings or labels beside it."""
    first, *later = (sample(column) for column in columns)
    digits, small = share(first, r"\d"), share(first, _RATING)
    return any(
        (share(text, _RATING) == 1 and small < 0.25) or {digits, share(text, r"\d")} == {0, 1}
        for text in later
        if len(text) > 1
    )
