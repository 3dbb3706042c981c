"""From the user's data to the batches of a step.

`make_loader` picks a `Loader` for arrays, for a `Dataset` or for an iterable of batches, and
`Loader.batches` reads an epoch from any `Position`. Of several processes, each reads only its
shard of a batch, and the shards are joined into global arrays.
"""

import abc
import contextlib
import functools
import inspect
import itertools
import os
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypedDict

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import array_type
from jaxfluid.data._dataset import Dataset
from jaxfluid.data._digests import abstract, rows_digest, tree_digest
from jaxfluid.distributed import gather, process_count
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.sharding import Layout, join_batch, padded_height

Data: TypeAlias = PyTree | Dataset | Iterable[PyTree] | Callable[..., Iterable[PyTree]]
Batch = tuple[PyTree, ...]  # the arguments of loss_fn after `net`
_Batches = Generator[Batch, None, None]
_Shards = Generator[tuple[Batch, list[int]], None, None]  # own rows, and every process's count
_Share = Callable[[int], slice]  # from a batch's size to the rows of it that this process takes

_FIRST_BATCHES = 64  # how many of an iterable's batches a resume compares one by one
_END = "end"  # follows their digests if the epoch has no more


@dataclass
class Position:
    """The next batch to read. Both count from 0."""

    epoch: int = 0
    batch: int = 0


class Size(NamedTuple):
    """How much an epoch holds, where that is known."""

    samples: int | None
    batches: int | None


class Seen(TypedDict, total=False):
    """Digests of an iterable's epoch 0, taken as it goes by, since it cannot be read ahead."""

    batches: list[str]  # of the first ones
    whole_epoch: list[int] | None  # once it has ended: its number of batches, and their rows


def make_loader(
    name: str, data: Data, layout: Layout, batch_size: int | None, seed: int | None, *, track: bool
) -> "Loader":
    """The loader for `data`, which messages call `name`.

    `batch_size` and `seed`, which shuffles unless it is None, apply to arrays and datasets.
    `track` has an iterable note what it has `seen`, for a resume to compare.
    """
    if isinstance(data, Dataset):
        if batch_size is None:
            raise ArgumentError(f"{name} is a Dataset, but batch_size is None. Give a batch size.")
        return _DatasetLoader(name, layout, batch_size, seed, data)
    if _is_arrays(data, batch_size):
        columns, structure = _columns(name, data)
        size = batch_size or len(columns[0])
        return _ArrayLoader(name, layout, size, seed, columns[0], columns, structure)
    if isinstance(data, str | bytes | os.PathLike):
        raise ArgumentTypeError(
            f"{name} is the path {data!r}. To read files, pass Dataset(path, parser)."
        )
    if isinstance(data, Iterable) or callable(data) or hasattr(data, "__getitem__"):
        return _IterableLoader(name, layout, None, data, track)
    raise ArgumentTypeError(
        f"{name} is of type {type(data).__name__}. Pass arrays, a Dataset, an iterable of "
        "batches, or a function that returns one."
    )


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
                yield from ((batch, _rows_in(batch)) for batch in batches)
        else:
            with contextlib.closing(self._read_shards(position.epoch, position.batch)) as shards:
                for shard, counts in shards:
                    yield join_batch(shard, counts, self.layout), sum(counts)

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
    def _read(self, epoch: int, start: int) -> _Batches: ...

    @abc.abstractmethod
    def _read_shards(self, epoch: int, start: int) -> _Shards: ...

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
class _SampleLoader(Loader):
    """Batches and shuffles samples. All processes have the same, and each takes its rows."""

    batch_size: int
    seed: int | None
    samples: Sized

    @abc.abstractmethod
    def _read(self, epoch: int, start: int, share: _Share = slice) -> _Batches: ...

    def _own_size(self) -> Size:
        return Size(len(self.samples), -(-len(self.samples) // self.batch_size))

    def _read_shards(self, epoch: int, start: int) -> _Shards:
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
class _ArrayLoader(_SampleLoader):
    columns: list[np.ndarray]
    structure: jax.tree_util.PyTreeDef

    def __str__(self) -> str:
        return f"({', '.join(map(array_type, self.columns))})"

    def first(self) -> Batch:
        return self._take(slice(self.batch_size))

    def digest(self) -> str:
        return tree_digest(self._take(slice(None)))

    def _read(self, epoch: int, start: int, share: _Share = slice) -> _Batches:
        samples, order = len(self.samples), None
        if self.seed is not None:
            order = np.random.default_rng([self.seed, epoch]).permutation(samples)
        for i in range(start * self.batch_size, samples, self.batch_size):
            rows = range(i, min(i + self.batch_size, samples))
            own = rows[share(len(rows))]
            span = slice(own.start, own.stop)
            yield self._take(span if order is None else order[span])

    def _take(self, rows: slice | np.ndarray) -> Batch:
        return self.structure.unflatten([column[rows] for column in self.columns])


@dataclass
class _DatasetLoader(_SampleLoader):
    samples: Dataset

    def __str__(self) -> str:
        return repr(self.samples)

    def order(self) -> dict[str, int | None]:
        buffer = min(self.samples.shuffle_buffer, len(self.samples))
        return super().order() | ({} if self.seed is None else {"shuffle_buffer": buffer})

    def first(self) -> Batch:
        with contextlib.closing(self.samples.batches(self.batch_size)) as stream:
            return _as_batch(next(stream))

    def digest(self) -> str:
        return self.samples._digest()

    def _read(self, epoch: int, start: int, share: _Share = slice) -> _Batches:
        stream = self.samples.batches(
            self.batch_size, seed=self.seed, epoch=epoch, start=start, share=share
        )
        with contextlib.closing(stream):
            yield from map(_as_batch, stream)


@dataclass
class _IterableLoader(Loader):
    """The user's own batches, drawn on the caller's thread, since they may not be safe off it.

    Each of several processes has batches of its own, which are its shards.
    """

    data: Iterable[PyTree] | Callable[..., Iterable[PyTree]]
    track: bool
    _first_digests: list[str] = field(default_factory=list)
    _whole_epoch: list[int] | None = None
    _example: Batch | None = None

    def __str__(self) -> str:
        return getattr(self.data, "__name__", type(self.data).__name__)

    def first(self) -> Batch:
        batches = self._open(0)
        for batch in batches:
            if isinstance(self.data, Iterator):
                self.data = itertools.chain([batch], batches)
            return batch
        raise self._empty(0)

    def _own_size(self) -> Size:
        count = None
        if isinstance(self.data, Sized):
            with contextlib.suppress(TypeError):  # streaming loaders have a __len__ that raises
                count = len(self.data)
        if count == 0:
            raise self._empty(0)
        return Size(None, count)

    def _read(self, epoch: int, start: int) -> _Batches:
        batches = self._open(epoch)
        if self.track and epoch == 0 and process_count() == 1:
            batches = self._tracked(batches)
        count = 0
        for count, batch in enumerate(batches, 1):
            if self.track and self._example is None:
                self._example = abstract(batch)
            if count > start:
                yield batch
        self._check_reached(epoch, start, count)
        if not count:
            raise self._empty(epoch)

    def _read_shards(self, epoch: int, start: int) -> _Shards:
        """A process whose batches have run out adds no rows, until those of all have."""
        with contextlib.closing(self._read(epoch, 0)) as batches:
            shard: Batch = ()
            for count in itertools.count():
                if (own := next(batches, None)) is None:
                    shard = _pytrees.tree_map(lambda column: column[:0], shard)
                else:
                    shard = _pytrees.tree_map(np.asarray, own)
                if not any(counts := self._gather_counts(shard)):
                    break
                if count >= start:
                    yield shard, counts
        self._check_reached(epoch, start, count)

    def _gather_counts(self, shard: Batch) -> list[int]:
        narrow = jax.dtypes.canonicalize_dtype
        row = str(_pytrees.tree_map(lambda x: f"{narrow(x.dtype)}{list(x.shape[1:])}", shard))
        own = np.array([_rows_in(shard), zlib.crc32(row.encode())], np.uint32)
        counts, digests = gather(own).T.tolist()
        if len(set(digests)) > 1:
            raise ArgumentError(
                f"The rows of {self.name} are {row} in process {jax.process_index()}, but not in "
                "all processes. Their batches are joined, so pad them to the same shapes."
            )
        return counts

    def _open(self, epoch: int) -> Iterator[Batch]:
        data = self.data
        if callable(data) and not isinstance(data, Iterable):
            data = data(epoch) if _takes_an_argument(data) else data()
        try:
            return map(_as_batch, data)
        except TypeError as error:
            raise ArgumentTypeError(
                f"{self.name} gave a value of type {type(data).__name__}, which cannot be "
                "iterated over. It must give batches."
            ) from error

    def _check_reached(self, epoch: int, start: int, count: int) -> None:
        if count < start:
            raise ArgumentError(
                f"Cannot resume after batch {start} of epoch {epoch}: {self.name} ended after "
                f"{count}. Pass the data that the checkpoint was trained on."
            )

    def _empty(self, epoch: int) -> ArgumentError:
        return ArgumentError(
            f"{self.name} gave no batches in epoch {epoch}. If it can be read only once, pass a "
            "function that returns a new iterable."
        )

    # The rest lets a resume tell whether these are still the same batches.

    def example(self) -> Batch:
        return self._example or ()

    def digest(self) -> str | None:
        is_at_hand = isinstance(self.data, list | tuple) and process_count() == 1
        return tree_digest(list(self._open(0))) if is_at_hand else None

    def seen(self) -> Seen:
        return {"batches": list(self._first_digests), "whole_epoch": self._whole_epoch}

    def difference(self, seen: Seen) -> str | None:
        # Epoch 0's files may be gone, and the run does not need them.
        with contextlib.suppress(Exception):
            if self._begins_otherwise(seen.get("batches", [])):
                return f"the first batches of {self.name} have changed"
        with contextlib.suppress(Exception):
            if self._has_other_samples(seen.get("whole_epoch")):
                return f"the content of {self.name} has changed"
        return None

    def _begins_otherwise(self, digests: list[str]) -> bool:
        """Whether epoch 0 no longer begins with these batches, as far as drawing them can tell."""
        self._first_digests = []
        if process_count() > 1 or not digests:
            self._example = abstract(self.first())
            return False
        once = isinstance(self.data, Iterator)
        found = self._draw(len(digests) if once else _FIRST_BATCHES)
        # The order does not count: two shuffles of a few batches may well be the same.
        if Counter(digests) <= found:
            self._first_digests = digests
            return False
        return found != {_END: 1} and (once or found == self._draw(_FIRST_BATCHES))

    def _has_other_samples(self, whole: list[int] | None) -> bool:
        """Whether all of epoch 0, in any order, differs from `whole`, and not by chance."""
        self._whole_epoch = whole
        if not whole or process_count() > 1 or isinstance(self.data, Iterator | list | tuple):
            return False

        def draw() -> list[int]:
            digests = list(map(rows_digest, itertools.islice(self._open(0), whole[0] + 1)))
            return [len(digests), sum(digests) % 2**64]

        found = draw()
        return found != whole and found[0] > 0 and found == draw()

    def _draw(self, count: int) -> Counter[str]:
        """The digests of the first batches, which are not used up."""
        batches = self._open(0)
        if isinstance(self.data, Iterator):
            self.data, batches = itertools.tee(batches)
        digests, self._example = Counter[str](), None
        for batch in itertools.islice(batches, count):
            self._example = self._example or abstract(batch)
            digests[tree_digest(batch)] += 1
        return digests if digests.total() == count else digests + Counter([_END])

    def _tracked(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The `batches` of epoch 0, whose digests it takes for `seen`."""
        self._first_digests, self._whole_epoch, self._example = [], None, None
        count = total = 0
        for count, batch in enumerate(batches, 1):
            total += rows_digest(batch)
            if count <= _FIRST_BATCHES:
                self._first_digests.append(tree_digest(batch))
            yield batch
        if count < _FIRST_BATCHES:
            self._first_digests.append(_END)
        self._whole_epoch = [count, total % 2**64]


def _is_arrays(data: Data, batch_size: int | None) -> bool:
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        return True
    # Without a batch size, a list of arrays is a list of batches.
    if isinstance(data, tuple) or (isinstance(data, list) and batch_size is not None):
        has_arrays = any(hasattr(x, "__array__") for x in data)
        return has_arrays and not any(isinstance(x, tuple) for x in data)
    return False


def _columns(name: str, data: PyTree) -> tuple[list[np.ndarray], jax.tree_util.PyTreeDef]:
    batch = _as_batch(dict(data) if isinstance(data, Mapping) else data)
    leaves, structure = _pytrees.flatten(batch, is_leaf=lambda x: isinstance(x, list))
    columns = [np.asarray(leaf) for leaf in leaves]
    if any(column.dtype.kind in "OSU" for column in columns):
        raise ArgumentTypeError(f"{name} holds text or Python objects. Convert them to numbers.")
    lengths = {len(column) if column.ndim else 0 for column in columns}
    if len(lengths) != 1 or 0 in lengths:
        raise ArgumentError(
            f"The arrays of {name} have shapes {[column.shape for column in columns]}. "
            "Their first axis counts the samples, so it must be the same, and at least 1."
        )
    return columns, structure


def _as_batch(item: PyTree) -> Batch:
    return tuple(item) if isinstance(item, tuple | list) else (item,)


def _rows_in(batch: Batch) -> int:
    """The length of the first array, or 1 where there is none."""
    return next((len(x) for x in _pytrees.leaves(batch) if getattr(x, "ndim", 0)), 1)


def _takes_an_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False
