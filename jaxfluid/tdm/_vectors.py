"""`read_vectors`: which part of a file is the vectors, and which their ids."""

import io
import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid._atomic import PathLike
from jaxfluid._files import as_path, head, reading
from jaxfluid.data import tables
from jaxfluid.data.tables import NUMBER, Dialect, Table, Text
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning

_NPY = np.lib.format.MAGIC_PREFIX
_PANDAS_INDEX = "__index_level_0__"
_IDS_OPTION = "--ids or --no-ids (ids=True or False)"
_INTEGER = re.compile(r"-?[0-9]+")
_ID_NAME = re.compile(r"(.*[\W_])?(id|ID|Id)|.*[a-z](Id|ID)")
_ID_WORDS = {"item", "itemid", "word", "token", "key", "name", "sku", "asin", "product", "label"}
_INDEX_NAMES = {"", "index", "unnamed: 0", _PANDAS_INDEX}
_SUMMARIES = {"total", "totals", "grand total", "sum", "average", "mean", "合计", "总计"}
_ID_AND_VALUE = re.compile(r".*[\t ;,]\[?-?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")


def read_vectors(
    path: PathLike,
    *,
    ids: bool | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> tuple[np.ndarray, list[str] | None]:
    """Reads a vector for each item. Options left at None are found from the file.

    A column with a name such as `id` or `word` holds the ids, as does a first column of text. A
    last row that holds the sum or the mean of the others, as its id says, is left out.

    Args:
        path: A `.npy` or Parquet file, or text: CSV, TSV, spaces, or word2vec's text form. It
            may be compressed, or a folder of Parquet.
        ids: Whether the first column holds ids.
        header: Whether a text file's first row names its columns.
        encoding: A text file's encoding, such as "gb18030".

    Returns:
        float32 `[N, E]` vectors, and their N ids as typed, or None if the rows have none.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("vectors.csv").write_text("id,x,y\\n007,0.5,1\\n008,2,-1\\n")
        >>> vectors, ids = jf.tdm.read_vectors("vectors.csv")
        >>> vectors.tolist(), ids
        ([[0.5, 1.0], [2.0, -1.0]], ['007', '008'])
    """
    name, place, items, lines = os.fsdecode(path), as_path(path), None, None
    with reading(place):  # A pipe can be read only once.
        plain_npy = place.is_file() and head(place).startswith(_NPY)
    if plain_npy:  # read straight into the array, which may be large
        with reading(place), place.open("rb") as file:
            vectors = _from_npy(name, file, ids)
    elif isinstance(content := tables.read_file(path), Table):
        vectors, items = _from_table(content, ids)
    elif content.startswith(_NPY):
        vectors = _from_npy(name, io.BytesIO(content), ids)
    else:
        text = Text(name, content, encoding)
        del content  # The text is a copy, and may be large.
        vectors, items, lines = _from_text(text, ids, header)

    def where(row: int) -> str:
        return f"{name}, line {lines[row]}" if lines else f"{name}, row {row + 1}"

    if not vectors.size:
        raise FormatError(f"{name} holds no values. Give a row of numbers for each item.")
    if not (finite := np.isfinite(vectors).all(axis=1)).all():
        raise FormatError(
            f"{where(int(finite.argmin()))}: a value is missing, or is not a finite float32. "
            "Correct or remove the row."
        )
    if items and _ends_in_summary(items, vectors):
        vectors, items = vectors[:-1], items[:-1]
    _check_ids(items or (), where)
    return vectors, items


# Ids


def _names_ids(name: str) -> bool:
    """Whether a column of this name holds ids or row numbers."""
    return name.lower() in _ID_WORDS | _INDEX_NAMES or bool(_ID_NAME.fullmatch(name))


def _holds_ids(cells: Sequence[str], others: np.ndarray, source: str) -> bool:
    """Whether a first column without a telling name holds ids, given the other columns' values."""
    if not others.shape[1]:
        return False
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    if 2 * len(numbers) < len(cells):
        return True
    if not all(map(_INTEGER.fullmatch, numbers)):
        values = np.array([tables.as_float(cell) for cell in numbers])
        if (values != np.floor(values)).any() or len(np.unique(values)) < len(values):
            return False
    elif (others != np.floor(others)).any():
        warnings.warn(
            f"{source}: the first column has no fractions while others do, so it is read as ids. "
            f"Say what it holds with {_IDS_OPTION}.",
            JaxfluidWarning,
            stacklevel=4,
        )
        return True
    elif len(set(cells)) < len(cells):
        return False
    raise FormatError(
        f"{source}: the first column, which starts with {cells[0]!r}, could hold ids or values. "
        f"Say which with {_IDS_OPTION}."
    )


def _ends_in_summary(ids: Sequence[str], vectors: np.ndarray) -> bool:
    """Whether the last row is a spreadsheet's sum or mean of the others, as its id says."""
    if len(ids) < 2 or ids[-1].lower().rstrip(":") not in _SUMMARIES:
        return False
    total = vectors[:-1].sum(axis=0, dtype=np.float64)
    return any(np.allclose(vectors[-1], total / n, 0.01, 0.005) for n in (1, len(ids) - 1))


def _check_ids(ids: Sequence[str], where: Callable[[int], str]) -> None:
    """Raises unless every row has an id of its own."""
    rows: dict[str, int] = {}
    for row, item in enumerate(ids):
        if not item:
            raise FormatError(f"{where(row)}: the id is empty. Fill it in or remove the row.")
        if (first := rows.setdefault(item, row)) != row:
            raise FormatError(
                f"{where(row)}: the id {item[:40]!r} is also at {where(first)}. Keep one row for "
                "each item or, if the column holds values, give --no-ids (ids=False)."
            )


# NumPy's files


def _from_npy(name: str, file: BinaryIO, ids: bool | None) -> np.ndarray:
    if ids:
        raise ArgumentError(f"{name} has no ids: its row i is item i. Leave out --ids.")
    with tables.parsing_npy(name):
        array = np.load(file, allow_pickle=False)
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise FormatError(
            f"{name} holds {array.dtype} of shape {list(array.shape)}. "
            "Save real numbers of shape [items, width]."
        )
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)


# Parquet: a column of lists, or a column for each value


def _from_table(table: Table, ids: bool | None) -> tuple[np.ndarray, list[str] | None]:
    """The vectors, with NaN for a missing value, and the ids if there are any."""
    source = table.name
    columns: dict[str, pa.ChunkedArray] = {n: table.fetch(i) for i, n in enumerate(table.names)}
    if not any(map(len, columns.values())):
        raise FormatError(f"{source} has no rows. Give a row for each item.")
    if len(columns) < len(table.names):
        raise FormatError(f"{source} has two columns of one name. Rename one of them.")
    index = columns.pop(_PANDAS_INDEX, None)
    lists = [name for name, column in columns.items() if tables.is_list(column.type)]
    named = [name for name in columns if _names_ids(name) and name not in lists]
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
            first = columns[table.names[0]]
            if ids or _holds_ids(_id_list(first, source), vectors[:, 1:], source):
                index, vectors = first, vectors[:, 1:]
    if ids and index is None:
        raise FormatError(f"{source} has no column of ids. Add one, or leave out --ids.")
    return vectors, None if index is None or ids is False else _id_list(index, source)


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
        raise FormatError(f"{source}: {name!r} holds {column.type}, not numbers. Cast or drop it.")
    return column.cast(pa.float32(), safe=False).to_numpy()


def _id_list(column: pa.ChunkedArray, source: str) -> list[str]:
    try:
        return column.cast(tables.TEXT).fill_null("").to_pylist()
    except pa.ArrowException:
        raise FormatError(f"{source}: the ids are {column.type}. Save them as text.") from None


# Text: a line for each item, with or without a header and a column of ids


def _from_text(
    text: Text, ids: bool | None, header: bool | None
) -> tuple[np.ndarray, list[str] | None, Sequence[int]]:
    """The vectors, the ids if there are any, and each row's line number."""
    dialect = tables.sniff(text, lambda cells: _names_ids(cells[0]), header=header, numeric=True)
    id_column = None if ids is False else _id_column(text.name, dialect)
    numbers = tables.Numbers(text, dialect, id_column or 0)
    labels, lines = numbers.labels, numbers.lines
    if ids is None and (id_column is not None or dialect.count is not None):
        ids = True
    if ids is None:
        if all(map(_ID_AND_VALUE.fullmatch, labels)):
            raise FormatError(
                f"{text.name}, line {lines[0]}: {labels[0][:40]!r} looks like an id and a value. "
                "Use one separator throughout or, if it is an id, give --ids (ids=True)."
            )
        ids = _holds_ids(labels, numbers.values, text.name)
    if not ids:
        return numbers.matrix(with_labels=True), None, lines
    items = tables.unprotect(pa.array(labels, tables.TEXT)).to_pylist()
    return numbers.matrix(with_labels=False), items, lines


def _id_column(source: str, dialect: Dialect) -> int | None:
    """The column that a header names as the ids, if its names line up with the columns."""
    names, width = dialect.first, dialect.width
    if not dialect.header or len(names) < width or any(names[width:]):
        return None
    found = [at for at, name in enumerate(names[:width]) if _names_ids(name) and (name or not at)]
    if len(found) > 1:
        raise FormatError(
            f"{source}, line {dialect.skip + 1}: both {names[found[0]]!r} and {names[found[1]]!r} "
            "seem to hold ids or row numbers. Remove one of the two columns."
        )
    return found[0] if found else None
