"""Puts each user's events in time order. Only the order matters, so units need not be known."""

import contextlib
from collections.abc import Callable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables import unprotect
from jaxfluid.errors import FormatError
from jaxfluid.tdm.log import _dates
from jaxfluid.tdm.log._source import FILE_ORDER, TEXT, Times, option, share

Kind = Literal["date", "unix", "clock", "number"] | None

_MISSING = pa.array(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-"], TEXT
)
_EPOCH_SECONDS = (3e8, 4.2e9)  # from 1979 to 2103
_USUAL_SECONDS = (6.3e8, 2.2e9)  # from 1990 to 2039
SERIAL_DAY = r"^(3[6-9]|4[0-8])\d{3}"  # as spreadsheets count them, from 1998 to 2034
_PACKED_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-2]\d([0-5]\d){0,2})?(\.0)?$"
_CLOCK = r"(?i)^(上午|下午)? ?\d\d?:\d\d(:\d\d([.,]\d+)?)?[\s\pZ]*([a-z.]{1,5})? ?([+-][\d:]+)?$"


def prepare(label: str, values: pa.Array) -> pa.Array:
    """A column of numbers or text, null where the time is missing."""
    kind = values.type
    if pa.types.is_temporal(kind) and not (pa.types.is_interval(kind) or pa.types.is_time(kind)):
        return values.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    if pa.types.is_integer(kind):
        return values
    if pa.types.is_floating(kind):
        return pc.if_else(pc.is_nan(values), None, values)
    try:
        text = unprotect(values.cast(TEXT))
    except pa.ArrowException:
        raise FormatError(
            f"{label} has times of type {kind}. Use numbers or dates, or pass {FILE_ORDER}."
        ) from None
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _MISSING), None, text)


def filled(values: pa.Array) -> pa.Array:
    """As text, without those that are missing. Empty if they cannot be text."""
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp(values.type.unit))
    try:
        return prepare("", values.cast(TEXT)).drop_null()
    except pa.ArrowException:
        return pa.array([], TEXT)


def kind(cells: pa.Array) -> Kind:
    """What most of a few `filled` cells hold."""
    if not len(cells):
        return None
    if share(cells, _PACKED_DATE) > 0.9:
        return "date"
    if share(cells, _CLOCK) > 0.5:
        return "clock"
    if share(cells, SERIAL_DAY + r"([.,]\d+)?$") == 1 and share(cells, r"[.,]\d{3}") > 0.5:
        return "unix"  # a number that plainly is a moment
    numeric = cells.filter(pc.match_substring_regex(cells, r"^-?[\d.,'\x{2019}\pZ]+([eE].?\d+)?$"))
    if 2 * len(numeric) > len(cells) and (numbers := _written_numbers(numeric)) is not None:
        low, high = _USUAL_SECONDS
        usual = [(low * unit < numbers) & (numbers < high * unit) for unit in (1, 1e3, 1e6, 1e9)]
        return "unix" if np.any(usual, axis=0).mean() > 0.9 else "number"
    return "date" if _dates.share_of_dates(cells) > 0.5 else None


def times_of_day(clock: pa.Array) -> pa.Array:
    """Times of day on one date, which sort among themselves."""
    return pc.utf8_replace_slice(clock, 0, 0, "2000-01-01 ")


def join(date: pa.Array, clock: pa.Array) -> pa.Array:
    """One column of text from a date and a time of day."""
    if pa.types.is_timestamp(date.type):
        date = date.cast(pa.date32())
    date = pc.replace_substring_regex(prepare("", date.cast(TEXT)), r"[ T]00:00(:00(\.0+)?)?$", "")
    return pc.coalesce(pc.binary_join_element_wise(date, clock, pa.scalar(" ", TEXT)), date)


def order(
    name: str,
    users: np.ndarray,
    times: list[Times],
    day_first: bool | None,
    place: Callable[[int], str],
) -> np.ndarray:
    """Row numbers, by user, then time, then position."""
    rows = np.sort(users.astype(np.int64) << 32 | np.arange(len(users))) & 0xFFFFFFFF
    ties = users[rows].astype(np.int64)  # numbers the runs of rows that nothing has parted yet
    for column in times:
        if column.role != "rival" and column.role != "main" and (np.diff(ties) > 0).all():
            continue
        try:
            readings = _keys(column.values, day_first, place)
        except FormatError:
            if column.role == "extra":
                continue
            raise
        outcomes = [(rows[_sort_groups(ties, keys[rows])], keys) for keys in readings]
        if column.role in {"rival", "extra"}:
            known = np.asarray(column.values.is_valid())
            outcomes = [(r, keys) for r, keys in outcomes if _ascends(users, keys, r[known[r]])]
            if not outcomes and column.role == "rival":
                raise FormatError(
                    f"{name}: the columns {times[0].title!r} and "
                    f"{column.title!r} put events in different orders. Pass "
                    f"{option('time_column', times[0].title)} or "
                    f"{option('time_column', column.title)}."
                )
            if not outcomes:
                continue
        ordered, keys = outcomes[0]
        if column.role == "doubtful":
            _check_idle(column, times[0], rows, ordered, place)
            continue
        for other, _ in outcomes[1:]:
            if (differs := ordered != other).any():
                raise _ambiguous(column, int(ordered[differs.argmax()]), place)
        rows = ordered
        if column is not times[-1]:
            keys = keys[rows]
            ties = np.concatenate([[0], (np.diff(ties) > 0) | (keys[1:] != keys[:-1])]).cumsum()
    return rows


def _ascends(users: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> bool:
    users, keys = users[rows], keys[rows]
    return bool(((users[1:] != users[:-1]) | (keys[1:] >= keys[:-1])).all())


def _check_idle(
    column: Times, first: Times, rows: np.ndarray, ordered: np.ndarray, place: Callable[[int], str]
) -> None:
    if (differs := rows != ordered).any():
        both = f"{first.title},{column.title}" if first.role == "main" else column.title
        without = option("time_column", first.title) if first.role == "main" else FILE_ORDER
        raise FormatError(
            f"{place(int(rows[differs.argmax()]))}: the column {column.title!r} may or may not "
            "say when events happened, and their order depends on it. If it does, pass "
            f"{option('time_column', both)}; if not, {without}."
        )


def _ambiguous(column: Times, row: int, place: Callable[[int], str]) -> FormatError:
    return FormatError(
        f"{place(row)}: the dates, such as {column.values[row].as_py()!r}, do not show whether the "
        "day or the month comes first, and the order of events depends on it. Pass "
        f"{option('day_first', True)} or {option('day_first', False)}. "
        "A year that comes first needs four digits."
    )


def _keys(times: pa.Array, day_first: bool | None, place: Callable[[int], str]) -> list[np.ndarray]:
    """Numbers to sort by, for each way to read the times. A missing time sorts last."""
    if not times.null_count:
        return _readings(times, day_first, place)
    known = np.flatnonzero(np.asarray(times.is_valid()))
    if not len(known):
        return [np.zeros(len(times), np.int64)]
    readings = _readings(times.take(known), day_first, lambda row: place(int(known[row])))
    ranks = np.full((len(readings), len(times)), len(times))
    ranks[:, known] = [np.unique(keys, return_inverse=True)[1] for keys in readings]
    return list(ranks)


def _sort_groups(owners: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """A merge sort of rows that are grouped already has little to do but sort each group."""
    room = 2**63 // (int(owners[-1]) + 2)
    if keys.dtype.kind == "i" and int(keys.max()) - int(keys.min()) < 2**63:
        keys = keys.astype(np.int64) - keys.min()
        if keys.max() >= room:
            keys //= np.gcd.reduce(keys)
    if keys.dtype.kind != "i" or keys.min() < 0 or keys.max() >= room:
        keys = np.unique(keys, return_inverse=True)[1]
    return np.argsort(owners * room + keys, kind="stable")


def _readings(
    times: pa.Array, day_first: bool | None, place: Callable[[int], str]
) -> list[np.ndarray]:
    if times.type != TEXT:
        return [_in_one_unit(np.asarray(times))]
    for kind in (pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            times[:100].cast(kind)  # A cast that fails is slow, as it goes on to the end.
            values = np.asarray(times.cast(kind))
            return [values.view(np.int64) if pa.types.is_temporal(kind) else _in_one_unit(values)]
    if (numbers := _written_numbers(times)) is not None:
        return [_in_one_unit(numbers)]
    if _all_match(times, _CLOCK):
        raise FormatError(
            f"{place(0)}: {times[0].as_py()!r} is a time of day without a date. Name both "
            f"columns, as in {option('time_column', 'date,time')}, or pass {FILE_ORDER}."
        )
    # Eight digits may be a date, such as 20240131.
    if not _all_match(times[:1], r"^-?(\d{1,7}|\d{9,})(\.\d+)?$"):
        return _dates.readings(times, day_first, place)
    numeric = np.asarray(pc.match_substring_regex(times, r"^-?\d+(\.\d+)?$"))
    row = int(numeric.argmin())
    raise FormatError(
        f"{place(row)}: {times[row].as_py()!r} is not a number, as the times before it are. "
        f"Write all times in one way, or pass {FILE_ORDER}."
    )


def _all_match(text: pa.Array, pattern: str) -> bool:
    return all(pc.all(pc.match_substring_regex(t, pattern)).as_py() for t in (text[:100], text))


def _written_numbers(text: pa.Array) -> np.ndarray | None:
    """Numbers with grouped thousands or a decimal comma, as spreadsheets write them."""
    for group, point in ((",", "."), (".", ",")):
        marks = rf"[{group}'\x{{2019}}\pZ]"
        if _all_match(text, rf"^-?(\d+|\d{{1,3}}({marks}\d{{3}})+)([{point}]\d+)?([eE]\+?\d+)?$"):
            plain = pc.replace_substring_regex(text, marks, "")
            return np.asarray(pc.replace_substring(plain, point, ".").cast(pa.float64()))
    return None


def _in_one_unit(times: np.ndarray) -> np.ndarray:
    """Where Unix times in seconds and in thousandths or less are mixed, all in seconds."""
    low, high = _EPOCH_SECONDS
    if times.min() < low or times.max() < 100 * float(times.min()):
        return times
    seconds = times / 1000.0 ** np.floor(np.log10(times / low) / 3)
    return seconds if seconds.max() < high else times
