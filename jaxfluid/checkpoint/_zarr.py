"""Array data, as the uncompressed Zarr 2 chunks that Orbax reads.

A large array has a file for each chunk. Small ones share a file, because creating, flushing and
deleting thousands of files takes seconds.

TensorStore writes the files. The manifest records where each chunk went, so that it is read
straight into its array, without a copy. Every chunk has its own checksum, so any part of an array
can be read and trusted without the rest.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxfluid._files import bytes_of
from jaxfluid.checkpoint import _files

LARGE = "arrays"
SMALL = "small_arrays"
INDEX = "index"
SCRATCH = "scratch"  # Exists only during a save.
SMALL_BYTES = 512 << 10
CHUNK_BYTES = 8 << 20
THREADS = 4
MAX_AXES = 64  # NumPy's limit

_NUMPY_KINDS = "biufcSUMm"
_JAX_DTYPES = {
    name: np.dtype(getattr(jnp, name))
    for name in dir(jnp)
    if name.startswith(("bfloat", "float4_", "float6_", "float8_"))
    or name in ("int2", "int4", "uint2", "uint4")
}


# A rectangular part of an array, such as a shard or a chunk: a start and a stop on each axis.
IndexRange = tuple[tuple[int, int], ...]
# A slice for each axis, and maybe an ellipsis.
Index = tuple[slice | EllipsisType, ...]


class Chunk(NamedTuple):
    file: str  # Relative to the checkpoint.
    offset: int
    length: int  # With the padding that follows it, which the checksum covers too.
    checksum: str


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """What the manifest says about one array."""

    dtype: np.dtype
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    chunks: tuple[Chunk, ...] = ()

    @classmethod
    def plan(cls, array: Any) -> "StoredArray":
        return cls(array.dtype, array.shape, _chunk_shape(array.shape, array.dtype.itemsize))

    def with_chunks(self, chunks: Iterable[Chunk]) -> "StoredArray":
        return dataclasses.replace(self, chunks=tuple(chunks))

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    def cells(self) -> list[tuple[str, Index]]:
        """Zarr's name and the index of each chunk. An empty array has none."""
        cells: list[tuple[str, Index]] = []
        if 0 in self.shape:  # whose other axes may be of any length
            return cells
        for cell in itertools.product(*map(range, _grid(self.shape, self.chunk_shape))):
            index = (slice(i * n, (i + 1) * n) for i, n in zip(cell, self.chunk_shape, strict=True))
            # The ellipsis makes a 0-d array give a view, not a scalar.
            cells.append((".".join(map(str, cell)) or "0", (*index, ...)))
        return cells

    def header(self) -> dict[str, object]:
        """The contents of Zarr's `.zarray`."""
        return {
            "chunks": self.chunk_shape,
            "compressor": None,
            "dimension_separator": ".",
            "dtype": dtype_name(self.dtype),
            "fill_value": None,
            "filters": None,
            "order": "C",
            "shape": self.shape,
            "zarr_format": 2,
        }

    def to_json(self) -> dict[str, object]:
        return {**vars(self), "dtype": dtype_name(self.dtype)}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "StoredArray":
        name = record["dtype"]
        dtype = _JAX_DTYPES[name] if name in _JAX_DTYPES else np.dtype(name)
        shape, chunk_shape = tuple(record["shape"]), tuple(record["chunk_shape"])
        chunks = tuple(Chunk(*chunk) for chunk in record["chunks"])
        # Reading file bytes into an object array would let the file choose pointers.
        if dtype_name(dtype) is None:
            raise ValueError(f"unsupported dtype {name!r}")
        if len(shape) > MAX_AXES or len(chunk_shape) > MAX_AXES:
            raise ValueError(f"an array has over {MAX_AXES} axes")
        if (
            not all(type(n) is int and 0 <= n < 2**63 for n in shape + chunk_shape)
            or 0 in chunk_shape
        ):
            raise ValueError(f"impossible shape {shape} or chunk shape {chunk_shape}")
        if math.prod(n or 1 for n in shape) * dtype.itemsize >= 2**63:
            raise ValueError(f"the shape {shape} is over the limit of 2**63 bytes")
        if math.prod(_grid(shape, chunk_shape)) != len(chunks):
            raise ValueError(f"{len(chunks)} chunks do not cover the shape {shape}")
        split = next((axis for axis, n in enumerate(chunk_shape) if n > 1), len(shape))
        if chunks and chunk_shape[split + 1 :] != shape[split + 1 :]:
            raise ValueError(f"chunks of shape {chunk_shape} are not contiguous in {shape}")
        stored = cls(dtype, shape, chunk_shape, chunks)
        for file, offset, length, _ in chunks:
            _files.check_name(file)
            if not all(type(n) is int and n >= 0 for n in (offset, length)):
                raise ValueError(f"impossible offset {offset!r} or length {length!r}")
            if length < stored.chunk_bytes:
                raise ValueError(f"the shape {shape} needs more bytes than its chunks have")
        return stored


def dtype_name(dtype: np.dtype) -> str | None:
    """Zarr's name for `dtype`, or None if it cannot be stored."""
    if dtype.name in _JAX_DTYPES:
        return dtype.name
    return dtype.str if dtype.kind in _NUMPY_KINDS and dtype.itemsize else None


class Reader:
    """Reads the arrays of one checkpoint."""

    def __init__(self, folder: Path, arrays: Mapping[str, StoredArray]) -> None:
        self._folder = folder
        self._arrays = arrays
        self._file_sizes: collections.Counter[str] = collections.Counter()
        for stored in arrays.values():
            for chunk in stored.chunks:
                self._file_sizes[chunk.file] += chunk.length

    def check_files(self, name: str) -> None:
        """Refuses an array whose files are too short for its shape, before it is given memory."""
        for file in {chunk.file for chunk in self._arrays[name].chunks}:
            _files.check_length(self._folder / file, self._file_sizes[file])

    def read(self, name: str, out: np.ndarray | None) -> None:
        """Checks every byte of one array, and fills the contiguous `out` if it is given."""
        stored = self._arrays[name]
        if out is None:
            self.check_files(name)

        def read_chunk(index: Index, chunk: Chunk) -> None:
            block = np.empty(stored.chunk_bytes, np.uint8) if out is None else out[index]
            self._read_chunk(chunk, block)

        _for_each_chunk(stored, read_chunk)

    def read_part(self, name: str, bounds: IndexRange, out: np.ndarray) -> None:
        """Fills `out` with one part of an array, reading and checking only the chunks it meets."""
        stored = self._arrays[name]

        def read_chunk(index: Index, chunk: Chunk) -> None:
            cell = range_of(index, stored.shape)
            if (part := overlap(cell, bounds)) is not None:
                block = np.empty(shape_of(cell), stored.dtype)
                self._read_chunk(chunk, block)
                out[within(part, bounds)] = block[within(part, cell)]

        _for_each_chunk(stored, read_chunk)

    def _read_chunk(self, chunk: Chunk, out: np.ndarray) -> None:
        block = bytes_of(out)
        _files.read_into(
            self._folder / chunk.file,
            chunk.checksum,
            block,
            file_size=self._file_sizes[chunk.file],
            offset=chunk.offset,
            padding=chunk.length - len(block),
        )


def _for_each_chunk(stored: StoredArray, function: Callable[[Index, Chunk], None]) -> None:
    indices = [index for _, index in stored.cells()]
    if len(indices) == 1:
        function(indices[0], stored.chunks[0])
    else:
        # Leaving the block waits for the threads, so none outlives the memory it writes to.
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(function, indices, stored.chunks))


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


def range_of(index: Sequence[Any], shape: Sequence[int]) -> IndexRange:
    """What the slices of `index` select in `shape`. What lies outside it is cut off."""
    return tuple(part.indices(n)[:2] for part, n in zip(index, shape, strict=False))


def shape_of(bounds: IndexRange) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in bounds)


def overlap(first: IndexRange, second: IndexRange) -> IndexRange | None:
    bounds = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return bounds if all(start < stop for start, stop in bounds) else None


def within(inner: IndexRange, outer: IndexRange) -> Index:
    """The index of `inner` in an array that holds `outer`."""
    pairs = zip(inner, outer, strict=True)
    return (*(slice(start - at, stop - at) for (start, stop), (at, _) in pairs), ...)
