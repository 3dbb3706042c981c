"""NumPy's .npz archives, without pickle.

NumPy would store bfloat16 and the like as nameless bytes. Here their bits go in a record with one
field that is named after the dtype, which plain `numpy.load` opens too.
"""

import contextlib
import math
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxfluid import _atomic
from jaxfluid._files import Deferred, check_size, opened
from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.paddle.formats._arrays import host_arrays, is_shape
from jaxfluid.paddle.formats._deferred import Version
from jaxfluid.paddle.formats._foreign import refuse_other_zip

_RECORDS = {
    dtype: np.dtype([(dtype.name, f"<u{dtype.itemsize}")])
    for dtype in map(np.dtype, (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2))
}
_FROM_RECORDS = {record: dtype for dtype, record in _RECORDS.items()}
_DTYPES = [*map(np.dtype, "?bhiqBHIQefdFD"), *_RECORDS]


def recognises(start: bytes) -> bool:
    return start[:4] in (b"PK\3\4", b"PK\5\6")


def read(path: Path) -> dict[str, Deferred]:
    """The arrays by name. Each is checked against the archive's CRC when it is read."""
    version = Version(path)
    with opened(path) as (_, size), _explaining_damage(path):
        # It stays open while an array needs it: to open it for each would parse every name again.
        archive = zipfile.ZipFile(path)
        weakref.finalize(version, archive.close)
        refuse_other_zip(path, archive.namelist())
        entries = archive.infolist()
        if sum(entry.compress_size for entry in entries) > size:
            raise ValueError("its entries claim more bytes than it has")
        return {e.filename.removesuffix(".npy"): _entry(version, archive, e) for e in entries}


@contextlib.contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (FormatError, OSError):
        raise
    except Exception as error:  # NumPy's parser raises many kinds for a damaged header.
        raise FormatError(
            f"Cannot read {path.name} in {path.parent} as .npz: {error}. Save it again, with "
            "arrays of numbers only, and no pickled objects or bytes of unknown dtype."
        ) from None


def _entry(version: Version, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Deferred:
    check_size(version.path, entry.file_size, entry.compress_size)
    with archive.open(entry) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, stored = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, stored = np.lib.format.read_array_header_2_0(file)
        size = entry.file_size - file.tell()
    if stored.kind in "OV" and stored not in _FROM_RECORDS:
        raise ValueError(f"{entry.filename!r} has the dtype {stored}")

    def read_array() -> np.ndarray:
        with version.unchanged(), _explaining_damage(version.path), archive.open(entry) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        return array.view(dtype) if stored in _FROM_RECORDS else array.astype(dtype, copy=False)

    dtype = _FROM_RECORDS.get(stored, stored.newbyteorder("="))
    # The CRC is checked at an entry's end, which a read misses if the shape is damaged.
    if not is_shape(shape) or math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"the shape of {entry.filename!r} does not fit its size")
    return Deferred(shape, dtype, read_array)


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
                stored = _RECORDS.get(array.dtype, array.dtype)
                np.lib.format.write_array(file, np.asarray(array).view(stored), allow_pickle=False)
