"""Reads times and dates, and sorts each user's events by them."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Callable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables import TEXT, as_array, sample, share, unprotect
from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.tdm.log._options import FILE_ORDER, Column, option

Kind = Literal["date", "unix", "clock", "number"] | None
Role = Literal["main", "finer", "clock", "rival", "extra", "doubtful"]
_Place = Callable[[int], str]  # a row's source and line, for messages

_MISSING = pa.array(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-"], TEXT
)
_EPOCH_SECONDS = (3e8, 4.2e9)  # from 1979 to 2103
_USUAL_SECONDS = (6.3e8, 2.2e9)  # from 1990 to 2039
SERIAL_DAY = r"^(3[6-9]|4[0-8])\d{3}"  # as spreadsheets count them, from 1998 to 2034
_PACKED_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-2]\d([0-5]\d){0,2})?(\.0)?$"
_CLOCK = r"(?i)^(上午|下午)? ?\d\d?:\d\d(:\d\d([.,]\d+)?)?[\s\pZ]*([a-z.]{1,5})? ?([+-][\d:]+)?$"
_AROUND_CLOCK = (
    r"(?is)^(?P<before>|.*?\D)(?:(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d(?:[.,]\d+)?))?[\s\pZ]*(?:(?P<half>[ap])\.?m\b\.?)?)(?P<after>.*)$"
)
_ZONE = re.compile(r"\s*([a-z]{1,5}\b)?\s*(?:([+-])(\d\d?):?(\d\d)?)?(?:\s*[(\[].*[)\]])?")
_ZONE_HOURS = {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3}
_ZONE_HOURS |= {"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_MONTHS = re.findall("...", "janfebmaraprmayjunjulaugsepoctnovdec")
_FILLER = re.compile(r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*|st|nd|rd|th|t|at|of|[年月日년월일]")
_ORDERS = ["dmy", "mdy", "ymd"]
# Other ways to write the time of day, which are looked for in a sample.
_RESPELLINGS = {
    r"(\d)[时時点](\d\d)分(\d\d)秒": r"\1:\2:\3",
    r"(\d)[时時点](\d\d)分?": r"\1:\2",
    r"上午 ?([\d:]+)": r" \1 am",
    r"下午 ?([\d:]+)": r" \1 pm",
    r"^(\d{4}[-/]\d\d?[-/]\d\d?)[ T](\d\d?)$": r"\1 \2:00",
    r"^(\d{8})[ T_](\d\d)(\d\d)(\d\d)(Z?)$": r"\1 \2:\3:\4\5",
}
_INVALID = -1
_CLOCK_DAY = np.datetime64("2000-01-01")


@dataclasses.dataclass(frozen=True)
class Times:
    """A column that bears on the order of events.

    Attributes:
        title: What an option calls it.
        values: Numbers, dates or text, null where the time is missing.
        role: A "main" column comes first, and rows need a value in it. A "finer" one breaks ties,
            as does a "clock", which has the times of day of the main one's dates. So do a "rival"
            and an "extra" one if they agree with the order so far; a rival that does not is an
            error. A "doubtful" one is an error if breaking ties by it matters.
    """

    title: Column
    values: pa.Array
    role: Role


# What a column holds


def prepare(values: pa.Array, label: str = "") -> pa.Array:
    """A column of numbers, dates or text, null where the time is missing."""
    kind = values.type
    if pa.types.is_temporal(kind) and not (pa.types.is_interval(kind) or pa.types.is_time(kind)):
        return values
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


def sample_text(values: pa.Array) -> pa.Array:
    """Some values as text, without those that are missing. Empty if they cannot be text."""
    values = sample(values)
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp(values.type.unit))
    try:
        return prepare(values.cast(TEXT)).drop_null()
    except pa.ArrowException:
        return pa.array([], TEXT)


def kind(cells: pa.Array) -> Kind:
    """What most of the cells from `sample_text` hold."""
    if not len(cells):
        return None
    if share(cells, _PACKED_DATE) > 0.9:
        return "date"
    if share(cells, _CLOCK) > 0.5:
        return "clock"
    if share(cells, SERIAL_DAY + r"([.,]\d+)?$") == 1 and share(cells, r"[.,]\d{3}") > 0.5:
        return "unix"  # a number that plainly is a moment
    numeric = cells.filter(pc.match_substring_regex(cells, r"^-?[\d.,'\x{2019}\pZ]+([eE].?\d+)?$"))
    if 2 * len(numeric) > len(cells) and (numbers := written_numbers(numeric)) is not None:
        low, high = _USUAL_SECONDS
        usual = [(low * unit < numbers) & (numbers < high * unit) for unit in (1, 1e3, 1e6, 1e9)]
        return "unix" if np.any(usual, axis=0).mean() > 0.9 else "number"
    return "date" if _share_of_dates(cells) > 0.5 else None


def times_of_day(clock: pa.Array) -> pa.Array:
    """Times of day on one date, which sort among themselves."""
    return pc.utf8_replace_slice(clock, 0, 0, f"{_CLOCK_DAY} ")


def join(date: pa.Array, clock: pa.Array) -> pa.Array:
    """One column of text from a date and a time of day."""
    if pa.types.is_timestamp(date.type):
        date = date.cast(pa.date32())
    date = pc.replace_substring_regex(prepare(date.cast(TEXT)), r"[ T]00:00(:00(\.0+)?)?$", "")
    return pc.coalesce(pc.binary_join_element_wise(date, clock, pa.scalar(" ", TEXT)), date)


def months(names: pa.Array) -> pa.Array:
    """The numbers of months that are given by name, and null for any other text."""
    starts = pc.utf8_slice_codeunits(pc.utf8_lower(names), 0, 3)
    return pc.index_in(starts, pa.array(_MONTHS, names.type))


# Sorting


def order(
    name: str, users: np.ndarray, times: list[Times], day_first: bool | None, place: _Place
) -> tuple[np.ndarray, np.ndarray | None]:
    """Row numbers, by user, then time, then position; and each row's time, if it is certain."""
    moments = None
    rows = np.sort(users.astype(np.int64) << 32 | np.arange(len(users))) & 0xFFFFFFFF
    ties = users[rows].astype(np.int64)  # numbers the runs of rows that nothing has parted yet
    for column in times:
        if column.role not in {"main", "clock", "rival"} and (np.diff(ties) > 0).all():
            continue
        try:
            readings = _keys(column.values, day_first, place)
        except FormatError:
            if column.role == "extra":
                continue
            raise
        if column.role == "main" and len(readings) == 1:
            moments = _as_moments(readings[0], column.values)
        elif column.role == "clock" and moments is not None and _are_dates(moments, readings[0]):
            moments = moments.astype("M8[D]") + (readings[0] - _CLOCK_DAY).astype("m8[us]")
        readings = [keys.view(np.int64) if keys.dtype.kind in "mM" else keys for keys in readings]
        outcomes = [(rows[_sort_groups(ties, keys[rows])], keys) for keys in readings]
        if column.role in {"rival", "extra"}:
            known = np.asarray(column.values.is_valid())
            outcomes = [(r, keys) for r, keys in outcomes if _ascends(users, keys, r[known[r]])]
            if not outcomes and column.role == "rival":
                raise FormatError(
                    f"{name}: the columns {times[0].title!r} and {column.title!r} put events in "
                    f"different orders. Pass {option('time_column', times[0].title)} or "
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
                row = int(ordered[differs.argmax()])
                raise FormatError(
                    f"{place(row)}: the dates, such as {column.values[row].as_py()!r}, do not show "
                    "whether the day or the month comes first, and the order of events depends on "
                    f"it. Pass {option('day_first', True)} or {option('day_first', False)}. "
                    "A year that comes first needs four digits."
                )
        rows = ordered
        if column is not times[-1]:
            keys = keys[rows]
            ties = np.concatenate([[0], (np.diff(ties) > 0) | (keys[1:] != keys[:-1])]).cumsum()
    return rows, moments


def moment(value: object, name: str) -> np.generic:
    """One time that a user gives, read as a log's times are."""
    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]")
    column = prepare(as_array([value], name), name)
    readings = [] if column.null_count else _readings(column, None, lambda _: name)
    if len(readings) != 1:
        raise ArgumentError(f"{name} is {value!r}. Write a date as 2024-01-31.")
    return _as_moments(readings[0], column)[0]


def _are_dates(*times: np.ndarray) -> bool:
    return all(values.dtype.kind == "M" for values in times)


def _as_moments(times: np.ndarray, source: pa.Array) -> np.ndarray:
    """`datetime64[us]` for dates and for numbers that plainly are such, and other numbers as is."""
    if times.dtype.kind in "mM":
        return times.astype("M8[us]") if _are_dates(times) else times / np.timedelta64(1, "s")
    middle, (low, high) = float(np.median(times)), _EPOCH_SECONDS
    seems = kind(sample_text(source))
    if seems == "date":  # 20240131, which may go on to the second
        digits = pc.utf8_rpad(pa.array(times.astype(np.int64)).cast(TEXT), 14, "0")
        dates = pc.strptime(digits, "%Y%m%d%H%M%S", "us", error_is_null=True)
        return times if dates.null_count else np.asarray(dates)
    for unit in (1, 10**3, 10**6, 10**9):
        if low * unit < middle < high * unit:
            micro = times.astype(np.result_type(times, np.int64))
            return np.round(micro * (10**6 // unit) if unit < 10**9 else micro // 1000).astype(
                "M8[us]"
            )
    if share(sample_text(source), SERIAL_DAY + r"([.,]\d+)?$") == 1:
        return np.datetime64("1899-12-30", "us") + np.round(times * 86_400).astype("m8[s]")
    return times


def _ascends(users: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> bool:
    users, keys = users[rows], keys[rows]
    return bool(((users[1:] != users[:-1]) | (keys[1:] >= keys[:-1])).all())


def _check_idle(
    column: Times, first: Times, rows: np.ndarray, ordered: np.ndarray, place: _Place
) -> None:
    if (differs := rows != ordered).any():
        both = f"{first.title},{column.title}" if first.role == "main" else column.title
        without = option("time_column", first.title) if first.role == "main" else FILE_ORDER
        raise FormatError(
            f"{place(int(rows[differs.argmax()]))}: the column {column.title!r} may or may not "
            "say when events happened, and their order depends on it. If it does, pass "
            f"{option('time_column', both)}; if not, {without}."
        )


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


def _keys(times: pa.Array, day_first: bool | None, place: _Place) -> list[np.ndarray]:
    """Numbers or dates to sort by, for each way to read the times. A missing time sorts last."""
    if not times.null_count:
        return _readings(times, day_first, place)
    known = np.flatnonzero(np.asarray(times.is_valid()))
    if not len(known):
        return [np.zeros(len(times), np.int64)]
    readings = _readings(times.take(known), day_first, lambda row: place(int(known[row])))
    ranks = np.full((len(readings), len(times)), len(times))
    ranks[:, known] = [np.unique(keys, return_inverse=True)[1] for keys in readings]
    return list(ranks)


def _readings(times: pa.Array, day_first: bool | None, place: _Place) -> list[np.ndarray]:
    if times.type != TEXT:
        values = np.asarray(times)
        return [values if pa.types.is_temporal(times.type) else _in_one_unit(values)]
    for kind in (pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            times[:100].cast(kind)  # A cast that fails is slow, as it goes on to the end.
            values = np.asarray(times.cast(kind))
            return [values if pa.types.is_temporal(kind) else _in_one_unit(values)]
    if (numbers := written_numbers(times)) is not None:
        return [_in_one_unit(numbers)]
    if _all_match(times, _CLOCK):
        raise FormatError(
            f"{place(0)}: {times[0].as_py()!r} is a time of day without a date. Name both "
            f"columns, as in {option('time_column', 'date,time')}, or pass {FILE_ORDER}."
        )
    # Eight digits may be a date, such as 20240131.
    if not _all_match(times[:1], r"^-?(\d{1,7}|\d{9,})(\.\d+)?$"):
        return _date_readings(times, day_first, place)
    numeric = np.asarray(pc.match_substring_regex(times, r"^-?\d+(\.\d+)?$"))
    row = int(numeric.argmin())
    raise FormatError(
        f"{place(row)}: {times[row].as_py()!r} is not a number, as the times before it are. "
        f"Write all times in one way, or pass {FILE_ORDER}."
    )


def _all_match(text: pa.Array, pattern: str) -> bool:
    return all(pc.all(pc.match_substring_regex(t, pattern)).as_py() for t in (text[:100], text))


def written_numbers(text: pa.Array) -> np.ndarray | None:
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


# Dates written as text. pyarrow takes the time of day out of every value. What is left, a day and
# a zone, has few distinct values however long the log is, and Python reads those.


def _date_readings(text: pa.Array, day_first: bool | None, place: _Place) -> list[np.ndarray]:
    """Dates, for each order of day, month and year that makes every value a date."""

    def refuse(row: int, cause: str) -> FormatError:
        return FormatError(f"{place(int(row))}: {text[int(row)].as_py()!r} {cause}")

    clock, valid, index, dates, zones = _take_apart(text)
    orders = _ORDERS if day_first is None else ["dmy" if day_first else "mdy"]
    # Most spellings read the same in every order, and then count once.
    distinct = dict.fromkeys(tuple(_day(date, order) for date in dates) for order in orders)
    days = [np.array(reading)[index] for reading in distinct]
    wrong = [(day == _INVALID) | ~valid for day in days]
    if (hopeless := np.all(wrong, axis=0)).any():
        how = "" if day_first is None else f" with {option('day_first', day_first)}"
        raise refuse(
            hopeless.argmax(),
            f"is not a date{how}. Write times as 2024-01-31 13:45:00 or all as numbers, name "
            f"another time_column (--time-column), or pass {FILE_ORDER}.",
        )
    if all(rows.any() for rows in wrong):
        first, second = sorted(rows.argmax() for rows in wrong[:2])
        raise refuse(
            second,
            f"and {text[int(first)].as_py()!r} put the day and the month in different orders. "
            "Write all dates in one way.",
        )
    if all(isinstance(zone, int) for zone in zones):
        clock -= np.array(zones)[index] * 60_000_000
    elif len(set(zones)) > 1:
        raise refuse(
            np.array([zone != zones[0] for zone in zones])[index].argmax(),
            f"cannot be compared with {text[0].as_py()!r}, as one has no known time zone. "
            "Give every time an offset, such as +01:00, or none.",
        )
    since = (day - datetime.date(1970, 1, 1).toordinal() for day in days if (day != _INVALID).all())
    return [(day * 86_400_000_000 + clock).astype("M8[us]") for day in since]


def _share_of_dates(text: pa.Array) -> float:
    """The part of the values that are dates in some order. Versions like 1.2.10 are not."""
    shaped = r"(?i)^\D{0,20}\d.{3,60}$"
    code = r"^\d\d?\.\d\.\d\d?$|^\d\.\d\d?\.\d\d?$|^\d\d?[ ,;|]+\d\d?[ ,;|]+\d+$|^\d+$|[\[(]\d"
    likely = pc.and_not(*(pc.match_substring_regex(text, pattern) for pattern in (shaped, code)))
    if not pc.any(likely).as_py():
        return 0.0
    _, valid, index, dates, _ = _take_apart(text.filter(likely))
    known = np.array([any(_day(date, order) != _INVALID for order in _ORDERS) for date in dates])
    return float((known[index] & valid).sum() / len(text))


def _take_apart(
    text: pa.Array,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[str, ...], tuple[int | str, ...]]:
    """Each value's time of day, whether that is valid, and its index into the dates and zones."""
    for spelling, usual in _RESPELLINGS.items():
        if share(sample(text), spelling):
            text = pc.replace_substring_regex(text, spelling, usual)
    parts = pc.extract_regex(text, _AROUND_CLOCK)
    before, after = (pc.struct_field(parts, field) for field in ("before", "after"))
    rest = pc.binary_join_element_wise(before, after, pa.scalar("\0", text.type))
    encoded = pc.coalesce(rest, text).dictionary_encode()
    dates, zones = zip(*map(_split_zone, encoded.dictionary.to_pylist()), strict=True)
    return *_time_of_day(parts), np.asarray(encoded.indices), dates, zones


def _time_of_day(parts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    def number(field: str) -> np.ndarray:
        digits = pc.utf8_lpad(pc.struct_field(parts, field).fill_null(""), 1, "0")
        return np.asarray(pc.replace_substring(digits, ",", ".").cast(pa.float64()))

    hour, minute, second = map(number, ("hour", "minute", "second"))
    half = pc.ascii_lower(pc.struct_field(parts, "half").fill_null(""))
    am, pm = (np.asarray(pc.equal(half, letter)) for letter in "ap")
    valid = (hour <= 24) & (minute < 60) & (second < 61)
    hour = np.where(am | pm, hour % 12 + 12 * pm, hour)
    return np.rint((hour * 3600 + minute * 60 + second) * 1e6).astype(np.int64), valid


def _split_zone(text: str) -> tuple[str, int | str]:
    """The date, and the zone as minutes east of UTC, or as its name where that is not known."""
    before, _, after = text.lower().partition("\0")
    match = _ZONE.match(after)
    assert match
    name, sign, hours, minutes = match.groups("")
    if not before.strip() and not sign and name not in _ZONE_HOURS:  # The date follows the time.
        return after, ""
    date = f"{before} {after[match.end() :]}"
    if sign:
        return date, int(f"{sign}1") * (int(hours) * 60 + int(minutes or 0))
    return date, _ZONE_HOURS[name] * 60 if name in _ZONE_HOURS else name


def _day(text: str, order: str) -> int:
    """The day's ordinal. `order` applies only where the text leaves it open."""
    numbers = re.findall(r"\d+", text)
    words = [word for word in re.findall(r"[^\W\d]+", text) if not _FILLER.fullmatch(word)]
    if len(words) == 1 and words[0][:3] in _MONTHS and len(numbers) == 2:
        numbers.insert(1, str(_MONTHS.index(words[0][:3]) + 1))
        order = "dmy"
    elif words:
        return _INVALID
    elif re.fullmatch(r"\s*(19|20)\d\d[-/年]\d\d?月?\s*", text):
        numbers.append("1")
    elif len(numbers) == 1 and len(digits := numbers[0]) == 8:
        numbers = [digits[:4], digits[4:6], digits[6:]]
    elif order == "ymd" and not re.match(r"(\d\d-|\d{4}\D+)\d\d?\D+\d\d?\D", text + " "):
        return _INVALID
    if len(numbers) != 3:
        return _INVALID
    field = dict(zip("ymd" if len(numbers[0]) == 4 else order, numbers, strict=True))
    try:
        year = int(field["y"])
        if len(field["y"]) == 2:
            year += 2000 if year < 69 else 1900  # as POSIX has it
        return datetime.date(year, int(field["m"]), int(field["d"])).toordinal()
    except (ValueError, OverflowError):
        return _INVALID
