"""Reads dates written as text.

pyarrow takes the time of day out of every value. What is left, a day and a zone, has few distinct
values however long the log is, and Python reads those.
"""

import datetime
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.errors import FormatError
from jaxfluid.tdm.log._source import FILE_ORDER, option, sample, share

_CLOCK = (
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


def readings(
    text: pa.Array, day_first: bool | None, place: Callable[[int], str]
) -> list[np.ndarray]:
    """Microseconds, for each order of day, month and year that makes every value a date."""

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
    return [day * 86_400_000_000 + clock for day in days if (day != _INVALID).all()]


def share_of_dates(text: pa.Array) -> float:
    """The part of the values that are dates in some order. Versions like 1.2.10 are not."""
    shaped = r"(?i)^\D{0,20}\d.{3,60}$"
    code = r"^\d\d?\.\d\.\d\d?$|^\d\.\d\d?\.\d\d?$|^\d\d?[ ,;|]+\d\d?[ ,;|]+\d+$|^\d+$|[\[(]\d"
    likely = pc.and_not(*(pc.match_substring_regex(text, pattern) for pattern in (shaped, code)))
    if not pc.any(likely).as_py():
        return 0.0
    _, valid, index, dates, _ = _take_apart(text.filter(likely))
    known = np.array([any(_day(date, order) != _INVALID for order in _ORDERS) for date in dates])
    return float((known[index] & valid).sum() / len(text))


def months(names: pa.Array) -> pa.Array:
    """The numbers of months that are given by name, and null for any other text."""
    starts = pc.utf8_slice_codeunits(pc.utf8_lower(names), 0, 3)
    return pc.index_in(starts, pa.array(_MONTHS, names.type))


def _take_apart(
    text: pa.Array,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[str, ...], tuple[int | str, ...]]:
    """Each value's time of day, whether that is valid, and its index into the dates and zones."""
    for spelling, usual in _RESPELLINGS.items():
        if share(sample(text), spelling):
            text = pc.replace_substring_regex(text, spelling, usual)
    parts = pc.extract_regex(text, _CLOCK)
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
