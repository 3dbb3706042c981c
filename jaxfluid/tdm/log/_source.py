"""What the readers share: the caller's options, a table, and events before they are sorted."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables import unprotect
from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError

Column = str | int
Layout = Literal["events", "histories"]
Role = Literal["main", "finer", "rival", "extra", "doubtful"]
TEXT = pa.large_string()
FILE_ORDER = "time_column=False (--file-order)"

_SAMPLE_ROWS = 200
_MOST_KEYS = 1000
# Beyond these, neighbouring integers share a float.
_EXACT_BELOW = {16: 2**11, 32: 2**24, 64: 2**53}


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `read_log`."""

    user_column: Column | None
    item_column: Column | None
    time_column: Column | Literal[False] | None
    day_first: bool | None
    layout: Layout | None
    header: bool | None
    delimiter: str | None
    encoding: str | None
    na_values: Sequence[str] | None

    @property
    def names_columns(self) -> bool:
        return bool(self.user_column or self.item_column or self.time_column)


class Table:
    """Columns that are fetched only when they are needed, so the others may hold anything.

    Attributes:
        name: The source, for messages.
        names: The columns' names. Without a `header`, the first row, which only describes them.
        fetch: A column as the source has it, by position.
        where: A row's place in the source, such as "line 7". May be slow.
        typed: False if the cells are text from a file, which may be padded.
    """

    def __init__(
        self,
        name: str,
        names: Sequence[str],
        fetch: Callable[[int], Any],
        where: Callable[[int], str] = "row {} (from 0)".format,
        *,
        header: bool = True,
        typed: bool = True,
    ) -> None:
        self.name, self.names, self.fetch, self.where = name, names, functools.cache(fetch), where
        self.header, self.typed = header, typed
        self._columns: dict[int, pa.Array] = {}
        self._ids: dict[int, pa.Array] = {}

    def column(self, index: int) -> pa.Array:
        if index not in self._columns:
            self._columns[index] = as_array(self.fetch(index), self.label(index))
        return self._columns[index]

    def ids(self, index: int) -> pa.Array:
        if index not in self._ids:
            ids = as_ids(self.column(index), self.label(index))
            self._ids[index] = ids if self.typed else unprotect(ids)
        return self._ids[index]

    def title(self, index: int) -> Column:
        """What an option calls the column."""
        return self.names[index] if self.header and self.names[index] else index + 1

    def label(self, index: int) -> str:
        return f"{self.name}, column {self.title(index)!r}"

    def listing(self) -> str:
        return ", ".join(f"{i} ({name[:40]!r})" for i, name in enumerate(self.names[:20], 1))


@dataclasses.dataclass(frozen=True)
class Times:
    """A column that bears on the order of events.

    Attributes:
        title: What an option calls it.
        values: Numbers or text, null where the time is missing.
        role: A "main" column comes first, and rows need a value in it. A "finer" one breaks ties.
            So do a "rival" and an "extra" one if they agree with the order so far; a rival that
            does not is an error. A "doubtful" one is an error if breaking ties by it matters.
    """

    title: Column
    values: pa.Array
    role: Role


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

    def place(self, row: int) -> str:
        return f"{self.name}, {self.where(row)}"


def option(name: str, value: object) -> str:
    """An option as Python and the command line spell it."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"{name}={value} (--{'' if value else 'no-'}{flag})"
    return f"{name}={value!r} (--{flag} {value})"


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


def keys_of(records: Iterable[Mapping[Any, Any]], label: str) -> list[Any]:
    """Each becomes a column as long as all the records, so their number is limited."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) > _MOST_KEYS:
        raise FormatError(
            f"{label} has {len(keys):,} different keys, and the limit is {_MOST_KEYS:,}. Give "
            "every record the same keys, such as user, item and time."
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


def _converted(values: Sequence[Any], label: str) -> pa.Array:
    # Mixed types and huge integers become text.
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError):
        return pa.array(values, from_pandas=True)
    lists = list | tuple | np.ndarray
    if not any(isinstance(value, lists) for value in values):
        return pa.array([_as_text(value, label) for value in values], TEXT)
    rows = (value if isinstance(value, lists) else [value] for value in values)
    return pa.array([[_as_text(v, label) for v in row] for row in rows], pa.large_list(TEXT))


def _as_text(value: Any, label: str) -> str | None:
    if isinstance(value, float | np.floating):
        return as_ids(pa.array([value], from_pandas=True), label)[0].as_py()
    if isinstance(value, list | tuple | set | dict):
        raise FormatError(f"{label} holds a {type(value).__name__}. Ids must be text or integers.")
    return None if value is None or type(value).__name__ in {"NAType", "NaTType"} else str(value)


def as_ids(values: pa.Array, label: str) -> pa.Array:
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
