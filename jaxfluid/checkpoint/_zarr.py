"""Array data, as the uncompressed Zarr 2 chunks that Orbax reads.

A large array has a file for each chunk. Small ones share a file, because creating, flushing and
deleting thousands of files takes seconds.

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
from jaxfluid.checkpoint._ocdbt import Span

LARGE = "arrays"
SMALL = "small_arrays"
SMALL_BYTES = 512 << 10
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
    """What the manifest says about one array."""

    dtype: np.dtype
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    chunk_checksums: tuple[str, ...]
    offset: int | None  # Where its one chunk starts in the shared file, if it is there.

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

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
        offset = record["offset"]
        if offset is not None and not (type(offset) is int and offset >= 0 and len(checksums) == 1):
            raise ValueError(f"impossible offset {offset!r}")
        return cls(dtype, shape, chunk_shape, checksums, offset)


def dtype_name(dtype: np.dtype) -> str | None:
    """Zarr's name for `dtype`, or None if it cannot be stored."""
    if dtype.name in _JAX_DTYPES:
        return dtype.name
    return dtype.str if dtype.kind in _NUMPY_KINDS and dtype.itemsize else None


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, StoredArray]:
    """Writes the bytes of the arrays, and returns what is needed to read them."""
    small = {name: array for name, array in arrays.items() if 0 < array.nbytes <= SMALL_BYTES}
    with ThreadPoolExecutor(THREADS) as pool:
        try:
            started = {
                name: _start_large(folder / LARGE / name, array, pool)
                for name, array in arrays.items()
                if name not in small
            }
            stored = _write_small(folder / SMALL, small) if small else {}
            for name, (array, checksums) in started.items():
                stored[name] = dataclasses.replace(array, chunk_checksums=tuple(checksums))
            return stored
        finally:
            pool.shutdown(cancel_futures=True)


class Reader:
    """Reads the arrays of one checkpoint."""

    def __init__(self, folder: Path, arrays: Mapping[str, StoredArray]) -> None:
        self._folder = folder
        self._arrays = arrays
        self._small_bytes = sum(a.chunk_bytes for a in arrays.values() if a.offset is not None)

    def read(self, name: str, out: np.ndarray | None) -> None:
        """Checks every byte of one array, and fills the contiguous `out` if it is given."""
        stored = self._arrays[name]

        def read_chunk(chunk: tuple[str, Any], checksum: str) -> None:
            cell, index = chunk
            file, offset, size = _span(name, stored, cell)
            block = _files.bytes_of(np.empty(size, np.uint8) if out is None else out[index])
            _files.read_into(
                self._folder / file,
                checksum,
                block,
                file_size=self._small_bytes if file == SMALL else size,
                offset=offset,
                padding=size - len(block),
            )

        chunks = _chunks(stored.shape, stored.chunk_shape)
        if len(chunks) == 1:
            read_chunk(chunks[0], stored.chunk_checksums[0])
        else:
            # Leaving the block waits for the threads, so none outlives the memory it writes to.
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(read_chunk, chunks, stored.chunk_checksums))


def store_entries(name: str, stored: StoredArray) -> Iterator[tuple[str, bytes | Span]]:
    """The keys of one array in a Zarr store: its header, and where each chunk is."""
    header = {
        "chunks": stored.chunk_shape,
        "compressor": None,
        "dimension_separator": ".",
        "dtype": dtype_name(stored.dtype),
        "fill_value": None,
        "filters": None,
        "order": "C",
        "shape": stored.shape,
        "zarr_format": 2,
    }
    yield f"{name}/.zarray", json.dumps(header, separators=(",", ":")).encode()
    for cell, _ in _chunks(stored.shape, stored.chunk_shape):
        yield f"{name}/{cell}", _span(name, stored, cell)


def _span(name: str, stored: StoredArray, cell: str) -> Span:
    if stored.offset is None:
        return Span(f"{LARGE}/{name}/{cell}", 0, stored.chunk_bytes)
    return Span(SMALL, stored.offset, stored.chunk_bytes)


def _write_small(path: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, StoredArray]:
    stored = {}
    with path.open("xb") as file:
        for name, array in arrays.items():
            block = _files.bytes_of(np.ascontiguousarray(array))
            checksums = (_files.checksum(block),)
            stored[name] = StoredArray(
                array.dtype, array.shape, array.shape, checksums, file.tell()
            )
            file.write(block)
    return stored


def _start_large(
    folder: Path, array: np.ndarray, pool: Executor
) -> tuple[StoredArray, Iterator[str]]:
    """The chunks are written once their checksums have been iterated. An empty array has none."""
    chunk_shape = _chunk_shape(array.shape, array.itemsize)
    stored = StoredArray(array.dtype, array.shape, chunk_shape, (), None)

    def write_chunk(chunk: tuple[str, Any]) -> str:
        cell, index = chunk
        block = _files.bytes_of(np.ascontiguousarray(array[index]))
        return _files.write(folder / cell, block, bytes(stored.chunk_bytes - len(block)))

    if array.size:
        folder.mkdir(parents=True)
    return stored, pool.map(write_chunk, _chunks(array.shape, chunk_shape))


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
    """Zarr's name and the index of each chunk."""
    chunks = []
    for cell in itertools.product(*map(range, _grid(shape, chunk_shape))):
        index = (slice(i * n, (i + 1) * n) for i, n in zip(cell, chunk_shape, strict=True))
        # The ellipsis makes a 0-d array give a view, not a scalar.
        chunks.append((".".join(map(str, cell)) or "0", (*index, ...)))
    return chunks
