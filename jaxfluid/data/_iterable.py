"""The user's own batches: reading them, finding a place in them, and recognising them again."""

import contextlib
import copy
import inspect
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid.data._digests import abstract, rows_digest, tree_digest
from jaxfluid.data._iterator_state import has_state, restore_state, saved_state
from jaxfluid.data._loader import (
    Batch,
    Batches,
    Loader,
    Position,
    Seen,
    Shards,
    Size,
    as_batch,
    rows_in,
)
from jaxfluid.distributed import gather, process_count
from jaxfluid.errors import ArgumentError, ArgumentTypeError

_FIRST_BATCHES = 64  # how many of an iterable's batches a resume compares one by one
_END = "end"  # follows their digests if the epoch has no more


@dataclass
class IterableLoader(Loader):
    """The user's own batches, drawn on the caller's thread, since they may not be safe off it.

    Each of several processes has batches of its own, which are its shards.
    """

    data: Iterable[PyTree] | Callable[..., Iterable[PyTree]]
    track: bool
    _first_digests: list[str] = field(default_factory=list)
    _whole_epoch: list[int] | None = None
    _example: Batch | None = None
    # The rest are for iterators that have a state of their own.
    _live: Iterator[PyTree] | None = None  # the one that is being read
    _left_at: str | None = None  # its state when the reading stopped
    _began_at: str | None = None  # its state before the first batch of epoch 0
    _resumes_at: str | None = None

    def __str__(self) -> str:
        return getattr(self.data, "__name__", type(self.data).__name__)

    def batches(self, position: Position) -> Generator[tuple[Batch, int], None, None]:
        states = position.iterators or []
        fits = position.batch > 0 and len(states) == process_count()
        self._resumes_at = states[jax.process_index()] if fits else None
        return super().batches(position)

    def state(self) -> str | None:
        return self._left_at if self._live is None else saved_state(self.name, self._live)

    def first(self) -> Batch:
        for batch in self._peek(1):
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

    def _read(self, epoch: int, start: int) -> Batches:
        iterator, done = self._sought(epoch, start)
        count = done
        with contextlib.closing(self._drawn(iterator, epoch, done)) as batches:
            for count, batch in enumerate(batches, done + 1):
                if count > start:
                    yield batch
        self._check_reached(epoch, start, count)

    def _read_shards(self, epoch: int, start: int) -> Shards:
        """A process whose batches have run out adds no rows, until those of all have."""
        # Its batches may have run out before the resume, and it still needs their shapes.
        shard = _pytrees.tree_map(np.asarray, self.first()) if self._resumes_at else ()
        iterator, done = self._sought(epoch, start)
        with contextlib.closing(self._drawn(iterator, epoch, done)) as batches:
            for count in itertools.count(done):
                if (own := next(batches, None)) is None:
                    shard = _pytrees.tree_map(lambda column: column[:0], shard)
                else:
                    shard = _pytrees.tree_map(np.asarray, own)
                if not any(counts := self._gather_counts(shard)):
                    break
                if count >= start:
                    yield shard, counts
        self._check_reached(epoch, start, count)

    def _sought(self, epoch: int, start: int) -> tuple[Iterator[PyTree], int]:
        """The epoch's iterator, and the batches that it has behind it: `start`, if it can seek."""
        iterator = self._iterator(epoch)
        if self._resumes_at is None or not has_state(iterator):
            return iterator, 0
        restore_state(self.name, iterator, self._resumes_at)
        return iterator, start

    def _drawn(self, iterator: Iterator[PyTree], epoch: int, done: int) -> Batches:
        """The batches of `iterator`, with what a resume will need noted on the way."""
        batches: Iterator[Batch] = map(as_batch, iterator)
        self._live = iterator if self.track and has_state(iterator) else None
        self._left_at = None
        if self.track and epoch == done == 0 and process_count() == 1:
            self._began_at = self.state()
            batches = self._tracked(batches)
        is_empty = not done
        try:
            for batch in batches:
                if self.track and self._example is None:
                    self._example = abstract(batch)
                is_empty = False
                yield batch
        finally:  # It may hold threads or processes, so it is not kept.
            self._left_at, self._live = self.state(), None
        if is_empty:
            raise self._empty(epoch)

    def _gather_counts(self, shard: Batch) -> list[int]:
        narrow = jax.dtypes.canonicalize_dtype
        row = str(_pytrees.tree_map(lambda x: f"{narrow(x.dtype)}{list(x.shape[1:])}", shard))
        own = np.array([rows_in(shard), zlib.crc32(row.encode())], np.uint32)
        counts, digests = gather(own).T.tolist()
        if len(set(digests)) > 1:
            raise ArgumentError(
                f"The rows of {self.name} are {row} in process {jax.process_index()}, but not in "
                "all processes. Their batches are joined, so pad them to the same shapes."
            )
        return counts

    def _open(self, epoch: int) -> Iterator[Batch]:
        return map(as_batch, self._iterator(epoch))

    def _peek(self, count: int) -> Iterator[Batch]:
        """The first batches of epoch 0, which are not used up."""
        data: Any = self.data
        if isinstance(data, Iterator) and has_state(data):
            before = copy.deepcopy(self.data.get_state())  # type: ignore[union-attr]
            batches = list(itertools.islice(self._open(0), count))
            self.data.set_state(before)  # type: ignore[union-attr]
            return iter(batches)
        if isinstance(data, Iterator):
            drawn = list(itertools.islice(data, count))
            self.data = itertools.chain(drawn, data)
            return map(as_batch, drawn)
        return itertools.islice(self._open(0), count)

    def _iterator(self, epoch: int) -> Iterator[PyTree]:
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
        seen: Seen = {"batches": list(self._first_digests), "whole_epoch": self._whole_epoch}
        return seen if self._began_at is None else {**seen, "iterator": self._began_at}

    def difference(self, seen: Seen) -> str | None:
        self._began_at = seen.get("iterator")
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
        if once and self._began_at and has_state(self.data):  # It may be the one that was read.
            restore_state(self.name, self.data, self._began_at)
        count = len(digests) if once or self._began_at else _FIRST_BATCHES
        found = self._draw(count)
        # The order does not count: two shuffles of a few batches may well be the same.
        if Counter(digests) <= found:
            self._first_digests = digests
            return False
        return found != {_END: 1} and ((once and not self._began_at) or found == self._draw(count))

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
        digests, self._example = Counter[str](), None
        for batch in self._peek(count):
            self._example = self._example or abstract(batch)
            digests[tree_digest(batch)] += 1
        return digests if digests.total() == count else digests + Counter([_END])

    def _tracked(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The `batches` of epoch 0, whose digests it takes for `seen`."""
        self._first_digests, self._whole_epoch, self._example = [], None, None
        if self._began_at is not None:  # Its resume is to draw next to nothing.
            for batch in batches:
                self._first_digests = self._first_digests or [tree_digest(batch)]
                yield batch
            return
        count = total = 0
        for count, batch in enumerate(batches, 1):
            total += rows_digest(batch)
            if count <= _FIRST_BATCHES:
                self._first_digests.append(tree_digest(batch))
            yield batch
        if count < _FIRST_BATCHES:
            self._first_digests.append(_END)
        self._whole_epoch = [count, total % 2**64]


def _takes_an_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False
