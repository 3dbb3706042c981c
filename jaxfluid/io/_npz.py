"""NumPy's .npz archives, without pickle.

NumPy would store bfloat16 and the like as nameless bytes. Here their bits go in a record with one
field that is named after the dtype, which plain `numpy.load` opens too.
"""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid import _atomic
from jaxfluid._files import check_size, head, opened, reading, whole_version
from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.paddle.formats import host_arrays

_RECORDS = {
    dtype: np.dtype([(dtype.name, f"<u{dtype.itemsize}")])
    for dtype in map(np.dtype, (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2))
}
_FROM_RECORDS = {record: dtype for dtype, record in _RECORDS.items()}
_DTYPES = [*map(np.dtype, "?bhiqBHIQefdFD"), *_RECORDS]


def is_npz(path: _atomic.PathLike) -> bool:
    file = _atomic.local_path(path)
    with reading(file):
        start = head(file) if file.is_file() else b""
    return start[:4] in (b"PK\3\4", b"PK\5\6") and start[8:9] != b"{"


@whole_version
def read(path: _atomic.PathLike) -> dict[str, np.ndarray]:
    """The arrays by name. Each is checked against the archive's CRC."""
    with opened(_atomic.local_path(path)) as (file, size):
        try:
            with zipfile.ZipFile(file) as archive:
                check_size(path, sum(entry.file_size for entry in archive.infolist()), size)
                return {
                    entry.filename.removesuffix(".npy"): _read_entry(archive, entry)
                    for entry in archive.infolist()
                }
        except (FormatError, OSError):
            raise
        except Exception as error:  # NumPy's parser raises many kinds for a damaged header.
            raise FormatError(
                f"Cannot read {path} as .npz: {error}. Save it again, with arrays of numbers only."
            ) from None


def write(state_dict: Mapping[str, Any], path: Path) -> None:
    arrays = host_arrays(state_dict, _DTYPES, "an .npz file")
    for key in arrays:
        shadowed = key.endswith(".npy") and key.removesuffix(".npy") in arrays
        if shadowed or "\0" in key or key.startswith("/") or ".." in key.split("/"):
            raise ArgumentError(
                f"The key {key!r} cannot name an entry of an .npz file. Rename it, or write "
                "safetensors."
            )
    with _atomic.replace_file(path) as staging, zipfile.ZipFile(staging, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                stored = array.view(_RECORDS.get(array.dtype, array.dtype))
                np.lib.format.write_array(file, stored, allow_pickle=False)


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    if not entry.filename.endswith(".npy"):
        raise ValueError(f"its entry {entry.filename!r} is not an array")
    with archive.open(entry) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        if dtype.kind in "OV" and dtype not in _FROM_RECORDS:
            raise ValueError(f"{entry.filename!r} holds pickled objects or bytes of no known dtype")
        if math.prod(shape) * dtype.itemsize != entry.file_size - file.tell():
            raise ValueError(f"the shape of {entry.filename!r} does not fit its size")
        file.seek(0)
        array = np.lib.format.read_array(file, allow_pickle=False)
    if dtype in _FROM_RECORDS:
        return array.view(_FROM_RECORDS[dtype])
    return array.astype(dtype.newbyteorder("="), copy=False)
