"""One interface over the three kinds of data: arrays, a `Dataset`, and any iterable of batches."""

import contextlib
import inspect
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from itertools import chain, islice, tee
from typing import Any

import numpy as np

from jaxfluid import _pytrees
from jaxfluid._repr import array_type
from jaxfluid.data import Dataset, abstract, rows_digest, tree_digest
from jaxfluid.distributed import process_count
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.trainer._settings import Settings

Batch = tuple[Any, ...]  # the arguments of loss_fn after `net`
Batches = Generator[Batch, None, None]
Share = Callable[[int], slice]  # from a batch's size to the rows of it that this process takes

_OPENING = 64  # how many of a loader's first batches a resume compares
_END = "end"  # follows their digests if the epoch has no more


def as_sources(
    train_data: Any, eval_data: Any, settings: Settings
) -> "tuple[Source, Source | None]":
    """Wraps a Trainer's data, and refuses settings that cannot work with it."""
    batch_size, seed = settings.batch_size, settings.seed if settings.shuffle else None
    train = _source("train_data", train_data, batch_size, seed)
    if isinstance(train, Loader):
        train.keeps_track = bool(settings.save_dir or settings.step_save_dir)
    held_out = None if eval_data is None else _source("eval_data", eval_data, batch_size, None)
    if batch_size and isinstance(train, Loader) and isinstance(held_out, Loader | None):
        raise ArgumentError(
            f"batch_size is {batch_size}, but train_data is an iterable, whose items are taken as "
            "batches. Leave batch_size out, or pass a tuple of arrays."
        )
    if settings.eval_interval and held_out is None:
        raise ArgumentError("eval_interval is set, but there is no eval_data. Give some.")
    for data in (train_data, eval_data):
        for path in data.paths if isinstance(data, Dataset) else ():
            settings.check_history_is_outside(path, "is read as data")
    repeated = {"train_data": train_data}
    if settings.eval_interval or settings.keep_best or settings.patience:
        repeated["eval_data"] = eval_data
    for name, data in repeated.items():
        if isinstance(data, Iterator) and settings.epochs > 1:
            raise ArgumentError(
                f"{name} is a generator or an iterator, which can be read only once, but epochs "
                f"is {settings.epochs}. Pass the function that makes it, or a list."
            )
    return train, held_out


def _source(name: str, data: Any, batch_size: int | None, seed: int | None) -> "Source":
    if isinstance(data, Dataset):
        if batch_size is None:
            raise ArgumentError(f"{name} is a Dataset, but batch_size is None. Give a batch size.")
        return Files(data, batch_size, seed)
    if _is_arrays(data, batch_size):
        return _arrays(name, data, batch_size, seed)
    if isinstance(data, str | bytes | os.PathLike):
        raise ArgumentTypeError(
            f"{name} is the path {data!r}. To read files, pass Dataset(path, parser)."
        )
    if isinstance(data, Iterable) or callable(data) or hasattr(data, "__getitem__"):
        return Loader(name, data)
    raise ArgumentTypeError(
        f"{name} is of type {type(data).__name__}. Pass arrays, a Dataset, an iterable of "
        "batches, or a function that returns one."
    )


def rows_in(batch: Batch) -> int:
    """The batch size: the length of the first array, or 1 where there is none."""
    return next((len(x) for x in _pytrees.leaves(batch) if getattr(x, "ndim", 0)), 1)


@dataclass(frozen=True)
class Files:
    dataset: Dataset
    batch_size: int
    seed: int | None

    def __str__(self) -> str:
        return repr(self.dataset)

    def size(self) -> dict[str, int | None]:
        return _size(len(self.dataset), self.batch_size)

    def digest(self) -> str:
        return self.dataset._digest()

    def batches(self, epoch: int, start: int = 0, share: Share = slice) -> Batches:
        stream = self.dataset.batches(
            self.batch_size, seed=self.seed, epoch=epoch, start=start, share=share
        )
        with contextlib.closing(stream):
            yield from map(_arguments, stream)

    def first(self) -> Batch:
        with contextlib.closing(self.dataset.batches(self.batch_size)) as stream:
            return _arguments(next(stream))


@dataclass(frozen=True)
class Arrays:
    columns: list[np.ndarray]
    structure: Any
    batch_size: int
    seed: int | None

    def __str__(self) -> str:
        return f"({', '.join(map(array_type, self.columns))})"

    def size(self) -> dict[str, int | None]:
        return _size(len(self.columns[0]), self.batch_size)

    def digest(self) -> str:
        return tree_digest(self._take(slice(None)))

    def batches(self, epoch: int, start: int = 0, share: Share = slice) -> Batches:
        samples, order = len(self.columns[0]), None
        if self.seed is not None:
            order = np.random.default_rng([self.seed, epoch]).permutation(samples)
        for i in range(start * self.batch_size, samples, self.batch_size):
            rows = range(i, min(i + self.batch_size, samples))
            own = rows[share(len(rows))]
            span = slice(own.start, own.stop)
            yield self._take(span if order is None else order[span])

    def first(self) -> Batch:
        return self._take(slice(self.batch_size))

    def _take(self, rows: slice | np.ndarray) -> Batch:
        return self.structure.unflatten([column[rows] for column in self.columns])


@dataclass
class Loader:
    """The user's own batches. It runs on the caller's thread, since it may not be safe off it.

    Attributes:
        keeps_track: Whether to fill in the next three as the batches go by.
        opening: The digests of epoch 0's first batches.
        whole: Once that epoch has ended, its number of batches and the digest of its samples.
        example: The shapes and types of a batch.
    """

    name: str
    data: Any
    keeps_track: bool = False
    opening: list[str] = field(default_factory=list)
    whole: list[int] | None = None
    example: Batch | None = None

    def __str__(self) -> str:
        return getattr(self.data, "__name__", type(self.data).__name__)

    def size(self) -> dict[str, int | None]:
        count = None
        if isinstance(self.data, Sized):
            with contextlib.suppress(TypeError):  # streaming loaders have a __len__ that raises
                count = len(self.data)
        if count == 0:
            raise self._empty(0)
        return {"samples": None, "batches": count}

    def digest(self) -> str | None:
        """Of all the batches, if they are at hand. Each of several processes has its own."""
        is_known = isinstance(self.data, list | tuple) and process_count() == 1
        return tree_digest(list(map(_arguments, self.data))) if is_known else None

    def has_changed(self, opening: list[str]) -> bool:
        """Whether epoch 0 no longer begins with these batches, as far as drawing them can tell."""
        self.opening = []
        if process_count() > 1 or not opening:
            with contextlib.suppress(Exception):
                self.example = abstract(self.first())
            return False
        once = isinstance(self.data, Iterator)
        try:
            found = self._draw(len(opening) if once else _OPENING)
            # The order does not count: two shuffles of a few batches may well be the same.
            if Counter(opening) <= Counter(found):
                self.opening = opening
                return False
            return found != [_END] and (once or Counter(found) == Counter(self._draw(_OPENING)))
        except Exception:  # Epoch 0's files may be gone, and the run does not need them.
            return False

    def has_other_samples(self, whole: list[int] | None) -> bool:
        """Whether all of epoch 0, in any order, differs from `whole`, and not by chance."""
        self.whole = whole
        if not whole or process_count() > 1 or isinstance(self.data, Iterator | list | tuple):
            return False

        def draw() -> list[int]:
            digests = [rows_digest(_arguments(x)) for x in islice(self._open(0), whole[0] + 1)]
            return [len(digests), sum(digests) % 2**64]

        try:
            found = draw()
            if found == whole or not found[0]:
                return False
            return found == draw()
        except Exception:  # Epoch 0's files may be gone, and the run does not need them.
            return False

    def _noting_whole(self, items: Iterator[Any]) -> Iterator[Any]:
        self.whole, count, total = None, 0, 0
        for item in items:
            count, total = count + 1, total + rows_digest(_arguments(item))
            yield item
        self.whole = [count, total % 2**64]

    def _draw(self, count: int) -> list[str]:
        if isinstance(self.data, Iterator):
            self.data, items = tee(self.data)
        else:
            items = self._open(0)
        digests: list[str] = []
        self.example = None
        for _ in islice(self._tracked(items, digests), count):
            pass
        return digests

    def _tracked(self, items: Iterator[Any], digests: list[str] | None) -> Iterator[Any]:
        for item in items:
            if self.example is None:
                self.example = abstract(_arguments(item))
            if digests is not None and len(digests) < _OPENING:
                digests.append(tree_digest(_arguments(item)))
            yield item
        if digests is not None and len(digests) < _OPENING:
            digests.append(_END)

    def batches(self, epoch: int, start: int = 0) -> Batches:
        items = self._open(epoch)
        if self.keeps_track:
            if is_noted := epoch == 0 and process_count() == 1:
                self.opening, self.example = [], None
                items = self._noting_whole(items)
            items = self._tracked(items, self.opening if is_noted else None)
        count = sum(1 for _ in islice(items, start))
        if count < start:
            raise ArgumentError(
                f"Cannot resume after batch {start} of epoch {epoch}: {self.name} ended after "
                f"{count}. Pass the data that the checkpoint was trained on."
            )
        for item in items:
            count += 1
            yield _arguments(item)
        if not count:
            raise self._empty(epoch)

    def first(self) -> Batch:
        items = self._open(0)
        for item in items:
            if isinstance(self.data, Iterator):
                self.data = chain([item], items)
            return _arguments(item)
        raise self._empty(0)

    def _open(self, epoch: int) -> Iterator[Any]:
        data = self.data
        if callable(data) and not isinstance(data, Iterable):
            data = data(epoch) if _takes_an_argument(data) else data()
        try:
            return iter(data)
        except TypeError as error:
            raise ArgumentTypeError(
                f"{self.name} gave a value of type {type(data).__name__}, which cannot be "
                "iterated over. It must give batches."
            ) from error

    def _empty(self, epoch: int) -> ArgumentError:
        return ArgumentError(
            f"{self.name} gave no batches in epoch {epoch}. If it can be read only once, pass a "
            "function that returns a new iterable."
        )


# Each has `size()`, which checks the data; `digest()`; `batches(epoch, start)`, which replays it
# from any batch; and `first()`, a batch to take shapes from without using it up.
Source = Files | Arrays | Loader


def _is_arrays(data: Any, batch_size: int | None) -> bool:
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        return True
    # Without a batch size, a list of arrays is a list of batches.
    if isinstance(data, tuple) or (isinstance(data, list) and batch_size is not None):
        return (
            bool(data)
            and not any(isinstance(x, tuple) for x in data)
            and (any(hasattr(x, "__array__") for x in data))
        )
    return False


def _arrays(name: str, data: Any, batch_size: int | None, seed: int | None) -> Arrays:
    arguments = _arguments(dict(data) if isinstance(data, Mapping) else data)
    leaves, structure = _pytrees.flatten(arguments, is_leaf=lambda x: isinstance(x, list))
    columns = [np.asarray(leaf) for leaf in leaves]
    if any(column.dtype.kind in "OSU" for column in columns):
        raise ArgumentTypeError(f"{name} holds text or Python objects. Convert them to numbers.")
    lengths = {len(column) if column.ndim else 0 for column in columns}
    if len(lengths) != 1 or 0 in lengths:
        raise ArgumentError(
            f"The arrays of {name} have shapes {[column.shape for column in columns]}. "
            "Their first axis counts the samples, so it must be the same, and at least 1."
        )
    return Arrays(columns, structure, batch_size or lengths.pop(), seed)


def _arguments(batch: Any) -> Batch:
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,)


def _size(samples: int, batch_size: int) -> dict[str, int | None]:
    return {"samples": samples, "batches": -(-samples // batch_size)}


def _takes_an_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False
