"""Writes arrays a few MiB at a time, hashing each chunk, so that memory does not grow."""

import json
import math
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxfluid._files import bytes_of
from jaxfluid.checkpoint import _files, _zarr
from jaxfluid.checkpoint._process_group import ProcessGroup
from jaxfluid.checkpoint._shards import Arrays, Shards
from jaxfluid.checkpoint._zarr import Chunk, StoredArray

_COPYING_THREADS = 2  # Each holds up to two copies of a chunk.
_SHARED_FILE_BYTES = 8 << 20

# The array and index of a chunk, and the size to which Zarr pads its bytes.
_Blocks = dict[str, tuple[np.ndarray | Shards, _zarr.Index, int]]


class Writer:
    """Writes this process's share of one folder. No thread outlives its `with` block."""

    def __init__(self, folder: Path, group: ProcessGroup) -> None:
        from jaxfluid.checkpoint._store import Store  # Loading needs no TensorStore.

        self._folder = folder
        self._group = group
        self._store = Store(folder)
        self._arrays: dict[str, StoredArray] = {}
        self._copying = ThreadPoolExecutor(_COPYING_THREADS)
        self._flushing = ThreadPoolExecutor(_zarr.THREADS)
        self._writes: list[Future[tuple[Any, dict[str, Chunk]]]] = []
        self._flushes: list[Future[None]] = []

    def start(self, arrays: Arrays) -> None:
        """Begins to write `arrays`, which must not change until `finish` returns."""
        shared: _Blocks = {}
        shared_bytes = 0
        for name, array in arrays.items():
            stored = self._arrays[name] = StoredArray.plan(array)
            is_large = math.prod(array.shape) * array.dtype.itemsize > _zarr.SMALL_BYTES
            for cell, index in stored.cells():
                if not (array.writes(index) if isinstance(array, Shards) else self._group.leads):
                    continue
                blocks: _Blocks = {f"{name}/{cell}": (array, index, stored.chunk_bytes)}
                if is_large:
                    self._submit(f"{_zarr.LARGE}/{name}/{cell}-", blocks)
                else:
                    shared |= blocks
                    shared_bytes += stored.chunk_bytes
            if shared_bytes >= _SHARED_FILE_BYTES:
                self._submit(f"{_zarr.SMALL}/", shared)
                shared, shared_bytes = {}, 0
        if shared:
            self._submit(f"{_zarr.SMALL}/", shared)

    def finish(self) -> dict[str, StoredArray]:
        """Waits for the arrays, indexes them, and returns what is needed to read them."""
        written = [write.result() for write in self._writes]
        parts = [part for part, _ in written]
        if parts and not self._group.leads:
            self._store.publish(parts, self._group.rank)
        if self._group.size > 1:  # Only the process that wrote a file can be sure to flush it.
            self._wait_for_disk()
        shares = self._group.exchange(
            {k: chunk for _, some in written for k, chunk in some.items()}
        )
        chunks = {key: Chunk(*chunk) for share in shares for key, chunk in share.items()}
        if self._group.leads:
            self._index(parts, [rank for rank, share in enumerate(shares) if rank and share])
        self._wait_for_disk()
        return {
            name: stored.with_chunks(chunks[f"{name}/{cell}"] for cell, _ in stored.cells())
            for name, stored in self._arrays.items()
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._copying.shutdown(cancel_futures=True)
        self._flushing.shutdown(cancel_futures=True)

    def _wait_for_disk(self) -> None:
        for flush in self._flushes:
            flush.result()

    def _index(self, parts: list[Any], ranks: list[int]) -> None:
        if parts or ranks:
            headers = {
                f"{name}/.zarray": json.dumps(stored.header(), separators=(",", ":")).encode()
                for name, stored in self._arrays.items()
            }
            self._store.finish(parts, headers, ranks)
        if (scratch := self._folder / _zarr.SCRATCH).exists():
            shutil.rmtree(scratch)

    def _submit(self, prefix: str, blocks: _Blocks) -> None:
        self._writes.append(self._copying.submit(self._write, prefix, blocks))

    def _write(self, prefix: str, blocks: _Blocks) -> tuple[Any, dict[str, Chunk]]:
        digests = {}

        def values() -> Iterator[tuple[str, bytes]]:
            for key, (array, index, size) in blocks.items():
                data = bytes_of(array[index])
                padding = bytes(size - len(data))
                digests[key] = _files.digest(data, padding)
                yield key, b"".join([data, padding])

        part = self._store.write(prefix, values())
        path = self._folder / part.file
        # Keeps the disk busy while later chunks are still being copied.
        self._flushes.append(self._flushing.submit(_files.flush, path))
        # TensorStore pads a large file to whole pages. That counts as part of its last chunk.
        lengths = {key: size for key, (*_, size) in blocks.items()}
        last = max(blocks, key=part.offsets.__getitem__)
        with path.open("rb") as file:
            file.seek(part.offsets[last] + lengths[last])
            tail = file.read()
        digests[last].update(tail)
        lengths[last] += len(tail)
        return part, {
            key: Chunk(part.file, part.offsets[key], lengths[key], digests[key].hexdigest())
            for key in blocks
        }
