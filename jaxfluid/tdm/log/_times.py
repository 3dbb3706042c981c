"""Puts each user's events in time order. Only the order matters, so units need not be known."""

import contextlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid._spreadsheet import unprotect
from jaxfluid.errors import FormatError
from jaxfluid.tdm.log import _dates
from jaxfluid.tdm.log._source import FILE_ORDER, option

_TEXT = pa.large_string()
_MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "-"], _TEXT)
_EPOCH_SECONDS = (3e8, 4.2e9)  # from 1979 to 2103


def prepare(name: str, columns: list[pa.Array]) -> pa.Array:
    """One column of numbers or text, null where the time is missing."""
    if len(columns) == 2:
        date, time = (prepare(name, [column.cast(_TEXT)]) for column in columns)
        if not pc.all(pc.match_substring_regex(time, r"^\d\d?:\d\d"), min_count=0).as_py():
            raise FormatError(
                f"{name} has a date column, and a time column that is not a time of day. "
                f"Choose one, as in {option('time_column', 'time')}."
            )
        joined = pc.binary_join_element_wise(date, time, pa.scalar(" ", _TEXT))
        return pc.coalesce(joined, date)
    (values,) = columns
    kind = values.type
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return values.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    if pa.types.is_integer(kind):
        return values
    if pa.types.is_floating(kind):
        return pc.if_else(pc.is_nan(values), None, values)
    try:
        text = unprotect(values.cast(_TEXT))
    except pa.ArrowException:
        raise FormatError(
            f"{name} has times of type {kind}. Use numbers or dates, or pass {FILE_ORDER}."
        ) from None
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _MISSING), None, text)


def order(
    users: np.ndarray, times: pa.Array | None, day_first: bool | None, place: Callable[[int], str]
) -> np.ndarray:
    """Row numbers, by user, then time, then position."""
    grouped = np.sort(users.astype(np.int64) << 32 | np.arange(len(users))) & 0xFFFFFFFF
    if times is None:
        return grouped
    owners = users[grouped].astype(np.int64)
    first, *others = (
        grouped[_sort_groups(owners, keys[grouped])] for keys in _readings(times, day_first, place)
    )
    for other in others:
        if (differs := first != other).any():
            row = int(first[differs.argmax()])
            raise FormatError(
                f"{place(row)}: the dates, such as {times[row].as_py()!r}, do not show whether the "
                "day or the month comes first, and the order of events depends on it. Pass "
                f"{option('day_first', True)} or {option('day_first', False)}. "
                "A year that comes first needs four digits."
            )
    return first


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
    if times.type != _TEXT:
        return [_in_one_unit(np.asarray(times))]
    for kind in (pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            times[:100].cast(kind)  # A cast that fails is slow, as it goes on to the end.
            values = np.asarray(times.cast(kind))
            return [values.view(np.int64) if pa.types.is_temporal(kind) else _in_one_unit(values)]
    if (numbers := _written_numbers(times)) is not None:
        return [_in_one_unit(numbers)]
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
