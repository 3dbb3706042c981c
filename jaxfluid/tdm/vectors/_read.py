"""`read_vectors`: any file of vectors becomes an array and a list of ids."""

import io
import os
from pathlib import Path

import numpy as np
import pyarrow as pa

from jaxfluid import atomic
from jaxfluid.errors import ArgumentError, FormatError, NotFoundError, StorageError
from jaxfluid.tdm._decoding import as_utf8, decompress
from jaxfluid.tdm._spreadsheet import unprotect
from jaxfluid.tdm._tree_files import read_array
from jaxfluid.tdm.vectors._ids import check_ids
from jaxfluid.tdm.vectors._parquet import read_parquet
from jaxfluid.tdm.vectors._text import read_table


def read_vectors(
    path: atomic.PathLike,
    *,
    ids: bool | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> tuple[np.ndarray, list[str] | None]:
    """Reads a row for each item. Options left at None are found from the file.

    Args:
        path: A `.npy` or Parquet file, or text: CSV, TSV, spaces, or word2vec's text form.
        ids: Whether the first column holds ids.
        header: Whether a text file's first row names its columns.
        encoding: A text file's encoding, such as "gb18030".

    Returns:
        float32 `[N, E]` vectors, and their N ids as typed, or None if the rows have none.
    """
    name, place = os.fsdecode(path), atomic.local_path(path)
    try:
        with place.open("rb") as file:
            magic = file.read(6)
        is_text = not magic.startswith((b"\x93NUMPY", b"PAR1\x15"))
        data = decompress(name, place.read_bytes()) if is_text else b""
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"No vectors at {name}: it does not exist. Check the path.") from None
    except (OSError, pa.ArrowException) as error:
        raise StorageError(f"Cannot read {name} ({error}). Name a whole, readable file.") from None

    lines = None
    if is_text:
        text = io.TextIOWrapper(io.BytesIO(as_utf8(name, data, encoding)), "utf-8", newline="")
        del data
        vectors, items, lines = read_table(text, name, ids, header)
        items = items and unprotect(pa.array(items, pa.large_string())).to_pylist()
    elif magic.startswith(b"PAR1"):
        vectors, items = read_parquet(place, ids)
    else:
        vectors, items = _read_npy(place, ids), None

    def where(row: int) -> str:
        return f"{name}, line {lines[row]}" if lines else f"{name}, row {row + 1}"

    if not vectors.size:
        raise FormatError(f"{name} holds no values. Give a row of numbers for each item.")
    if not (finite := np.isfinite(vectors).all(axis=1)).all():
        raise FormatError(
            f"{where(int(finite.argmin()))}: a value is missing, or is not a finite float32. "
            "Correct or remove the row."
        )
    check_ids(items or (), where)
    return vectors, items


def _read_npy(path: Path, ids: bool | None) -> np.ndarray:
    if ids:
        raise ArgumentError(f"{path} has no ids: its row i is item i. Leave out --ids.")
    array = read_array(path)
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise FormatError(
            f"{path} holds {array.dtype} of shape {list(array.shape)}. "
            "Save real numbers of shape [items, width]."
        )
    with np.errstate(over="ignore"):
        return np.array(array, np.float32)
