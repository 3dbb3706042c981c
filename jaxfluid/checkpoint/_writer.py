"""Has Orbax write a flat dict of arrays, a batch at a time, and takes their checksums meanwhile.

It imports Orbax, so it is itself imported only inside `_orbax.opening`.
"""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore as ts

from jaxfluid import _compat
from jaxfluid._buckets import tensorstore_context
from jaxfluid._storage import Location
from jaxfluid.checkpoint import _chunks, _files
from jaxfluid.checkpoint._arrays import batches
from jaxfluid.checkpoint._chunks import Shape, StoredArray
from jaxfluid.checkpoint._encode import Leaf
from jaxfluid.checkpoint._orbax import MARK
from jaxfluid.checkpoint._process_group import ProcessGroup
from jaxfluid.errors import JaxfluidError

CHUNK_BYTES = 8 << 20
_SMALL_BYTES = 512 << 10
_BATCHES_AT_ONCE = 3
_handlers = ocp.type_handlers


def write(
    folder: Location, path: Any, leaves: Mapping[str, Leaf], group: ProcessGroup
) -> dict[str, StoredArray]:
    """Writes this process's share of `folder`, which Orbax calls `path`.

    The first process gets what the manifest is to say of each array.
    """
    handler = _Handler(folder, group)
    registry = _handlers.create_type_handler_registry((Leaf, handler), (jax.Array, handler.shards))
    tree = {name: leaf for name, leaf in leaves.items() if leaf.nbytes}  # Orbax refuses the others.
    options = ocp.options.MultiprocessingOptions(primary_host=handler.primary)
    with _as_os_errors():
        pytrees = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,
            use_compression=False,
            multiprocessing_options=options,
            type_handler_registry=registry,
            enable_pinned_host_transfer=False,
        )
        if tree:
            pytrees.save(path, args=ocp.args.PyTreeSave(tree, custom_metadata=MARK))
    shares = group.exchange({name: list(own.items()) for name, own in handler.checksums.items()})

    def finish(name: str) -> StoredArray:
        if not (leaf := leaves[name]).nbytes:
            return StoredArray(leaf.dtype, leaf.shape, ())
        if leaf.is_padded:
            with _as_os_errors():
                spec = _handlers.get_json_tspec_read(handler.infos[name], use_ocdbt=False)
                ts.open(spec).result().resize(exclusive_max=leaf.shape).result()
        checksums = dict(pair for share in shares for pair in share.get(name, ()))
        header = _files.checksum(_files.read(folder / name / _chunks.HEADER))
        in_order = tuple(checksums[number] for number in range(len(checksums)))
        return dataclasses.replace(handler.plans[name], checksums=in_order, header=header)

    names = list(leaves) if group.leads else []
    return dict(zip(names, _files.for_files(folder, finish, names), strict=True))


class _Handler(_handlers.NumpyHandler):  # type: ignore[name-defined]
    """Hands each `Leaf` to Orbax's own handler of its kind. Stock Orbax reads all as NumPy's."""

    def __init__(self, folder: Location, group: ProcessGroup) -> None:
        super().__init__(deepcopy_host_arrays=False)
        self._folder, self._group = folder, group
        self.shards = _handlers.ArrayHandler(
            use_replica_parallel=False, enable_write_sharding_file=False
        )
        self.primary = 0 if group.size > 1 else _compat.process_index()
        self.infos: dict[str, Any] = {}
        self.plans: dict[str, StoredArray] = {}
        self.checksums: dict[str, dict[int, str]] = {}

    async def serialize(self, values: Sequence[Leaf], infos: Any, args: Any = None) -> list[Any]:
        leaves = {info.name: leaf for info, leaf in zip(infos, values, strict=True)}
        # Small files are flushed afterwards, when they share the journal's commits.
        contexts = [
            tensorstore_context({"file_io_sync": flushes, "file_io_locking": {"mode": "none"}})
            for flushes in (False, True)
        ]
        for info in infos:
            is_large = leaves[info.name].nbytes > _SMALL_BYTES or self._group.size > 1
            self.infos[info.name] = info.replace(ts_context=contexts[is_large])
        sizes = {n: leaf.nbytes for n, leaf in leaves.items() if leaf.is_split or self._group.leads}
        running: list[Any] = []
        try:
            for batch in batches(sizes):
                arrays = {name: leaves[name].for_orbax() for name in batch}
                running.append(await self._start(arrays, leaves))
                if any(
                    leaves[name].dtype == _chunks.RECODED or leaves[name].is_padded
                    for name in batch
                ):
                    _wait(running[-1])  # as some chunks are hashed in their files
                for name, array in arrays.items():
                    self._hash(name, array)
                del arrays, array
                # A large array may have been copied to the host, so it is written alone.
                limit = _BATCHES_AT_ONCE if sizes[batch[0]] <= 8 * CHUNK_BYTES else 1
                while len(running) >= limit:
                    _wait(running.pop(0))
            while running:
                _wait(running.pop(0))
        finally:
            for future in (future for futures in running for future in futures):
                with contextlib.suppress(Exception):  # The first failure is the one to report.
                    future.result()
        return []

    async def _start(self, arrays: Mapping[str, Any], leaves: Mapping[str, Leaf]) -> list[Any]:
        whole: list[tuple[Any, Any, Any]] = []
        split: list[tuple[Any, Any, Any]] = []
        for name, array in arrays.items():
            leaf, info = leaves[name], self.infos[name]
            shard = array.sharding.shard_shape(array.shape) if leaf.is_split else array.shape
            args, chunk_shape = _chunking(info, array, shard)
            self.plans[name] = StoredArray(leaf.dtype, leaf.shape, chunk_shape)
            (split if leaf.is_split else whole).append((array, info, args))
        futures = []
        if split:
            futures += await self.shards.serialize(*zip(*split, strict=True))
        if whole and self.primary == 0:
            futures += await super().serialize(*zip(*whole, strict=True))
        elif whole:  # Orbax's handler writes only in process 0, and this one saves alone.
            for array, info, args in whole:
                store = await ts.open(_spec(info, array, array.shape, args), create=True)
                await store.write(array)
        return futures

    def _hash(self, name: str, array: Any) -> None:
        if isinstance(array, jax.Array):
            parts: Any = _chunks.distinct_shards(array, written=True)
        else:
            parts = [(_chunks.bounds_of((), array.shape), array)]
        self.checksums[name] = {
            number: checksum
            for part in parts
            for number, (_, checksum) in self.plans[name]
            .hash_part(self._folder / name, *part)
            .items()
        }


def _wait(futures: Sequence[Any]) -> None:
    for future in futures:
        future.result()


def _chunking(info: Any, array: Any, shard: Shape) -> tuple[Any, Shape]:
    """Orbax's arguments for an array, and the chunks that it will make.

    Those divide a shard evenly, so a size with a large prime factor needs larger chunks, or it
    would get a file for every row.
    """
    itemsize, limit = array.dtype.itemsize, CHUNK_BYTES
    while limit < math.prod(shard) * itemsize:
        args = ocp.SaveArgs(chunk_byte_size=limit)
        chunk = tuple(_spec(info, array, shard, args)["metadata"]["chunks"])
        if 16 * math.prod(chunk) * itemsize >= CHUNK_BYTES:
            return args, chunk
        limit *= 2
    return ocp.SaveArgs(), shard


def _spec(info: Any, array: Any, shard: Shape, args: Any) -> dict[str, Any]:
    return _handlers.get_json_tspec_write(info, False, array.shape, shard, array.dtype, arg=args)


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """TensorStore reports a full disk as a ValueError, with the number in its text."""
    try:
        yield
    except JaxfluidError:
        raise
    except ValueError as error:
        if match := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise OSError(str(error).partition(" [source locations")[0]) from error
