"""Paddle's binary tensor records: one to a file, or end to end in a combined file.

A dense record is: u32 0; u64 count of LoD levels, each a u64 size and that many bytes; then a body.
A SelectedRows file is: u32 0; u64 count of rows; that many i64; i64 height; then a body.
A body is: u32 0; i32 size of a TensorDesc; the TensorDesc; the data in C order.

A combined file has no names. Its records are in the string order of names that are kept elsewhere.
"""

import dataclasses
import math
import struct
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from jaxfluid._files import Deferred, bytes_of, opened
from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.paddle._proto import DTYPES, TensorDesc
from jaxfluid.paddle.formats import _pickle
from jaxfluid.paddle.formats._arrays import AnyTensor, Record, is_shape
from jaxfluid.paddle.formats._deferred import Version
from jaxfluid.paddle.program import Declared, stored_variables
from jaxfluid.sparse import SelectedRows

_MAX_LOD_LEVELS = 32
_MAX_DESCRIPTION_BYTES = 1024
_NOT_TOGETHER = "They were not saved together, or one of them is damaged."


@dataclasses.dataclass(frozen=True)
class TensorFile:
    """A file's records. Those of a SelectedRows, which has a `height`, are rows and values."""

    version: Version
    records: tuple[Record, ...]
    height: int | None = None

    @property
    def path(self) -> Path:
        return self.version.path

    @property
    def count(self) -> int:
        return len(self.records) if self.height is None else 1

    def deferred(self) -> list[Deferred | SelectedRows]:
        arrays = [self.version.defer(record) for record in self.records]
        if self.height is None:
            return [*arrays]
        return [SelectedRows(arrays[0], arrays[1], self.height)]


def starts_as_tensor(start: bytes) -> bool:
    return bool(start) and not any(start[:4])


def scan(path: Path) -> TensorFile:
    """Walks a file's headers to its exact end, reading no data."""
    version = Version(path)
    with opened(path) as (file, size):
        cursor = _Cursor(file, size)
        try:
            records = [cursor.dense()]
            while file.tell() < size:
                records.append(cursor.dense())
            return TensorFile(version, tuple(records))
        except ValueError as error:
            problem = f"{error} (at byte {file.tell()})"
        # The two kinds start alike, and only one of them can end where the file does.
        try:
            return TensorFile(version, *cursor.selected_rows())
        except ValueError:
            raise FormatError(
                f"{path} starts as a Paddle tensor, but {problem}. Copy or save the file again."
            ) from None


class _Cursor:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def dense(self) -> Record:
        self._version()
        if (levels := self._integer(8)) > _MAX_LOD_LEVELS:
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


def write_record(value: AnyTensor, file: BinaryIO) -> None:
    if isinstance(value, SelectedRows):
        rows, array = np.asarray(value.rows).astype(np.int64), np.asarray(value.values)
        used = (rows >= 0) & (rows < value.height)  # Paddle knows no unused slots.
        if not used.all():
            rows, array = rows[used], array[used]
        file.write(struct.pack("<IQ", 0, rows.size))
        file.write(bytes_of(rows))
        file.write(struct.pack("<q", value.height))
    else:
        array = np.asarray(value)
        file.write(struct.pack("<IQ", 0, 0))
    code = next(code for code, dtype in DTYPES.items() if dtype == array.dtype)
    description = TensorDesc(dtype=code, dims=array.shape).SerializeToString()
    file.write(struct.pack("<Ii", 0, len(description)) + description)
    file.write(bytes_of(array))


# Combined files


def is_named_as_combined(path: Path) -> bool:
    """For a combined file of one tensor, which only its name tells from an uncombined one."""
    return path.name == "__params__" or path.suffix == ".pdiparams"


def read_with_names(tensors: TensorFile, names: Collection[str]) -> OrderedDict[str, AnyTensor]:
    is_list = isinstance(names, Collection) and not isinstance(names, str)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"names must be a list of strings, got {names!r}.")
    if not len(names) == len(set(names)) == tensors.count:
        raise ArgumentError(
            f"{tensors.path} holds {tensors.count} tensors, so names needs as many different "
            f"names, not {len(set(names))} in a list of {len(names)}."
        )
    order = sorted(names)
    if isinstance(names, Mapping) and all(isinstance(name, str) for name in names.values()):
        order.sort(key=names.__getitem__)  # from keys to the names that ordered the file
    return OrderedDict(zip(order, tensors.deferred(), strict=True))


def read_with_program(tensors: TensorFile, program: Path) -> OrderedDict[str, AnyTensor]:
    declared = stored_variables(program)
    if len(declared) != tensors.count:
        raise FormatError(
            f"{tensors.path} holds {tensors.count} tensors, but {program} declares "
            f"{len(declared)}. {_NOT_TOGETHER}"
        )
    for (name, wanted), record in zip(declared.items(), tensors.records, strict=False):
        check_fit(name, wanted, program, record, tensors.path)
    return read_with_names(tensors, list(declared))


def read_info(weights: Path, variables: Iterable[str]) -> tuple[dict[str, str], frozenset[str]]:
    """From the `.info` beside `weights`, if any: variables by structured key, and frozen ones."""
    info, names, frozen = Path(f"{weights}.info"), {}, set()
    if info.is_file() and isinstance(table := _pickle.read(info)[0], dict):
        for name in variables:
            match table.get(name):
                case {"structured_name": str(key)}:
                    names[key] = name
            match table.get(name):
                case {"trainable": False} | {"stop_gradient": True}:
                    frozen.add(name)
    return names, frozenset(frozen)


def check_fit(
    name: str, wanted: Declared, program: Path, found: np.ndarray | Record, weights: Path
) -> None:
    """Refuses an array or a record whose dtype or shape is not what `program` declares."""
    # Old programs write a scalar as [1].
    sizes = [sizes or (1,) for sizes in (wanted.shape, found.shape)]
    if name.endswith("@scale") and sizes[1] == (1, *sizes[0]):  # as 2.x's quantiser writes them
        sizes[1] = sizes[0]
    fits = len(sizes[0]) == len(sizes[1]) and all(a in (b, -1) for a, b in zip(*sizes, strict=True))
    # A quantised export stores as int8 the weights that it declares as float32.
    is_quantised = wanted.dtype == np.float32 and found.dtype == np.int8
    if not fits or (wanted.dtype is not None and wanted.dtype != found.dtype and not is_quantised):
        raise FormatError(
            f"{program} declares {name} as {wanted.dtype}{list(wanted.shape or ())}, but {weights} "
            f"has {found.dtype}{list(found.shape)} in its place. {_NOT_TOGETHER}"
        )
