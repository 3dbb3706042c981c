"""Cuts an array that lies on several devices into the chunks of a checkpoint, one at a time.

Chunks do not depend on the devices, so a few straddle the shards of two processes. Those parts
are handed over in files, and the first of the processes writes the chunk.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid._files import bytes_of
from jaxfluid.checkpoint import _files, _zarr
from jaxfluid.checkpoint._process_group import ProcessGroup
from jaxfluid.checkpoint._zarr import Index, IndexRange


@dataclasses.dataclass(frozen=True)
class Shards:
    """One process's view of a sharded array. It gives the chunks that this process is to write."""

    shape: tuple[int, ...]
    dtype: np.dtype
    ranges: list[IndexRange]  # Every distinct shard.
    local: dict[IndexRange, jax.Array | np.ndarray]  # Those this process answers for, maybe padded.
    handed: dict[IndexRange, tuple[Path, str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, array: jax.Array, shape: tuple[int, ...]) -> "Shards":
        """The leading `shape` of `array`, which leaves out any padding."""
        holders: dict[
            IndexRange, int
        ] = {}  # Of the copies of a shard, the first process's is written.
        indices: Mapping[Any, Any] = array.sharding.devices_indices_map(array.shape)
        for device, index in indices.items():
            bounds = _zarr.range_of(index, shape)
            holders[bounds] = min(device.process_index, holders.get(bounds, device.process_index))
        local: dict[IndexRange, jax.Array | np.ndarray] = {}
        for shard in array.addressable_shards:
            bounds = _zarr.range_of(shard.index, shape)
            if holders[bounds] == shard.device.process_index and bounds not in local:
                # On a CPU this is a view. Elsewhere it would be a copy, which JAX would keep.
                is_cpu = shard.device.platform == "cpu"
                local[bounds] = np.asarray(shard.data) if is_cpu else shard.data
        return cls(shape, array.dtype, sorted(holders), local)

    def copy(self) -> "Shards":
        """The same, in host memory of its own."""
        local: dict[IndexRange, jax.Array | np.ndarray] = {
            bounds: self._read(bounds, bounds).copy() for bounds in self.local
        }
        return dataclasses.replace(self, local=local)

    def writes(self, index: Index) -> bool:
        """Whether the chunk at `index` is this process's to write."""
        return next(self._parts(index))[0] in self.local

    def __getitem__(self, index: Index) -> np.ndarray:
        chunk = _zarr.range_of(index, self.shape)
        parts = list(self._parts(index))
        if len(parts) == 1:
            return self._read(*parts[0])
        block = np.empty(_zarr.shape_of(chunk), self.dtype)
        for shard, part in parts:
            block[_zarr.within(part, chunk)] = self._read(shard, part)
        return block

    def to_hand_over(self) -> Iterator[tuple[IndexRange, np.ndarray]]:
        """What this process holds of the chunks that others write."""
        for _, index in _zarr.StoredArray.plan(self).cells():
            if not self.writes(index):
                for shard, part in self._parts(index):
                    if shard in self.local:
                        yield part, self._read(shard, part)

    def _parts(self, index: Index) -> Iterator[tuple[IndexRange, IndexRange]]:
        """Each shard that the chunk at `index` meets, and what they have in common."""
        chunk = _zarr.range_of(index, self.shape)
        for shard in self.ranges:
            if (part := _zarr.overlap(chunk, shard)) is not None:
                yield shard, part

    def _read(self, shard: IndexRange, part: IndexRange) -> np.ndarray:
        if shard not in self.local:
            data = _files.read(*self.handed[part])
            return np.frombuffer(data, self.dtype).reshape(_zarr.shape_of(part))
        return np.asarray(self.local[shard][_zarr.within(part, shard)])


Arrays = Mapping[str, np.ndarray | Shards]


def hand_over(arrays: Arrays, folder: Path, group: ProcessGroup) -> Arrays:
    """Passes parts between the processes, so that each can read all the chunks that it writes."""
    if group.size == 1:
        return arrays
    scratch = folder / _zarr.SCRATCH
    scratch.mkdir(exist_ok=True)
    sharded = {name: array for name, array in arrays.items() if isinstance(array, Shards)}
    given: list[object] = []
    for name, array in sharded.items():
        for part, block in array.to_hand_over():
            data = bytes_of(block)
            file = f"part-{group.rank}-{len(given)}"
            (scratch / file).write_bytes(data)
            given.append([name, part, file, _files.checksum(data)])
    handed: dict[str, dict[IndexRange, tuple[Path, str]]] = {name: {} for name in sharded}
    for parts in group.exchange(given):
        for name, part, file, checksum in parts:
            handed[name][tuple(map(tuple, part))] = scratch / file, checksum
    return {**arrays, **{n: dataclasses.replace(a, handed=handed[n]) for n, a in sharded.items()}}
