"""What the manifest says of an array: its type, and a checksum of each of its chunks.

Orbax writes each chunk as a file of plain bytes. So a chunk has the same checksum in memory and on
the disk, and any part of an array can be trusted without the rest.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid._files import bytes_of
from jaxfluid._storage import Location
from jaxfluid.checkpoint import _files

HEADER = ".zarray"
MAX_AXES = 64  # NumPy's limit

_ORBAX_AXES = 32
_ORBAX_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4")  # besides NumPy's own
RECODED = np.dtype(jnp.int4)  # Its files do not have its bytes.
_NUMPY_KINDS = "biufcSUMm"
_JAX_DTYPES = {
    name: np.dtype(getattr(jnp, name))
    for name in dir(jnp)
    if name.startswith(("bfloat", "float4_", "float6_", "float8_"))
    or name in ("int2", "int4", "uint2", "uint4")
}

Shape = tuple[int, ...]
# A rectangular part of an array, such as a shard or a chunk: a start and a stop on each axis.
Bounds = tuple[tuple[int, int], ...]


def dtype_name(dtype: np.dtype) -> str | None:
    """The name under which `dtype` is stored, or None if it cannot be."""
    if dtype.name in _JAX_DTYPES:
        return dtype.name
    return dtype.str if dtype.kind in _NUMPY_KINDS and dtype.itemsize else None


def is_raw(shape: Shape, dtype: np.dtype) -> bool:
    """Whether Orbax lacks this type, and gets a flat array of its bytes."""
    is_standard = dtype.char in "?bBhHiIlLqQefdFD" and dtype.isbuiltin != 2
    return len(shape) > _ORBAX_AXES or not (is_standard or dtype.name in _ORBAX_DTYPES)


def to_orbax(array: np.ndarray) -> np.ndarray:
    if is_raw(array.shape, array.dtype):
        return np.frombuffer(bytes_of(array), np.uint8)
    if array.dtype == bool:  # NumPy takes any byte but 0 for True, and TensorStore only 1.
        return np.asarray(array.view(np.uint8) != 0)
    return array if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder())


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """The `checksums` are in C order, and `header` is that of `HEADER`, unless it is empty."""

    dtype: np.dtype
    shape: Shape
    chunk_shape: Shape
    checksums: tuple[str, ...] = ()
    header: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @functools.cached_property
    def is_raw(self) -> bool:
        return is_raw(self.shape, self.dtype)

    @property
    def zarr_shape(self) -> Shape:
        return (self.nbytes,) if self.is_raw else self.shape

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * (1 if self.is_raw else self.dtype.itemsize)

    @property
    def grid(self) -> Shape:
        return tuple(
            -(-n // step) for n, step in zip(self.zarr_shape, self.chunk_shape, strict=True)
        )

    def from_orbax(self, array: np.ndarray) -> np.ndarray:
        if self.is_raw:
            return array.view(self.dtype).reshape(self.shape)
        return array if self.dtype.isnative else array.byteswap().view(self.dtype)

    def chunks(self, within: Bounds | None = None) -> Iterator[tuple[int, str, Bounds]]:
        """The number, the file's name and the bounds of each chunk that meets `within`."""
        whole = bounds_of((), self.zarr_shape)
        if not self.nbytes or (within := overlap(within or whole, whole)) is None:
            return
        steps, grid = self.chunk_shape, self.grid
        ranges = (range(a // n, -(-b // n)) for (a, b), n in zip(within, steps, strict=True))
        for cell in itertools.product(*ranges):
            number = sum(i * math.prod(grid[axis + 1 :]) for axis, i in enumerate(cell))
            bounds = tuple((i * n, (i + 1) * n) for i, n in zip(cell, steps, strict=True))
            yield number, ".".join(map(str, cell)) or "0", bounds

    def files(self, name: str) -> list[str]:
        """Those of the array `name`."""
        names = [file for _, file, _ in self.chunks()]
        return [f"{name}/{file}" for file in (*names, HEADER)] if names else []

    def hash_part(self, folder: Location, bounds: Bounds, data: Any) -> dict[int, tuple[str, str]]:
        """The file and the checksum of each chunk that meets `data`, which lies at `bounds`.

        A chunk that `data` does not hold in full, or not byte for byte, is hashed in its file.
        """
        held = overlap(bounds, bounds_of((), self.zarr_shape))
        is_exact = data is not None and self.dtype != RECODED

        def hash_chunk(chunk: tuple[int, str, Bounds]) -> tuple[int, tuple[str, str]]:
            number, file, cell = chunk
            if not is_exact or held is None or overlap(cell, held) != cell:
                return number, (file, _files.file_checksum(folder / file))
            with jax.enable_x64():  # This thread must not narrow what it takes from a device.
                return number, (file, _files.checksum(bytes_of(data[index_in(cell, bounds)])))

        return dict(_files.in_threads(hash_chunk, self.chunks(bounds)))

    def to_json(self) -> dict[str, object]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"dtype": dtype_name(self.dtype)}

    @classmethod
    def from_json(cls, record: Mapping[str, Any], **more: Any) -> Self:
        name = record["dtype"]
        dtype = _JAX_DTYPES[name] if name in _JAX_DTYPES else np.dtype(name)
        shape, chunk_shape = tuple(record["shape"]), tuple(record["chunk_shape"])
        # Reading file bytes into an object array would let the file choose pointers.
        if dtype_name(dtype) is None:
            raise ValueError(f"unsupported dtype {name!r}")
        if len(shape) > MAX_AXES or len(chunk_shape) > MAX_AXES:
            raise ValueError(f"an array has over {MAX_AXES} axes")
        are_sizes = all(type(n) is int and 0 <= n < 2**63 for n in shape + chunk_shape)
        if not are_sizes or 0 in chunk_shape:
            raise ValueError(f"impossible shape {shape} or chunk shape {chunk_shape}")
        if math.prod(n or 1 for n in shape) * dtype.itemsize >= 2**63:
            raise ValueError(f"the shape {shape} is over the limit of 2**63 bytes")
        stored = cls(
            dtype, shape, chunk_shape, tuple(record["checksums"]), record["header"], **more
        )
        if (stored.nbytes and math.prod(stored.grid)) != len(stored.checksums):
            raise ValueError(f"{len(stored.checksums)} chunks do not cover the shape {shape}")
        return stored


def distinct_shards(array: jax.Array, *, written: bool) -> Iterator[tuple[Bounds, Any]]:
    """This process's shards, each once; or only those that it writes."""
    shards = (s for s in array.addressable_shards if s.replica_id == 0 or not written)
    for bounds, shard in {bounds_of(s.index, array.shape): s for s in shards}.items():
        # Elsewhere than on the host this would be a copy, which JAX would keep.
        on_host = shard.device.platform == "cpu" or shard.data.sharding.memory_kind != "device"
        yield bounds, np.asarray(shard.data) if on_host else shard.data


def bounds_of(index: Sequence[slice], shape: Sequence[int]) -> Bounds:
    """What the slices of `index` select in `shape`. With none, that is all of it."""
    slices = index or [slice(None)] * len(shape)
    return tuple(part.indices(n)[:2] for part, n in zip(slices, shape, strict=True))


def shape_of(bounds: Bounds) -> Shape:
    return tuple(stop - start for start, stop in bounds)


def overlap(first: Bounds, second: Bounds) -> Bounds | None:
    bounds = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return bounds if all(start < stop for start, stop in bounds) else None


def index_in(inner: Bounds, outer: Bounds) -> tuple[Any, ...]:
    """The index of `inner` in an array that holds `outer`. It gives a 0-d array a view too."""
    pairs = zip(inner, outer, strict=True)
    return (*(slice(start - at, stop - at) for (start, stop), (at, _) in pairs), ...)
