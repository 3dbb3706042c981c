"""Vectors in Parquet: a column of lists, or a column for each value."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables import Parquet
from jaxfluid.errors import FormatError
from jaxfluid.tdm.vectors._ids import holds_ids, names_ids

_PANDAS_INDEX = "__index_level_0__"


def read_parquet(
    parts: dict[str, bytes], source: str, ids: bool | None
) -> tuple[np.ndarray, list[str] | None]:
    """The vectors, with NaN for a missing value, and the ids if there are any."""
    parquet = Parquet(source, parts)
    table = pa.table(parquet.read(parquet.names), parquet.names)
    if not table.num_rows:
        raise FormatError(f"{source} has no rows. Give a row for each item.")
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if len(columns) < table.num_columns:
        raise FormatError(f"{source} has two columns of one name. Rename one of them.")
    index = columns.pop(_PANDAS_INDEX, None)
    lists = [name for name, column in columns.items() if _is_list(column.type)]
    named = [name for name in columns if names_ids(name) and name not in lists]
    other = [n for n, c in columns.items() if n not in lists and (lists or not _is_number(c.type))]
    candidates = named or other
    if len(lists) > 1 or len(candidates) > 1 or len(columns) == len(candidates):
        raise FormatError(
            f"{source}: cannot tell the id and the vector from the columns {list(columns)[:8]}. "
            "Keep one column of ids, and either one of lists or one for each value."
        )
    if candidates and (lists or ids is not False):
        index = columns.pop(candidates[0])

    if lists:
        vectors = _stacked(columns[lists[0]], lists[0], source)
    else:
        vectors = np.stack([_floats(column, name, source) for name, column in columns.items()], 1)
        if index is None and ids is not False:
            first = table.column(0)
            if ids or holds_ids(_text(first, source), vectors[:, 1:], source):
                index, vectors = first, vectors[:, 1:]
    if ids and index is None:
        raise FormatError(f"{source} has no column of ids. Add one, or leave out --ids.")
    return vectors, None if index is None or ids is False else _text(index, source)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _stacked(column: pa.ChunkedArray, name: str, source: str) -> np.ndarray:
    widths = pc.list_value_length(column).fill_null(0).to_numpy()
    if row := (widths != widths[0]).argmax():
        raise FormatError(
            f"{source}, row {row + 1}: {name!r} has {widths[row]} values, but row 1 has "
            f"{widths[0]}. Give every item one width."
        )
    return _floats(pc.list_flatten(column), name, source).reshape(len(widths), widths[0])


def _floats(column: pa.ChunkedArray, name: str, source: str) -> np.ndarray:
    if not _is_number(column.type):
        raise FormatError(
            f"{source}: {name!r} holds {column.type}, not numbers. Convert or drop it."
        )
    return column.cast(pa.float32(), safe=False).to_numpy()


def _text(column: pa.ChunkedArray, source: str) -> list[str]:
    try:
        return column.cast(pa.large_string()).fill_null("").to_pylist()
    except pa.ArrowException:
        raise FormatError(f"{source}: the ids are {column.type}. Save them as text.") from None
