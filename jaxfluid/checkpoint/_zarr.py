"""Arrays in Orbax's layout: uncompressed Zarr 2, a folder per array and a file per chunk.

The bytes move straight between the array and its files, because TensorStore would copy each chunk
and leave no place to hash it. Every chunk has its own checksum, so any part of an array can be
read and trusted without the rest.
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid.checkpoint import _files

HEADER = ".zarray"
CHUNK_BYTES = 8 << 20
THREADS = 4

_NUMPY_KINDS = "biufcSUMm"
_JAX_DTYPES = {
    name: np.dtype(getattr(jnp, name))
    for name in dir(jnp)
    if name.startswith(("bfloat", "float4_", "float6_", "float8_"))
    or name in ("int2", "int4", "uint2", "uint4")
}


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """What the manifest says about one array's folder."""

    dtype: np.dtype
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    header_checksum: str
    chunk_checksums: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "dtype": dtype_name(self.dtype)}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "StoredArray":
        name = record["dtype"]
        dtype = _JAX_DTYPES[name] if name in _JAX_DTYPES else np.dtype(name)
        shape, chunk_shape = tuple(record["shape"]), tuple(record["chunk_shape"])
        checksums = tuple(record["chunk_checksums"])
        # Reading file bytes into an object array would let the file choose pointers.
        if dtype_name(dtype) is None:
            raise ValueError(f"unsupported dtype {name!r}")
        if not all(type(n) is int and n >= 0 for n in shape + chunk_shape) or 0 in chunk_shape:
            raise ValueError(f"impossible shape {shape} or chunk shape {chunk_shape}")
        if math.prod(_grid(shape, chunk_shape)) != len(checksums):
            raise ValueError(f"{len(checksums)} chunks do not cover the shape {shape}")
        split = next((axis for axis, n in enumerate(chunk_shape) if n > 1), len(shape))
        if checksums and chunk_shape[split + 1 :] != shape[split + 1 :]:
            raise ValueError(f"chunks of shape {chunk_shape} are not contiguous in {shape}")
        return cls(dtype, shape, chunk_shape, record["header_checksum"], checksums)


def dtype_name(dtype: np.dtype) -> str | None:
    """Zarr's name for `dtype`, or None if it cannot be stored."""
    if dtype.name in _JAX_DTYPES:
        return dtype.name
    return dtype.str if dtype.kind in _NUMPY_KINDS and dtype.itemsize else None


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, StoredArray]:
    """Writes each array to the subfolder of its name."""
    with ThreadPoolExecutor(THREADS) as pool:
        try:
            started = {name: _start(folder / name, array, pool) for name, array in arrays.items()}
            return {
                name: dataclasses.replace(stored, chunk_checksums=tuple(checksums))
                for name, (stored, checksums) in started.items()
            }
        finally:
            pool.shutdown(cancel_futures=True)


def read_array(folder: Path, stored: StoredArray, out: np.ndarray | None) -> None:
    """Checks every file of one array, and fills the contiguous `out` if it is given."""
    _files.read(folder / HEADER, stored.header_checksum)
    size = math.prod(stored.chunk_shape) * stored.dtype.itemsize

    def read_chunk(chunk: tuple[str, Any], checksum: str) -> None:
        name, index = chunk
        block = _files.bytes_of(np.empty(size, np.uint8) if out is None else out[index])
        _files.read_into(folder / name, checksum, block, padding=size - len(block))

    chunks = _chunks(stored.shape, stored.chunk_shape)
    if len(chunks) == 1:
        read_chunk(chunks[0], stored.chunk_checksums[0])
    else:
        # Leaving the block waits for the threads, so none outlives the memory it writes to.
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(read_chunk, chunks, stored.chunk_checksums))


def _start(folder: Path, array: np.ndarray, pool: Executor) -> tuple[StoredArray, Iterator[str]]:
    """Writes the header. The chunks are on disk once their checksums have been iterated."""
    chunk_shape = _chunk_shape(array.shape, array.itemsize)
    size = math.prod(chunk_shape) * array.itemsize
    header = {
        "chunks": chunk_shape,
        "compressor": None,
        "dimension_separator": ".",
        "dtype": dtype_name(array.dtype),
        "fill_value": None,
        "filters": None,
        "order": "C",
        "shape": array.shape,
        "zarr_format": 2,
    }
    folder.mkdir()
    header_checksum = _files.write(folder / HEADER, json.dumps(header).encode())

    def write_chunk(chunk: tuple[str, Any]) -> str:
        name, index = chunk
        block = _files.bytes_of(np.ascontiguousarray(array[index]))
        return _files.write(folder / name, block, padding=size - len(block))

    # For a small array, handing over to a thread costs more than writing.
    chunks = _chunks(array.shape, chunk_shape)
    checksums = (pool.map if size > CHUNK_BYTES // 16 else map)(write_chunk, chunks)
    return StoredArray(array.dtype, array.shape, chunk_shape, header_checksum, ()), checksums


def _chunk_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Cuts leading axes only, so that a chunk is one run of memory."""
    chunk = [max(n, 1) for n in shape]
    for axis, length in enumerate(chunk):
        rows = CHUNK_BYTES // (math.prod(chunk[axis + 1 :]) * itemsize)
        if rows:
            # Even pieces, because Zarr pads the last one to full size.
            chunk[axis] = math.ceil(length / math.ceil(length / rows))
            break
        chunk[axis] = 1
    return tuple(chunk)


def _grid(shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> list[int]:
    return [-(-n // step) for n, step in zip(shape, chunk_shape, strict=True)]


def _chunks(shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> list[tuple[str, Any]]:
    """The file name and the index of each chunk."""
    chunks = []
    for cell in itertools.product(*map(range, _grid(shape, chunk_shape))):
        index = (slice(i * n, (i + 1) * n) for i, n in zip(cell, chunk_shape, strict=True))
        # The ellipsis makes a 0-d array give a view, not a scalar.
        chunks.append((".".join(map(str, cell)) or "0", (*index, ...)))
    return chunks
