"""Finds what puts a table's events in order, by what its columns hold and by their names."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables import Table, share
from jaxfluid.errors import JaxfluidError
from jaxfluid.tdm.log import _columns, _times
from jaxfluid.tdm.log._options import Column
from jaxfluid.tdm.log._times import Role, Times

# How surely a name is that of the event's time, from the surest down.
_CERTAIN, _LIKELY, _POSSIBLE, _UNNAMED = range(4)
_CERTAIN_NAME = re.compile(
    "ts|datetime|eventtime|eventtimestamp|unix(review)?time|timestamp(s|ms|utc|list)?|时间戳|時間戳"
)
_BARE_NAME = re.compile("time|date|时间|時間|日期|日時|日付")
_TIME_WORD = re.compile(
    r"time(?!s\b|zone|out)|stamp|date[ds]?\b|\bdate|\b(ts|dt|dat|ds|when|epoch|unix|t)\b| (at|on)$"
    "|时间|時間|日期|日時|日付|时刻"
)
_EVENT_WORD = re.compile(
    r"\b(event|action|behaviou?r|interact|click|view|visit|order|purchase|buy|invoice|trans|rat[ei]"
    r"|review|watch|play|listen|check ?in|creat|start|occur|seen|log\b)"
    "|行为|点击|浏览|访问|购买|下单|订单|交易|评分|评论|操作|创建"
)
# Dates of the user or the item, and of the export.
_OTHER_DATE = re.compile(
    r"birth|\bdob\b|\bborn|sign(ed)? ?up|regist|\bjoin|\bsince\b|releas|publi|launch|premiere"
    r"|upload|expir|\b(export|ingest|etl|snapshot)|^(user|account|item|product) creat"
    "|生日|出生|注册|上映|上架|发布|出版"
)
_DURATION = re.compile(
    r"duration|length|dwell|spent|elapsed|stay|delta|diff|\bgap|total|\bavg|latency|time on"
    r"|(play|watch|view|read|run|load|response|listen|screen|lead|wait|cook|prep)(ing)? ?time"
    "|时长|停留|耗时"
)
_OTHER_NUMBER = re.compile(
    r"\b(no|num|number|code|key|hash|ip|tel|ean|upc|sku|isbn|asin|zip|size|bytes|count|views)\b"
    r"|(?<!\bpa)(?<!val)id\b|phone|mobile|amount|price|revenue|budget|gross|session|categ|号|码|金额|价"
)
# Times in spellings that are not read: a date's numbers, a week, or Unix time among other things.
_TIME_LIKE = (
    r"^\D{0,12}((19|20)\d\d\D{1,2}\d\d?\D{1,2}\d\d?|\d\d?\D{1,14}(\d\d?\D{1,2})?(19|20)\d\d)"
    r"(\D*\d\d?:\d\d|\D{0,3}$)|^(19|20)\d\d-?[WQ]\d|^(/Date\()?1\d{9}(\d{3})?([.)+-]|$)"
)
# The parts of a time that may each have a column, and the most that each reaches within the last.
_CALENDAR = {"year|yr|年份?": 9999, "month|月份?": 12, "week(no)?": 53, "day(ofmonth)?|日|天": 31}
_WITHIN_DAY = [
    "hour(min|ofday)?|hr|hhmm(ss)?|timeofday|transtime|小?时",
    "minute|分钟?",
    "second|秒",
]
_COUNTERS = ["ordernumber", "step|seq(uence)?(no|num|number)?|eventindex", "addtocartorder"]


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """A column that may hold times.

    Attributes:
        name: As `_columns.plain` gives it.
        words: The name in lower case, with blanks between its words.
        values: As `_times.prepare` gives them.
        cells: A sample of those that are not missing, as text.
        missing: The part of the rows with an item that have no value here.
    """

    title: Column
    name: str
    words: str
    rank: int
    values: pa.Array
    cells: pa.Array
    kind: _times.Kind
    missing: float

    @property
    def whole_days(self) -> bool:
        timed = r"[1-9]\d?:\d\d|:(0[1-9]|[1-5]\d)|\d[ T]\d\d?$|^\d{9}"
        return self.kind == "date" and not share(self.cells, timed)


def asked_for(table: Table, asked: Column) -> list[int]:
    """The positions of `time_column`, which may be several columns with commas between them."""
    several = isinstance(asked, str) and "," in asked and asked not in table.names
    parts: Sequence[Column] = str(asked).split(",") if several else [asked]
    return [i for part in parts if (i := _columns.find(table, "time", part)) is not None]


def given(table: Table, indices: list[int]) -> list[Times]:
    """The order by these columns, of which each later one breaks ties."""
    times: list[Times] = []
    for index in indices:
        values = _times.prepare(table.column(index), table.label(index))
        if times and _times.kind(_times.sample_text(values)) == "clock":
            times.append(Times(table.title(index), _times.times_of_day(values), "clock"))
        else:
            times.append(Times(table.title(index), values, "finer" if times else "main"))
    return times


def found(table: Table, taken: Sequence[int], users: pa.Array, items: pa.Array) -> list[Times]:
    """What orders the events, among the columns that are not `taken`."""
    free = [i for i in range(len(table.names)) if i not in taken]
    foreign = [i for i in free if table.header and _OTHER_DATE.search(_words(table.names[i]))]
    # A date of the user or the item that changes from one of their rows to the next is neither's.
    return _among(table, [i for i in free if i not in foreign], items) or [
        _as(column, "doubtful")
        for column in _candidates(table, foreign, items).values()
        if _holds_moments(column) and not any(_follows(column, ids, 0) for ids in (users, items))
    ]


def _among(table: Table, free: list[int], items: pa.Array) -> list[Times]:
    named = [i for i in free if table.header and _is_telling(table.names[i])]
    columns = _candidates(table, named, items)
    if not any(c.rank == _CERTAIN and c.kind in {"date", "unix"} for c in columns.values()):
        columns |= _candidates(table, [i for i in free if i not in named], items)
    others = [c for c in columns.values() if c.kind not in {"date", "unix"}]
    moments = [c for c in columns.values() if _holds_moments(c)]
    if len(moments) > 1:  # One that follows from the item is that item's, such as its release.
        moments = [c for c in moments if not _follows(c, items, 10)] or moments
    moments.sort(key=lambda c: (c.missing > 0.2, c.rank, c.missing, c.kind != "unix"))
    numbers = [c for c in others if c.kind == "number" and _is_listed(c)]
    numbers.sort(key=lambda c: (c.rank, c.name in {"time", "时间"}))
    clocks = [c for c in others if c.kind == "clock" and not _DURATION.search(c.words)]
    clocks.sort(key=lambda c: c.rank)

    if moments and not (numbers and numbers[0].rank == _CERTAIN and moments[0].rank > _LIKELY):
        times = _by_moments(moments, numbers, items)
        if clocks and moments[0].whole_days:
            index = next(i for i, c in columns.items() if c is moments[0])
            joined = _times.join(table.column(index), clocks[0].values)
            times[0] = dataclasses.replace(times[0], values=joined)
    elif numbers:
        times = [_as(numbers[0], "main"), *(_as(c, "doubtful") for c in numbers[1:])]
        times += [_as(c, "rival") for c in moments[:1] if not _follows(c, items, 10)]
    else:
        times = _by_calendar(others, items) or _unreadable(table, named, columns, items)
    finer = _COUNTERS
    if times and times[0].role == "main":
        if clocks and not moments and clocks[0].title != times[0].title:
            times.append(Times(clocks[0].title, _times.times_of_day(clocks[0].values), "finer"))
        finer = [*_WITHIN_DAY, "timeframe", *_COUNTERS]
    return times + [_as(c, "finer") for name in finer for c in _numbers_named(others, name)]


def _as(column: _Candidate, role: Role) -> Times:
    return Times(column.title, column.values, role)


def _words(name: str) -> str:
    name = re.sub(r":(token|float)(_seq)?$", "", unicodedata.normalize("NFKC", name))
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).casefold().strip()


def _rank(name: str) -> int:
    plain, words = _columns.plain(name), _words(name)
    if _CERTAIN_NAME.fullmatch(plain):
        return _CERTAIN
    if _BARE_NAME.fullmatch(plain):
        return _LIKELY
    if not _TIME_WORD.search(words):
        return _UNNAMED
    return _LIKELY if _EVENT_WORD.search(words) else _POSSIBLE


def _is_telling(name: str) -> bool:
    parts = "|".join([*_CALENDAR, *_WITHIN_DAY, *_COUNTERS])
    return _rank(name) < _UNNAMED or bool(re.fullmatch(parts, _columns.plain(name)))


def _candidates(table: Table, indices: list[int], items: pa.Array) -> dict[int, _Candidate]:
    columns, used = {}, np.asarray(pc.not_equal(items, "").fill_null(False))
    for index in indices:
        name = table.names[index] if table.header else ""
        table.fetch(index)  # A fault in the file is an error; a column of odd objects is not.
        try:
            raw = table.column(index)
            cells = _times.sample_text(raw)
            if not len(cells):
                cells = _times.sample_text(raw.filter(_times.prepare(raw).is_valid()))
            kind = _times.kind(cells)
            telling = len(cells) and (_is_telling(name) or share(cells, _TIME_LIKE) > 0.5)
            if len(raw) == len(items) and (kind or telling):
                values = _times.prepare(raw)
                plain, title = _columns.plain(name), table.title(index)
                missing = (used & np.asarray(values.is_null())).sum() / max(used.sum(), 1)
                columns[index] = _Candidate(
                    title, plain, _words(name), _rank(name), values, cells, kind, missing
                )
        except JaxfluidError:
            continue
    return columns


def _holds_moments(column: _Candidate) -> bool:
    if column.kind not in {"date", "unix"}:
        return False
    if column.rank < _UNNAMED or share(column.cells, r"^[\d.,e+]+$") < 1:
        return True
    return not (_OTHER_NUMBER.search(column.words) or _DURATION.search(column.words))


def _is_listed(column: _Candidate) -> bool:
    """Whether its name alone makes a column the event's time, whatever numbers it holds."""
    if column.rank > _LIKELY or _DURATION.search(column.words):
        return False
    return not re.fullmatch("|".join(_WITHIN_DAY), column.name)


def _follows(column: _Candidate, ids: pa.Array, repeats: int) -> bool:
    """Whether each id has one value, and at least `repeats` rows bear that out."""
    distinct = pc.count_distinct(ids, "all").as_py()
    if len(ids) - distinct < repeats or pc.count_distinct(column.values).as_py() > distinct:
        return False
    pairs = pa.table([ids, column.values], ["id", "value"]).group_by(["id", "value"])
    return len(pairs.aggregate([])) == distinct


def _by_moments(
    moments: list[_Candidate], numbers: list[_Candidate], items: pa.Array
) -> list[Times]:
    main, *rest = moments
    if (main.rank > _LIKELY and main.missing > 0.2) or (
        main.rank == _UNNAMED and main.words and _follows(main, items, 10)
    ):
        sure = [_as(c, "main") for c in numbers[:1]]
        return sure or [_as(c, "doubtful") for c in moments]
    times = [_as(main, "main"), *(_as(c, "extra" if c.rank > main.rank else "rival") for c in rest)]
    for column in numbers:
        if main.whole_days and _is_time_of_day(column):
            times.append(_as(column, "finer"))
        elif main.rank > _LIKELY or column.rank == _CERTAIN < main.rank:
            times.append(_as(column, "rival"))
        elif main.whole_days:
            times.append(_as(column, "doubtful"))
    return times


def _is_time_of_day(column: _Candidate) -> bool:
    """Whether many values, too many for chance, all read as 930 or 93000 for half past nine."""
    forms = (
        rf"^(([01]?\d|2[0-3])([0-5]\d){{{n}}}|[0-5]?\d([0-5]\d){{0,{n - 1}}})$" for n in (1, 2)
    )
    varied = len(column.cells.unique()) >= 20 and share(column.cells, r"^\d{3}") > 0.5
    return varied and any(share(column.cells, form) == 1 for form in forms)


def _numbers_named(columns: list[_Candidate], name: str) -> list[_Candidate]:
    return [c for c in columns if c.kind == "number" and re.fullmatch(name, c.name)]


def _by_calendar(columns: list[_Candidate], items: pa.Array) -> list[Times]:
    """Year, month and day in columns of their own."""
    columns = [
        dataclasses.replace(c, values=_times.months(c.values), kind="number")
        if c.name == "month" and not c.kind
        else c
        for c in columns
    ]
    year, month, week, day = (next(iter(_numbers_named(columns, n)), None) for n in _CALENDAR)
    if year and not (month or week or day) and _follows(year, items, 0):
        return []  # a film's or a book's
    parts = [part for part in (year, month, None if month else week, day) if part]
    if not parts:
        return []
    if len(parts) == 1 and not year:
        cycle = next(most for n, most in _CALENDAR.items() if re.fullmatch(n, parts[0].name))
        digits = parts[0].cells.filter(pc.ascii_is_decimal(parts[0].cells))
        if np.asarray(digits.cast(pa.float64())).max(initial=0) <= cycle:
            return [_as(parts[0], "doubtful")]  # It may start again each month or year.
    return [_as(parts[0], "main"), *(_as(part, "finer") for part in parts[1:])]


def _resembles_times(column: _Candidate, items: pa.Array) -> bool:
    if _OTHER_NUMBER.search(column.words):
        return False
    if share(column.cells, _times.SERIAL_DAY + "$") == 1:
        return True
    alike = column.kind == "clock" or share(column.cells, _TIME_LIKE) > 0.5
    return alike and not _follows(column, items, 10)


def _unreadable(
    table: Table, named: list[int], columns: dict[int, _Candidate], items: pa.Array
) -> list[Times]:
    """Columns that are named or look like times, but not plainly. Sorting tells what is amiss."""
    for index in named:
        if index in columns and _is_listed(columns[index]) and share(columns[index].cells, r"\d"):
            return [_as(columns[index], "main")]
    for index in named:
        name = _columns.plain(table.names[index])
        if _CERTAIN_NAME.fullmatch(name) or _BARE_NAME.fullmatch(name):
            return given(table, [index])
    return [
        _as(column, "doubtful")
        for column in columns.values()
        if column.kind not in {"date", "unix"}
        and (column.rank < _UNNAMED or _resembles_times(column, items))
        and share(column.cells, r"\d") > 0.5
        and share(column.cells, "^[01]$") < 1
        and not _DURATION.search(column.words)
    ]
