"""Vectors in Parquet: a column of lists, or a column for each value."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxfluid.errors import FormatError
from jaxfluid.tdm.vectors._ids import holds_ids, names_ids

_PANDAS_INDEX = "__index_level_0__"


def read_parquet(path: Path, ids: bool | None) -> tuple[np.ndarray, list[str] | None]:
    """The vectors, with NaN for a missing value, and the ids if there are any."""
    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read()
    except (pa.ArrowException, OSError) as error:
        raise FormatError(f"{path} is not a whole Parquet file ({error}). Save it again.") from None
    if not table.num_rows:
        raise FormatError(f"{path} has no rows. Give a row for each item.")
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if len(columns) < table.num_columns:
        raise FormatError(f"{path} has two columns of one name. Rename one of them.")
    index = columns.pop(_PANDAS_INDEX, None)
    lists = [name for name, column in columns.items() if _is_list(column.type)]
    named = [name for name in columns if names_ids(name) and name not in lists]
    other = [n for n, c in columns.items() if n not in lists and (lists or not _is_number(c.type))]
    candidates = named or other
    if len(lists) > 1 or len(candidates) > 1 or len(columns) == len(candidates):
        raise FormatError(
            f"{path}: cannot tell the id and the vector from the columns {list(columns)[:8]}. "
            "Keep one column of ids, and either one of lists or one for each value."
        )
    if candidates and (lists or ids is not False):
        index = columns.pop(candidates[0])

    if lists:
        vectors = _stacked(columns[lists[0]], lists[0], path)
    else:
        vectors = np.stack([_floats(column, name, path) for name, column in columns.items()], 1)
        if index is None and ids is not False:
            first = table.column(0)
            if ids or holds_ids(_text(first, path), vectors[:, 1:], str(path)):
                index, vectors = first, vectors[:, 1:]
    if ids and index is None:
        raise FormatError(f"{path} has no column of ids. Add one, or leave out --ids.")
    return vectors, None if index is None or ids is False else _text(index, path)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _stacked(column: pa.ChunkedArray, name: str, path: Path) -> np.ndarray:
    widths = pc.list_value_length(column).fill_null(0).to_numpy()
    if row := (widths != widths[0]).argmax():
        raise FormatError(
            f"{path}, row {row + 1}: {name!r} has {widths[row]} values, but row 1 has "
            f"{widths[0]}. Give every item one width."
        )
    return _floats(pc.list_flatten(column), name, path).reshape(len(widths), widths[0])


def _floats(column: pa.ChunkedArray, name: str, path: Path) -> np.ndarray:
    if not _is_number(column.type):
        raise FormatError(f"{path}: {name!r} holds {column.type}, not numbers. Convert or drop it.")
    return column.cast(pa.float32(), safe=False).to_numpy()


def _text(column: pa.ChunkedArray, path: Path) -> list[str]:
    try:
        return column.cast(pa.large_string()).fill_null("").to_pylist()
    except pa.ArrowException:
        raise FormatError(f"{path}: the ids are {column.type}. Save them as text.") from None
