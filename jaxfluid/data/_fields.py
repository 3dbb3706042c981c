"""The parser for lines of tab-separated fields, each a list of space-separated numbers."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid._checks import optional_number
from jaxfluid._repr import counted, field_keywords
from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError

_DTYPES = ("float32", "float64", "int32", "int64")


@dataclass(frozen=True)
class Field:
    """One tab-separated field of a line.

    Args:
        name: What error messages call it.
        width: How many numbers it holds; a batch is `[rows, width]`. None is a single number,
            and a batch is `[rows]`.
        dtype: "float32", "float64", "int32" or "int64".
        low: The smallest value allowed.
        high: The largest value allowed, so `n - 1` for the ids of `n` items.
        optional: The data may leave this field out, on every line or on none. Only the last
            field can be optional.
    """

    name: str
    width: int | None = None
    dtype: str = "float32"
    low: float | None = None
    high: float | None = None
    optional: bool = False

    def __post_init__(self) -> None:
        optional_number(f"The width of field {self.name!r}", self.width)
        with contextlib.suppress(TypeError):
            object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        if self.dtype not in _DTYPES:
            raise ArgumentError(
                f"Field {self.name!r} has dtype {self.dtype!r}. Use one of {', '.join(_DTYPES)}."
            )
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ArgumentError(
                f"Field {self.name!r} has low={self.low} above high={self.high}. Swap them."
            )

    def __repr__(self) -> str:
        return f"Field({', '.join([repr(self.name), *field_keywords(self, 'name')])})"


class Fields:
    """A `Dataset` parser for tab-separated fields of space-separated numbers.

    A batch is a tuple with one array per field. Spaces and commas at either end of a field are
    ignored. The work is done by pyarrow, outside the interpreter lock.

    Args:
        *fields: A `Field` for each column, in order.

    Example:
        >>> from jaxfluid.trainer import Field, Fields
        >>> parser = Fields(Field("query", 2), Field("item", dtype="int32", low=0, high=12))
        >>> parser.parse([b"0.5 -1\\t7"])
        (array([[ 0.5, -1. ]], dtype=float32), array([7], dtype=int32))
    """

    def __init__(self, *fields: Field) -> None:
        if not fields or not all(isinstance(field, Field) for field in fields):
            raise ArgumentTypeError(
                f"Fields got {fields!r}. Pass one Field per column: Fields(Field(...), Field(...))."
            )
        for field in fields[:-1] or fields:
            if field.optional:
                raise ArgumentError(
                    f"Field {field.name!r} is optional, but only the last of several fields can be."
                )
        self.fields = fields

    def __repr__(self) -> str:
        return f"Fields({', '.join(map(repr, self.fields))})"

    def parse(self, lines: Sequence[bytes]) -> tuple[np.ndarray, ...]:
        """An array `[len(lines)]` or `[len(lines), width]` per field. No line may be blank."""
        # Left unvalidated: bytes that are not text fail later, as numbers.
        text = pa.array(lines, pa.large_binary()).view(pa.large_string())
        rows = pc.split_pattern(pc.ascii_rtrim(text, " \t\r\n,"), "\t")
        count = self._count(pc.list_value_length(rows).to_numpy())
        return tuple(
            _column(field, pc.list_element(rows, i)) for i, field in enumerate(self.fields[:count])
        )

    def _count(self, counts: np.ndarray) -> int:
        expected = len(self.fields)
        if self.fields[-1].optional and counts[0] == expected - 1:
            expected -= 1
        wrong = counts[counts != expected]
        if wrong.size:
            layout = ", then a tab, then ".join(map(_describe, self.fields))
            raise FormatError(
                f"found {counted(wrong[0], 'tab-separated field')}, expected {expected}. "
                f"Write {layout}."
            )
        return expected


def _column(field: Field, cells: pa.Array) -> np.ndarray:
    cells = pc.ascii_trim(cells, " ,")
    width = field.width or 1
    words = pc.ascii_split_whitespace(cells)
    values = _numbers(field, words.flatten())
    widths = pc.list_value_length(words).to_numpy()
    wrong = widths[widths != width]
    if wrong.size:
        raise FormatError(
            f"{field.name} has {counted(wrong[0], 'number')}, expected {width}. "
            f"Correct the line, or the width given for {field.name}."
        )
    _check_range(field, values)
    return values.astype(field.dtype).reshape((-1, width) if field.width else -1)


def _numbers(field: Field, words: pa.Array) -> np.ndarray:
    whole = field.dtype.startswith("int")
    if whole:
        # Read wide, so that an id too large for its dtype is reported rather than wrapped.
        with contextlib.suppress(pa.ArrowInvalid, UnicodeDecodeError):
            return words.cast(pa.int64()).to_numpy()
    kind = pa.float64() if whole else pa.type_for_alias(field.dtype)
    try:
        values = words.cast(kind).to_numpy()
    except (pa.ArrowInvalid, UnicodeDecodeError):
        word = _shown(_first_unreadable(words, kind))
        if not word:
            raise FormatError(f"{field.name} is empty. Write {_describe(field)}.") from None
        raise FormatError(
            f"{field.name} holds {word!r}, which is not a {'whole ' * whole}number. "
            f"Write plain numbers such as {'12' if whole else '-0.5'}, separated by spaces."
        ) from None
    finite = np.isfinite(values)
    if not finite.all():
        raise FormatError(
            f"{field.name} holds {_shown(words[int(finite.argmin())])!r}, which is not a finite "
            f"{field.dtype} number. Correct or remove the line."
        )
    return _whole_numbers(field, words) if whole else values


def _whole_numbers(field: Field, words: pa.Array) -> np.ndarray:
    """The slow way, for ids written as "7.0" or "7e+00", as pandas and np.savetxt may do."""
    numbers = []
    for word in words.to_pylist():
        number = Decimal(word)
        if number != number.to_integral_value() or not -(2**63) <= number < 2**63:
            raise FormatError(
                f"{field.name} holds {word!r}, which is not a whole number of up to 64 bits. "
                "Correct or remove the line."
            )
        numbers.append(int(number))
    return np.array(numbers, np.int64)


def _first_unreadable(words: pa.Array, kind: pa.DataType) -> pa.Scalar:
    """Bisects, because pyarrow's error does not say which word failed."""
    while len(words) > 1:
        half = len(words) // 2
        try:
            words[:half].cast(kind)
            words = words[half:]
        except (pa.ArrowInvalid, UnicodeDecodeError):
            words = words[:half]
    return words[0]


def _check_range(field: Field, values: np.ndarray) -> None:
    low, high = (-np.inf, np.inf)
    if field.dtype.startswith("int"):
        low, high = np.iinfo(field.dtype).min, np.iinfo(field.dtype).max
    low = low if field.low is None else max(low, field.low)
    high = high if field.high is None else min(high, field.high)
    if values.min() < low or values.max() > high:
        value = values[(values < low) | (values > high)][0]
        raise FormatError(
            f"{field.name} {value!s} is outside {low}..{high}. Correct or remove the line."
        )


def _shown(word: pa.Scalar) -> str:
    text = word.as_buffer().to_pybytes().decode(errors="replace")
    return text if len(text) <= 40 else text[:40] + "..."


def _describe(field: Field) -> str:
    return f"{field.name} ({counted(field.width or 1, 'number')}{', optional' * field.optional})"
