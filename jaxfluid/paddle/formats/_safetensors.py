"""safetensors files, which Paddle 3 can write under any suffix."""

import json
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxfluid import _atomic
from jaxfluid._files import Deferred, bytes_of, opened
from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.paddle.formats._arrays import Record, host_arrays, is_shape
from jaxfluid.paddle.formats._deferred import Version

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
_WRITTEN_NAMES = {dtype: name for name, dtype in _DTYPES.items() if dtype.kind != "c"}


def recognises(start: bytes) -> bool:
    return start[8:9] == b"{" and any(start[:4]) and not any(start[4:8])


def read(path: Path) -> dict[str, Deferred]:
    """The library checks the header. It cannot make NumPy's float8, so the data is read here."""
    version = Version(path)
    with opened(path) as (file, _):
        try:
            with safetensors.safe_open(path, framework="numpy") as header:
                entries = {key: header.get_slice(key) for key in header.offset_keys()}
                layout = {k: (e.get_dtype(), tuple(e.get_shape())) for k, e in entries.items()}
                metadata = header.metadata()
        except safetensors.SafetensorError as error:
            raise FormatError(
                f"Cannot read the safetensors file {path}: {error}. Copy or save it again."
            ) from None
        dtypes = _DTYPES
        if _is_from_paddlenlp(metadata, {name for name, _ in layout.values()}):
            dtypes = _DTYPES | {"U16": _DTYPES["BF16"]}
        # The format allows no gaps: the tensors lie end to end after the header.
        arrays, offset = {}, 8 + int.from_bytes(file.read(8), "little")
        for key, (name, shape) in layout.items():
            if name not in _DTYPES or not is_shape(shape):
                raise FormatError(
                    f"{path} holds {key!r} as {name}{list(shape)}, which NumPy cannot hold. Save "
                    "it in another dtype or shape."
                )
            arrays[key] = version.defer(Record(dtypes[name], shape, offset))
            offset += arrays[key].nbytes
    return arrays


def _is_from_paddlenlp(metadata: dict[str, str] | None, dtype_names: set[str]) -> bool:
    """PaddleNLP writes this metadata, and `Tensor.numpy()`, which gives bfloat16 as uint16.

    Paddle has no wider unsigned dtype, and a writer that can say BF16 would mean its U16.
    """
    return metadata == {"format": "np"} and dtype_names.isdisjoint({"BF16", "U32", "U64"})


def write(state_dict: Mapping[str, object], path: Path) -> None:
    """The library would need all the arrays at once, so the file is written here."""
    arrays = host_arrays(state_dict, list(_WRITTEN_NAMES), "a safetensors file")
    if "__metadata__" in arrays:
        raise ArgumentError("safetensors keeps the key '__metadata__' for itself. Rename it.")
    entries, starts, end = {}, {}, 0
    # With the widest dtypes first, each array is aligned for readers that map the file.
    for key, array in sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[key], end = end, end + array.nbytes
        name = _WRITTEN_NAMES[array.dtype]
        entries[key] = {"dtype": name, "shape": array.shape, "data_offsets": (starts[key], end)}
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with _atomic.replace_file(path) as staging, staging.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for key, array in arrays.items():
            file.seek(8 + len(header) + starts[key])
            file.write(bytes_of(np.asarray(array)))
