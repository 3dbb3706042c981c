"""A column's cells: as an Arrow array, as ids, and on their way through a spreadsheet."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError

TEXT = pa.large_string()

_SAMPLE_ROWS = 200
_MOST_KEYS = 1000
# Beyond these, neighbouring integers share a float.
_EXACT_BELOW = {16: 2**11, 32: 2**24, 64: 2**53}

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NUMERIC = rf"(?:[\pN\s.,:/()%\p{{Sc}}+-]|{_MONTH})"
_CHANGED = "|".join(
    [
        r"[=+\-@#\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}\s\pZ].*",  # formulas and error values
        r".*[\s\pZ]",  # padding, which reading trims
        rf"{_NUMERIC}*\pN(?:{_NUMERIC}|[et]|[ap]m?)*",  # numbers, dates and times
        "true|false",
    ]
)
# An id that looks protected already is protected again, so that reading is the exact inverse.
_AT_RISK = f"(?is)^'*(?:{_CHANGED})$"
_SHOWN_AS_TYPED = r"^(?:0|[1-9][0-9]{0,10})$"


def sample(values: pa.Array) -> pa.Array:
    """Some values from all over a column."""
    if len(values) <= _SAMPLE_ROWS:
        return values
    return values.take(np.sort(np.random.default_rng(0).integers(0, len(values), _SAMPLE_ROWS)))


def share(text: pa.Array, pattern: str) -> float:
    """The part of the values that match."""
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def keys_of(records: Iterable[Mapping[Hashable, object]], label: str) -> list[Hashable]:
    """Each becomes a column as long as all the records, so their number is limited."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) > _MOST_KEYS:
        raise FormatError(
            f"{label} has {len(keys):,} different keys, and the limit is {_MOST_KEYS:,}. Give "
            "every record the same keys, one for each column."
        )
    return keys


def as_array(values: Any, label: str) -> pa.Array:
    """A list, or a column of any library's, as one plain array."""
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise ArgumentTypeError(f"{label} is of type {type(values).__name__}. Pass a list.")
    if getattr(values, "ndim", 1) != 1:
        raise ArgumentError(f"{label} is several columns. Give each a name of its own.")
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    elif str(getattr(values, "dtype", "")).startswith("period["):  # pandas's days or months
        values = values.array.to_timestamp().to_numpy()
    elif hasattr(values, "__dlpack__") and not isinstance(values, pa.Array):
        values = np.asarray(values)
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        if dict in map(type, itertools.islice(values, _SAMPLE_ROWS)):
            keys_of((value for value in values if type(value) is dict), label)
        try:
            values = _converted(values, label)
        except UnicodeEncodeError as error:
            raise FormatError(
                f"{label}: {error.object[:40]!r} holds half a character. Correct or remove it."
            ) from None
    if pa.types.is_string(values.type) or pa.types.is_string_view(values.type):
        values = values.cast(TEXT)  # One chunk of plain strings holds 2 GB at most.
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        return as_array(values.dictionary_decode(), label)
    return values


def _converted(values: Sequence[object], label: str) -> pa.Array:
    # Mixed types and huge integers become text.
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError):
        return pa.array(values, from_pandas=True)
    lists = list | tuple | np.ndarray
    if not any(isinstance(value, lists) for value in values):
        return pa.array([_as_text(value, label) for value in values], TEXT)
    rows = (value if isinstance(value, lists) else [value] for value in values)
    return pa.array([[_as_text(v, label) for v in row] for row in rows], pa.large_list(TEXT))


def _as_text(value: object, label: str) -> str | None:
    if isinstance(value, float | np.floating):
        return as_ids(pa.array([value], from_pandas=True), label)[0].as_py()
    if isinstance(value, list | tuple | set | dict):
        raise FormatError(f"{label} holds a {type(value).__name__}. Ids must be text or integers.")
    return None if value is None or type(value).__name__ in {"NAType", "NaTType"} else str(value)


def as_ids(values: pa.Array, label: str) -> pa.Array:
    """As text. Floats must be whole numbers that they hold exactly."""
    if pa.types.is_floating(values.type):
        # Data frames turn integers into floats as soon as one is missing.
        numbers = values.to_numpy(zero_copy_only=False)
        missing = np.isnan(numbers)
        exact = (abs(numbers) < _EXACT_BELOW[values.type.bit_width]) & (numbers == numbers.round())
        if not (exact | missing).all():
            raise FormatError(
                f"{label} holds floats such as {numbers[(exact | missing).argmin()]}, from which "
                "the ids as typed cannot be recovered. Load the ids as text."
            )
        values = pa.array(np.where(missing, 0, numbers).astype(np.int64), mask=missing)
    elif isinstance(values.type, pa.BaseExtensionType):  # UUIDs
        values = pa.array([_as_text(value, label) for value in values.to_pylist()], TEXT)
    try:
        return values.cast(TEXT)
    except pa.ArrowException:
        raise FormatError(f"{label} holds {values.type}. Ids must be text or integers.") from None


def protect(ids: pa.Array) -> pa.Array:
    """An apostrophe before each id that a spreadsheet would run, round or rewrite."""
    at_risk = pc.and_not(
        pc.match_substring_regex(ids, _AT_RISK), pc.match_substring_regex(ids, _SHOWN_AS_TYPED)
    )
    return pc.if_else(at_risk, pc.utf8_replace_slice(ids, 0, 0, "'"), ids)


def unprotect(cells: pa.Array) -> pa.Array:
    """The ids in a file's cells, without padding, `protect`'s apostrophe, or others' `="007"`."""
    ids = pc.utf8_trim_whitespace(cells)
    if pc.any(pc.starts_with(ids, '="')).as_py():
        ids = pc.replace_substring_regex(ids, '^="([^"]*)"$', r"\1")
    marked = pc.starts_with(cells, "'")
    if not pc.any(marked).as_py():
        return ids
    rest = pc.utf8_replace_slice(cells, 0, 1, "")
    return pc.if_else(pc.and_(marked, pc.match_substring_regex(rest, _AT_RISK)), rest, ids)
