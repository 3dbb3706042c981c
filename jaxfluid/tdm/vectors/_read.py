"""`read_vectors`: any file of vectors becomes an array and a list of ids."""

import io
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from jaxfluid import _atomic
from jaxfluid._files import as_path, reading
from jaxfluid.data.tables import as_utf8, is_parquet, lines, parsing_npy, read_parts, unprotect
from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.tdm.vectors._ids import check_ids, ends_in_summary
from jaxfluid.tdm.vectors._parquet import read_parquet
from jaxfluid.tdm.vectors._text import read_table

_NPY = np.lib.format.MAGIC_PREFIX


def read_vectors(
    path: _atomic.PathLike,
    *,
    ids: bool | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> tuple[np.ndarray, list[str] | None]:
    """Reads a row for each item. Options left at None are found from the file.

    Args:
        path: A `.npy` or Parquet file, or text: CSV, TSV, spaces, or word2vec's text form. It
            may be compressed, or a folder of Parquet.
        ids: Whether the first column holds ids.
        header: Whether a text file's first row names its columns.
        encoding: A text file's encoding, such as "gb18030".

    Returns:
        float32 `[N, E]` vectors, and their N ids as typed, or None if the rows have none.
    """
    name, place, numbers = os.fsdecode(path), as_path(path), None
    if _is_npy_file(place):  # read straight into the array, which may be large
        with reading(place), place.open("rb") as file:
            vectors, items = _read_npy(file, name, ids), None
    elif all(map(is_parquet, (parts := read_parts(path)).values())):
        vectors, items = read_parquet(parts, name, ids)
    elif (data := parts.popitem()[1]).startswith(_NPY):
        vectors, items = _read_npy(io.BytesIO(data), name, ids), None
    else:
        data = as_utf8(name, data, encoding)
        vectors, items, numbers = read_table(lines(data), name, ids, header)
        items = items and unprotect(pa.array(items, pa.large_string())).to_pylist()

    def where(row: int) -> str:
        return f"{name}, line {numbers[row]}" if numbers else f"{name}, row {row + 1}"

    if not vectors.size:
        raise FormatError(f"{name} holds no values. Give a row of numbers for each item.")
    if not (finite := np.isfinite(vectors).all(axis=1)).all():
        raise FormatError(
            f"{where(int(finite.argmin()))}: a value is missing, or is not a finite float32. "
            "Correct or remove the row."
        )
    if items and ends_in_summary(items, vectors):
        vectors, items = vectors[:-1], items[:-1]
    check_ids(items or (), where)
    return vectors, items


def _is_npy_file(path: Path) -> bool:
    with reading(path):
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            return file.read(len(_NPY)) == _NPY


def _read_npy(file: BinaryIO, name: str, ids: bool | None) -> np.ndarray:
    if ids:
        raise ArgumentError(f"{name} has no ids: its row i is item i. Leave out --ids.")
    with parsing_npy(name):
        array = np.load(file, allow_pickle=False)
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise FormatError(
            f"{name} holds {array.dtype} of shape {list(array.shape)}. "
            "Save real numbers of shape [items, width]."
        )
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)
