"""From the user's data to the batches of a step.

There is a `Loader` for each kind of data, of which those for arrays and a `Dataset` are here.
`Loader.batches` reads an epoch from any `Position`. Of several processes, each reads only its
shard of a batch, and the shards are joined into global arrays.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypedDict

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import array_type
from jaxfluid.data._dataset import Dataset
from jaxfluid.data._digests import tree_digest
from jaxfluid.distributed import gather, process_count
from jaxfluid.errors import ArgumentError
from jaxfluid.sharding import Layout, join_batch, padded_height

Data: TypeAlias = PyTree | Dataset | Iterable[PyTree] | Callable[..., Iterable[PyTree]]
Batch = tuple[PyTree, ...]  # the arguments of loss_fn after `net`
Batches = Generator[Batch, None, None]
Shards = Generator[tuple[Batch, list[int]], None, None]  # own rows, and every process's count
Share = Callable[[int], slice]  # from a batch's size to the rows of it that this process takes


@dataclass
class Position:
    """The next batch to read. Both count from 0."""

    epoch: int = 0
    batch: int = 0
    # If an iterable's own state says the same: that of each process, as `Loader.state` gave it.
    iterators: list[str] | None = field(default=None, kw_only=True)


class Size(NamedTuple):
    """How much an epoch holds, where that is known."""

    samples: int | None
    batches: int | None


class Seen(TypedDict, total=False):
    """Digests of an iterable's epoch 0, taken as it goes by, since it cannot be read ahead."""

    batches: list[str]  # of the first ones
    whole_epoch: list[int] | None  # once it has ended: its number of batches, and their rows
    iterator: str | None  # the state from which an iterator that has one gave the first batch
    samples: list[str]  # of a few of an indexed dataset's


@dataclass
class Loader(abc.ABC):
    """The batches of one kind of data. Every process must make the same calls."""

    name: str
    layout: Layout
    batch_size: int | None  # None if the data comes in batches

    def batches(self, position: Position) -> Generator[tuple[Batch, int], None, None]:
        """The rest of the epoch from `position`: each global batch, and its number of rows."""
        if process_count() == 1:
            with contextlib.closing(self._read(position.epoch, position.batch)) as batches:
                yield from ((batch, rows_in(batch)) for batch in batches)
        else:
            with contextlib.closing(self._read_shards(position.epoch, position.batch)) as shards:
                for shard, counts in shards:
                    yield join_batch(shard, counts, self.layout), sum(counts)

    def state(self) -> str | None:
        """Where this process's iterator stands after the latest batch, if it can tell."""
        return None

    def size(self) -> Size:
        """The size of an epoch. Asking for it checks the data."""
        return self._own_size() if process_count() == 1 else self._agreed_size

    def order(self) -> dict[str, int | None]:
        """What fixes the data's order, beside the seed and the batch size, under readable names."""
        return {f"the number of {unit}": count for unit, count in self.size()._asdict().items()}

    @abc.abstractmethod
    def first(self) -> Batch:
        """A batch to take shapes from, without using it up."""

    def example(self) -> Batch:
        """Like `first`, but it never draws from an iterable, and may be `abstract` or empty."""
        return self.first()

    @abc.abstractmethod
    def digest(self) -> str | None:
        """A digest of all the data, if it is at hand."""

    def seen(self) -> Seen:
        """What stands in for `digest` where the data is not at hand."""
        return {}

    def difference(self, seen: Seen) -> str | None:
        """Puts into words how the data differs from what an earlier run has `seen`, if it does."""
        return None

    @abc.abstractmethod
    def _own_size(self) -> Size: ...

    @abc.abstractmethod
    def _read(self, epoch: int, start: int) -> Batches: ...

    @abc.abstractmethod
    def _read_shards(self, epoch: int, start: int) -> Shards: ...

    @functools.cached_property
    def _agreed_size(self) -> Size:
        own = self._own_size()
        words = gather(np.array([count or 0 for count in own], np.uint64).view(np.uint32))
        samples, batches = words.view(np.uint64).T.tolist()
        if len(set(samples)) > 1:
            raise ArgumentError(
                f"{self.name} has {samples} samples in the processes. Give each the same arrays "
                "or files, from which it takes its share, or else an iterable of its own batches."
            )
        return Size(own.samples, max(batches) if all(batches) else None)


@dataclass
class SampleLoader(Loader):
    """Batches and shuffles samples. All processes have the same, and each takes its rows."""

    batch_size: int
    seed: int | None
    samples: Sized

    @abc.abstractmethod
    def _read(self, epoch: int, start: int, share: Share = slice) -> Batches: ...

    def _own_size(self) -> Size:
        return Size(len(self.samples), -(-len(self.samples) // self.batch_size))

    def _rows(self, epoch: int, start: int, share: Share) -> Iterator[range | np.ndarray]:
        """This process's samples of each batch, for data that can be read in any order."""
        samples, order = len(self.samples), None
        if self.seed is not None:
            order = np.random.default_rng([self.seed, epoch]).permutation(samples)
        for i in range(start * self.batch_size, samples, self.batch_size):
            rows = range(i, min(i + self.batch_size, samples))
            own = rows[share(len(rows))]
            yield own if order is None else order[own.start : own.stop]

    def _read_shards(self, epoch: int, start: int) -> Shards:
        samples, size = self.size().samples or 0, self.batch_size
        process, processes = jax.process_index(), process_count()

        def edges(rows: int) -> list[int]:
            """Where each process's rows begin, so that they lie on its devices, then the end."""
            room = padded_height(rows, self.layout.size) // processes
            return [min(room * i, rows) for i in range(processes + 1)]

        def share(rows: int) -> slice:
            return slice(*edges(rows)[process : process + 2])

        with contextlib.closing(self._read(epoch, start, share)) as shards:
            for first, shard in zip(range(start * size, samples, size), shards, strict=True):
                yield shard, np.diff(edges(min(size, samples - first))).tolist()


@dataclass
class ArrayLoader(SampleLoader):
    columns: list[np.ndarray]
    structure: jax.tree_util.PyTreeDef

    def __str__(self) -> str:
        return f"({', '.join(map(array_type, self.columns))})"

    def first(self) -> Batch:
        return self._take(slice(self.batch_size))

    def digest(self) -> str:
        return tree_digest(self._take(slice(None)))

    def _read(self, epoch: int, start: int, share: Share = slice) -> Batches:
        for rows in self._rows(epoch, start, share):
            yield self._take(slice(rows.start, rows.stop) if isinstance(rows, range) else rows)

    def _take(self, rows: slice | np.ndarray) -> Batch:
        return self.structure.unflatten([column[rows] for column in self.columns])


@dataclass
class DatasetLoader(SampleLoader):
    samples: Dataset

    def __str__(self) -> str:
        return repr(self.samples)

    def order(self) -> dict[str, int | None]:
        buffer = min(self.samples.shuffle_buffer, len(self.samples))
        return super().order() | ({} if self.seed is None else {"shuffle_buffer": buffer})

    def first(self) -> Batch:
        with contextlib.closing(self.samples.batches(self.batch_size)) as stream:
            return as_batch(next(stream))

    def digest(self) -> str:
        return self.samples._digest()

    def _read(self, epoch: int, start: int, share: Share = slice) -> Batches:
        stream = self.samples.batches(
            self.batch_size, seed=self.seed, epoch=epoch, start=start, share=share
        )
        with contextlib.closing(stream):
            yield from map(as_batch, stream)


def as_batch(item: PyTree) -> Batch:
    return tuple(item) if isinstance(item, tuple | list) else (item,)


def as_column(values: object) -> np.ndarray:
    """`values` in NumPy, to which Paddle gives the bits of bfloat16 as uint16."""
    array = np.asarray(values)
    is_bits = array.dtype == np.uint16 and "bfloat16" in str(getattr(values, "dtype", ""))
    return array.view(jax.dtypes.bfloat16) if is_bits else array


def rows_in(batch: Batch) -> int:
    """The length of the first array, or 1 where there is none."""
    return next((len(x) for x in _pytrees.leaves(batch) if getattr(x, "ndim", 0)), 1)
