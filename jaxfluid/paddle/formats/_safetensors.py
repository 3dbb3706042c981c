"""safetensors files, which Paddle 3 can write under any suffix."""

from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxfluid import _atomic
from jaxfluid._files import opened
from jaxfluid.errors import ArgumentError, FormatError, StorageError
from jaxfluid.paddle.formats._arrays import Record, host_arrays, is_shape

_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "C64": np.dtype(np.complex64),
}
# Older releases of the library, which others may read the file with, know no complex numbers.
_WRITTEN_DTYPES = [dtype for dtype in _DTYPES.values() if dtype.kind != "c"]


def recognises(start: bytes) -> bool:
    return start[8:9] == b"{" and any(start[:4]) and not any(start[4:8])


def read(path: Path) -> dict[str, np.ndarray]:
    """The library checks the header. It cannot make NumPy's float8, so the data is read here."""
    with opened(path) as (file, _):
        try:
            with safetensors.safe_open(path, framework="numpy") as header:
                entries = {key: header.get_slice(key) for key in header.offset_keys()}
                layout = {k: (e.get_dtype(), tuple(e.get_shape())) for k, e in entries.items()}
        except safetensors.SafetensorError as error:
            raise FormatError(
                f"Cannot read the safetensors file {path}: {error}. Copy or save it again."
            ) from None
        # The format allows no gaps: the tensors lie end to end after the header.
        arrays, offset = {}, 8 + int.from_bytes(file.read(8), "little")
        for key, (name, shape) in layout.items():
            if name not in _DTYPES or not is_shape(shape):
                raise FormatError(
                    f"{path} holds {key!r} as {name}{list(shape)}, which NumPy cannot hold. Save "
                    "it in another dtype or shape."
                )
            arrays[key] = Record(_DTYPES[name], shape, offset).read(file)
            offset += arrays[key].nbytes
    return arrays


def write(state_dict: Mapping[str, object], path: Path) -> None:
    arrays = host_arrays(state_dict, _WRITTEN_DTYPES, "a safetensors file")
    if "__metadata__" in arrays:
        raise ArgumentError("safetensors keeps the key '__metadata__' for itself. Rename it.")
    # The library takes an array's memory as it lies.
    arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    with _atomic.replace_file(path) as staging:
        staging.touch()
        mode = staging.stat().st_mode  # The library's own file is for its owner alone.
        try:
            safetensors.numpy.save_file(arrays, staging)
        except safetensors.SafetensorError as error:
            raise StorageError(f"Cannot write {path}: {error}. Check the free space.") from None
        staging.chmod(mode)
