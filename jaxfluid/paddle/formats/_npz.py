"""NumPy's .npz archives, without pickle.

NumPy would store bfloat16 and the like as nameless bytes. Here their bits go in a record with one
field that is named after the dtype, which plain `numpy.load` opens too.
"""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxfluid import _atomic
from jaxfluid._files import check_size, opened
from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.paddle.formats._arrays import host_arrays

_RECORDS = {
    dtype: np.dtype([(dtype.name, f"<u{dtype.itemsize}")])
    for dtype in map(np.dtype, (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2))
}
_FROM_RECORDS = {record: dtype for dtype, record in _RECORDS.items()}
_DTYPES = [*map(np.dtype, "?bhiqBHIQefdFD"), *_RECORDS]


def recognises(start: bytes) -> bool:
    return start[:4] in (b"PK\3\4", b"PK\5\6")


def read(path: Path) -> dict[str, np.ndarray]:
    """The arrays by name. Each is checked against the archive's CRC."""
    with opened(path) as (file, size):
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
                f"Cannot read {path.name} in {path.parent} as .npz: {error}. Save it again, with "
                "arrays of numbers only, and no pickled objects or bytes of unknown dtype."
            ) from None


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    if not entry.filename.endswith(".npy"):
        raise ValueError(f"its entry {entry.filename!r} is not an array")
    with archive.open(entry) as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
        # The CRC is checked at an entry's end, which `np.load` misses if the shape is damaged.
        if file.read(1):
            raise ValueError(f"the shape of {entry.filename!r} does not fit its size")
    if array.dtype in _FROM_RECORDS:
        return array.view(_FROM_RECORDS[array.dtype])
    if array.dtype.kind == "V":
        raise ValueError(f"{entry.filename!r} has the dtype {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def write(state_dict: Mapping[str, object], path: Path) -> None:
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
