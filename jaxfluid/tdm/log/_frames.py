"""Reads data frames, dicts of columns, and histories that are already in memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError
from jaxfluid.tdm.log import _columns
from jaxfluid.tdm.log._source import Events, Options, option

_NAME = "The log"
_TEXT = pa.large_string()
# Beyond these, neighbouring integers share a float.
_EXACT_BELOW = {16: 2**11, 32: 2**24, 64: 2**53}


def read(source: Any, options: Options) -> Events:
    if isinstance(source, pa.Table | pa.RecordBatch):
        return from_columns(_NAME, source.column_names, source.column, options)
    if isinstance(source, Mapping):
        if not _holds_columns(source, options):
            return _from_histories(list(source), list(source.values()))
        return _from_keys(source, list(source), options)
    if all(hasattr(source, name) for name in ("__len__", "__getitem__", "columns")):
        return _from_keys(source, list(source.columns), options)
    if isinstance(source, list | tuple):
        return _from_rows(source, options)
    raise ArgumentTypeError(
        "A log is a path, a data frame, a dict of columns, a dict of each user's items or a list "
        f"of histories, not {type(source).__name__}."
    )


def from_columns(
    name: str, names: Sequence[str], column: Callable[[int], Any], options: Options
) -> Events:
    """Asks `column` only for those that it needs, so the others may hold anything."""
    chosen = _columns.choose(name, names, options)
    labels = [f"{name}, column {names[i]!r}" for i in chosen]
    columns = [_array(column(i), label) for i, label in zip(chosen, labels, strict=True)]
    if len(set(map(len, columns))) > 1:
        sizes = ", ".join(f"{names[i]!r} {len(c)}" for i, c in zip(chosen, columns, strict=True))
        raise ArgumentError(f"{name} has columns of different lengths ({sizes}). Make them equal.")
    users, items, *times = columns
    if pa.types.is_nested(items.type) and hasattr(items, "value_lengths") and not times:
        users, items = users.take(pc.list_parent_indices(items)), items.flatten()
    users, items = _ids(users, labels[0]), _ids(items, labels[1])
    return Events(name, users, items, times, lambda row: f"row {row} (from 0)")


def _from_keys(frame: Any, keys: list[Any], options: Options) -> Events:
    for asked in (options.user_column, options.item_column, options.time_column):
        if type(asked) is int and asked in keys and keys.index(asked) != asked - 1:
            raise ArgumentError(
                f"The log's columns are named by numbers, so {asked} could be a name or a "
                f"position. Give names as text, as in user_column={str(keys[0])!r}."
            )
    return from_columns(_NAME, list(map(str, keys)), lambda i: frame[keys[i]], options)


def _holds_columns(source: Mapping[Any, Any], options: Options) -> bool:
    if options.layout is not None:
        return options.layout == "events"
    if options.names_columns:
        return True
    if len(source) > 100:
        return False
    if _columns.roles_named(list(map(str, source)), options):
        return True
    sizes = {len(value) if hasattr(value, "__len__") else 0 for value in source.values()}
    # Far longer than wide, and rectangular: `choose` will ask which it is.
    return len(sizes) == 1 and sizes.pop() > 10 * len(source)


def _from_rows(rows: Sequence[Any], options: Options) -> Events:
    if rows and all(isinstance(row, Mapping) for row in rows):
        keys = list(dict.fromkeys(key for row in rows for key in row))
        return from_columns(
            _NAME, list(map(str, keys)), lambda i: [row.get(keys[i]) for row in rows], options
        )
    widths = {len(row) if isinstance(row, list | tuple) else 0 for row in rows}
    regular = len(widths) == 1 and 0 not in widths
    records = regular and isinstance(rows[0], tuple) and len(rows[0]) <= 5
    if options.layout == "histories" or not (options.layout or options.names_columns or records):
        return _from_histories(list(range(len(rows))), rows)
    if not regular:
        raise ArgumentError("The log's rows differ in length, so they are not events in columns.")
    names = getattr(rows[0], "_fields", None) or [""] * len(rows[0])
    return from_columns(_NAME, names, lambda i: [row[i] for row in rows], options)


def _from_histories(users: list[Any], histories: Sequence[Any]) -> Events:
    items: list[Any] = []
    lengths = []
    for user, history in zip(users, histories, strict=True):
        if isinstance(history, str | bytes | set | Mapping) or not isinstance(history, Iterable):
            raise ArgumentTypeError(
                f"The history of user {user!r} is of type {type(history).__name__}. Pass a list of "
                f"items, oldest first, or {option('layout', 'events')} for a dict of columns."
            )
        before = len(items)
        items.extend(history.tolist() if hasattr(history, "tolist") else history)
        lengths.append(len(items) - before)
    owners = np.repeat(np.arange(len(users)), lengths)
    user_ids, item_ids = (_ids(_array(values, _NAME), _NAME) for values in (users, items))
    return Events(
        _NAME, user_ids.take(owners), item_ids, [], lambda row: f"user {users[owners[row]]!r}"
    )


def _array(values: Any, label: str) -> pa.Array:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise ArgumentTypeError(f"{label} is of type {type(values).__name__}. Pass a list.")
    if getattr(values, "ndim", 1) != 1:
        raise ArgumentError(f"{label} is several columns. Give each a name of its own.")
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):  # Mixed types, or huge integers.
            values = pa.array([_as_text(value, label) for value in values], _TEXT)
    if isinstance(values, pa.ChunkedArray):
        if pa.types.is_string(values.type):
            values = values.cast(_TEXT)  # One chunk of plain strings holds 2 GB at most.
        values = values.combine_chunks()
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _as_text(value: Any, label: str) -> str | None:
    if isinstance(value, float | np.floating):
        return _ids(pa.array([value], from_pandas=True), label)[0].as_py()
    return None if value is None or type(value).__name__ in {"NAType", "NaTType"} else str(value)


def _ids(values: pa.Array, label: str) -> pa.Array:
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
        values = pa.array([_as_text(value, label) for value in values.to_pylist()], _TEXT)
    try:
        return values.cast(_TEXT)
    except pa.ArrowException:
        raise FormatError(f"{label} holds {values.type}. Ids must be text or integers.") from None
