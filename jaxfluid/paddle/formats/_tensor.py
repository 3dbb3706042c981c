"""Paddle's binary tensor records, alone in a file or end to end.

A dense record is: u32 0; u64 count of LoD levels, each a u64 size and that many bytes; then a body.
A SelectedRows file is: u32 0; u64 count of rows; that many i64; i64 height; then a body.
A body is: u32 0; i32 size of a TensorDesc; the TensorDesc; the data in C order.
"""

import dataclasses
import math
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from jaxfluid._files import bytes_of, check_size, opened
from jaxfluid.errors import FormatError
from jaxfluid.paddle._proto import DTYPES, TensorDesc
from jaxfluid.sparse import SelectedRows

MAX_AXES = 32
MAX_LOD_LEVELS = 32
_MAX_DESCRIPTION_BYTES = 1024


@dataclasses.dataclass(frozen=True)
class Record:
    """Where an array lies in a file. Its size has been checked against the file's."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    def read(self, file: BinaryIO) -> np.ndarray:
        check_size(file.name, math.prod(self.shape) * self.dtype.itemsize)
        array = np.empty(self.shape, self.dtype)
        file.seek(self.offset)
        if file.readinto(bytes_of(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise FormatError(f"{file.name} became shorter while it was being read.")
        return array


@dataclasses.dataclass(frozen=True)
class TensorFile:
    """A file's records. Those of a SelectedRows, which has a `height`, are rows and values."""

    path: Path
    records: tuple[Record, ...]
    height: int | None = None

    @property
    def count(self) -> int:
        return len(self.records) if self.height is None else 1

    def read(self) -> list[np.ndarray | SelectedRows]:
        with opened(self.path) as (file, _):
            arrays = [record.read(file) for record in self.records]
        if self.height is None:
            return [*arrays]
        return [SelectedRows(arrays[0], arrays[1], self.height)]


def starts_as_tensor(start: bytes) -> bool:
    return bool(start) and not any(start[:4])


def scan(path: Path) -> TensorFile:
    """Walk a file's headers to its exact end, reading no data."""
    with opened(path) as (file, size):
        cursor = _Cursor(file, size)
        try:
            records = [cursor.dense()]
            while file.tell() < size:
                records.append(cursor.dense())
            return TensorFile(path, tuple(records))
        except ValueError as error:
            problem = f"{error} (at byte {file.tell()})"
        # The two kinds start alike, and only one of them can end where the file does.
        try:
            return TensorFile(path, *cursor.selected_rows())
        except ValueError:
            raise FormatError(
                f"{path} starts as a Paddle tensor, but {problem}. Copy or save the file again."
            ) from None


def header(array: np.ndarray) -> bytes:
    """The bytes that go before the data of `array` in a dense record."""
    code = next(code for code, dtype in DTYPES.items() if dtype == array.dtype)
    description = TensorDesc(dtype=code, dims=array.shape).SerializeToString()
    return bytes(16) + len(description).to_bytes(4, "little") + description


class _Cursor:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def dense(self) -> Record:
        self._version()
        if (levels := self._integer(8)) > MAX_LOD_LEVELS:
            raise ValueError(f"it claims {levels} LoD levels")
        for _ in range(levels):
            self._skip(self._integer(8))
        return self._body()

    def selected_rows(self) -> tuple[tuple[Record, Record], int]:
        self._file.seek(4)
        count = self._integer(8)
        rows = Record(np.dtype(np.int64), (count,), self._skip(8 * count))
        height, values = self._integer(8), self._body()
        if self._file.tell() != self._size or values.shape[:1] != (count,) or height >= 2**63:
            raise ValueError("the rows do not match the values")
        return (rows, values), height

    def _body(self) -> Record:
        self._version()
        if (length := self._integer(4)) > _MAX_DESCRIPTION_BYTES:
            raise ValueError(f"it claims a description of {length} bytes")
        try:
            description = TensorDesc.FromString(self._take(length))
        except DecodeError:
            raise ValueError("its description is damaged") from None
        shape = tuple(description.dims)
        if not description.HasField("dtype") or description.dtype not in DTYPES:
            raise ValueError(f"its dtype, code {description.dtype}, is unknown")
        if not is_shape(shape):
            raise ValueError(f"it claims the shape {list(shape)}")
        dtype = DTYPES[description.dtype]
        return Record(dtype, shape, self._skip(math.prod(shape) * dtype.itemsize))

    def _version(self) -> None:
        if version := self._integer(4):
            raise ValueError(f"it has stray bytes, or the unknown version {version}")

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._file.seek(self._skip(size))
        return self._file.read(size)

    def _skip(self, size: int) -> int:
        start = self._file.tell()
        if size > self._size - start:
            raise ValueError(
                f"it is cut short: {size} bytes are due and {self._size - start} remain"
            )
        self._file.seek(start + size)
        return start


def is_shape(shape: object) -> bool:
    """Whether NumPy can make an array of this shape, given memory. An empty one has limits too."""
    return (
        isinstance(shape, tuple)
        and len(shape) <= MAX_AXES
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(size or 1 for size in shape) < 2**56
    )
