"""Batches for a step: whole in a lone process, else joined from each process's own share."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxfluid import _pytrees, distributed
from jaxfluid.errors import ArgumentError
from jaxfluid.sharding import Layout, MeshLike, as_layout, join_batch, padded_height
from jaxfluid.trainer._sources import Arrays, Batch, Files, Loader, Source, rows_in

Counted = Generator[tuple[Batch, int], None, None]  # with the rows of the global batch


def shared_layout(mesh: MeshLike, params: Any = None) -> Layout:
    """What `mesh` stands for, refused unless every process has an equal run of its devices."""
    layout, processes = as_layout(mesh, like=params), distributed.process_count()
    owners = [device.process_index for device in layout.mesh.devices]
    if owners != np.repeat(range(processes), len(owners) // processes).tolist():
        raise ArgumentError(
            f"mesh has devices of the processes {owners}, but there are {processes} processes. "
            "Give it as many devices of each, in order, or leave it out."
        )
    return layout


@dataclass(frozen=True)
class Feed:
    """The global batches of `source`. Every process must make the same calls."""

    name: str
    source: Source
    layout: Layout

    def size(self) -> dict[str, int | None]:
        """Counts of "samples" and "batches" in an epoch, where known. It checks the data."""
        return self.source.size() if distributed.process_count() == 1 else self._agreed_size

    def batches(self, epoch: int, start: int = 0) -> Counted:
        """The batches of `epoch`, from number `start` on."""
        if distributed.process_count() == 1:
            with contextlib.closing(self.source.batches(epoch, start)) as batches:
                yield from ((batch, rows_in(batch)) for batch in batches)
            return
        if isinstance(self.source, Loader):
            shares = self._own_batches(epoch, start)
        else:
            shares = self._own_rows(self.source, epoch, start)
        with contextlib.closing(shares):
            for rows, counts in shares:
                yield join_batch(rows, counts, self.layout), sum(counts)

    @functools.cached_property
    def _agreed_size(self) -> dict[str, int | None]:
        size = self.source.size()
        counts = [size["samples"] or 0, size["batches"] or 0]
        words = distributed.gather(np.array(counts, np.uint64).view(np.uint32))
        samples, batches = words.view(np.uint64).T.tolist()
        if len(set(samples)) > 1:
            raise ArgumentError(
                f"{self.name} has {samples} samples in the processes. Give each the same arrays "
                "or files, from which it takes its share, or else an iterable of its own batches."
            )
        return {"samples": size["samples"], "batches": max(batches) if all(batches) else None}

    def _own_rows(
        self, source: Arrays | Files, epoch: int, start: int
    ) -> Generator[tuple[Batch, list[int]], None, None]:
        samples, size = self.size()["samples"] or 0, source.batch_size
        process = jax.process_index()

        def share(rows: int) -> slice:
            return slice(*self._edges(rows)[process : process + 2])

        with contextlib.closing(source.batches(epoch, start, share)) as batches:
            for first, batch in zip(range(start * size, samples, size), batches, strict=True):
                yield batch, np.diff(self._edges(min(size, samples - first))).tolist()

    def _edges(self, rows: int) -> list[int]:
        """Where each process's rows begin, so that they lie on its own devices, then the end."""
        processes = distributed.process_count()
        room = padded_height(rows, self.layout.size) // processes
        return [min(room * process, rows) for process in range(processes + 1)]

    def _own_batches(
        self, epoch: int, start: int
    ) -> Generator[tuple[Batch, list[int]], None, None]:
        """A process whose batches have run out adds no rows, until those of all have."""
        with contextlib.closing(self.source.batches(epoch)) as batches:
            batch: Batch = ()
            for number in itertools.count():
                own = next(batches, None)
                if own is None:
                    batch = _pytrees.tree_map(lambda column: column[:0], batch)
                else:
                    batch = _pytrees.tree_map(np.asarray, own)
                counts = self._count(batch)
                if not any(counts):
                    break
                if number >= start:
                    yield batch, counts
        if number < start:
            raise ArgumentError(
                f"Cannot resume after batch {start} of epoch {epoch}: {self.name} ended after "
                f"{number}. Pass the data that the checkpoint was trained on."
            )

    def _count(self, batch: Batch) -> list[int]:
        narrow = jax.dtypes.canonicalize_dtype
        row = str(_pytrees.tree_map(lambda x: f"{narrow(x.dtype)}{list(x.shape[1:])}", batch))
        own = np.array([rows_in(batch), zlib.crc32(row.encode())], np.uint32)
        counts, digests = distributed.gather(own).T.tolist()
        if len(set(digests)) > 1:
            raise ArgumentError(
                f"The rows of {self.name} are {row} in process {jax.process_index()}, but not in "
                "all processes. Their batches are joined, so pad them to the same shapes."
            )
        return counts
