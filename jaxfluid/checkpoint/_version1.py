"""The arrays of format 1. Its manifest has each chunk's file and offset, so Orbax is not needed."""

import collections
import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxfluid._storage import Location
from jaxfluid.checkpoint import _chunks, _files
from jaxfluid.checkpoint._arrays import Target
from jaxfluid.checkpoint._chunks import Bounds, StoredArray

FILE_NAME = re.compile(r"manifest\.ocdbt|(small_arrays/|index/|arrays/[^/]+/[\d.]+-)[0-9a-f]{32}")


@dataclasses.dataclass(frozen=True)
class Array(StoredArray):
    """`places` has each chunk's file, offset and length. The length may include padding."""

    places: tuple[tuple[str, int, int], ...] = ()
    is_raw = False

    def files(self, name: str) -> list[str]:
        return [file for file, _, _ in self.places]

    @classmethod
    def from_json(cls, record: Mapping[str, Any], **more: Any) -> Self:
        places = tuple((file, offset, length) for file, offset, length, _ in record["chunks"])
        checksums = [checksum for *_, checksum in record["chunks"]]
        stored = super().from_json({**record, "checksums": checksums, "header": ""}, places=places)
        for file, offset, length in places:
            _files.check_name(file)
            if not all(type(n) is int and n >= 0 for n in (offset, length)):
                raise ValueError(f"impossible offset {offset!r} or length {length!r}")
            if length < stored.chunk_bytes:
                raise ValueError(f"the shape {stored.shape} needs more bytes than its chunks have")
        return stored


class Reader:
    """An `_arrays.Reader`. `sizes` are those of the files that are there."""

    def __init__(
        self, folder: Location, arrays: Mapping[str, Any], sizes: Mapping[str, int]
    ) -> None:
        self._folder, self._arrays, self._sizes = folder, arrays, sizes
        self._lengths = collections.Counter[str]()
        for stored in arrays.values():
            for file, _, length in stored.places:
                self._lengths[file] += length

    def check_files(self, name: str) -> None:
        for file in self._arrays[name].files(name):
            _files.check_size(self._folder / file, self._lengths[file], self._sizes.get(file))

    def verify(self, name: str) -> None:
        for number in range(len(self._arrays[name].places)):
            self._chunk(self._arrays[name], number)

    def read(self, targets: Mapping[str, Target]) -> list[Any]:
        return [functools.partial(self._part, self._arrays[name]) for name in targets]

    def _part(self, stored: Array, bounds: Bounds) -> np.ndarray:
        out = np.empty(_chunks.shape_of(bounds), stored.dtype)

        def fill(chunk: tuple[int, str, Bounds]) -> None:
            number, _, cell = chunk
            part = _chunks.overlap(cell, bounds) or ()
            block = self._chunk(stored, number)
            out[_chunks.index_in(part, bounds)] = block[_chunks.index_in(part, cell)]

        _files.in_threads(fill, stored.chunks(bounds))
        return out

    def _chunk(self, stored: Array, number: int) -> np.ndarray:
        name, offset, length = stored.places[number]
        try:
            with (self._folder / name).open("rb") as file:
                file.seek(offset)
                data = file.read(length)
        except OSError as error:
            raise _files.unreadable(self._folder / name, error) from error
        _files.check(self._folder / name, stored.checksums[number], _files.checksum(data))
        block = np.frombuffer(data, np.uint8, stored.chunk_bytes)
        return block.view(stored.dtype).reshape(stored.chunk_shape)
