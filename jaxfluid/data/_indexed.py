"""Batches from a dataset with `__len__` and `__getitem__`, as Paddle and PyTorch have them."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid.data._dataset import map_ahead
from jaxfluid.data._digests import tree_digest
from jaxfluid.data._loader import (
    Batch,
    Batches,
    SampleLoader,
    Seen,
    Share,
    Size,
    as_batch,
    as_column,
)
from jaxfluid.errors import ArgumentError, ArgumentTypeError

_PROBES = 4  # samples by which a resume recognises the dataset
_AHEAD = 2  # batches


def is_indexed(data: Any) -> bool:
    """Whether `data` can be such a dataset. A list or a tuple holds batches."""
    if isinstance(data, list | tuple | str | bytes | Mapping) or not hasattr(data, "__getitem__"):
        return False
    try:
        len(data)
    except (TypeError, RuntimeError):  # as Paddle's IterableDataset raises
        return False
    return True


@dataclass
class IndexedLoader(SampleLoader):
    """Reads ahead on one thread, and never lets two threads into the dataset at once."""

    samples: Any
    _probes: list[str] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __str__(self) -> str:
        return f"{type(self.samples).__name__} of {len(self.samples)} samples"

    def first(self) -> Batch:
        return self._take(range(min(self.batch_size, self._own_size().samples or 0)))

    def example(self) -> Batch:
        rows = min(self.batch_size, len(self.samples))
        return _pytrees.tree_map(lambda x: np.broadcast_to(x, (rows, *x.shape[1:])), self._one)

    def digest(self) -> None:
        return None

    def seen(self) -> Seen:
        self._probes = self._probes or list(map(self._probe, self._probed()))
        return {"samples": self._probes}

    def difference(self, seen: Seen) -> str | None:
        """Only if every probe differs, and not by chance, since samples may be augmented."""
        saved = seen.get("samples", [])
        for index, before in zip(self._probed(), saved, strict=False):
            now = self._probe(index) if index else tree_digest(self._one)
            if now == before or any(self._probe(index) != now for _ in range(3)):
                self._probes = saved
                return None
        return f"the content of {self.name} has changed" if saved else None

    def _own_size(self) -> Size:
        if not 0 < len(self.samples) < sys.maxsize:
            raise ArgumentError(
                f"{self.name} is empty or endless. Give a dataset that holds one epoch's samples."
            )
        return super()._own_size()

    def _read(self, epoch: int, start: int, share: Share = slice) -> Batches:
        def take(rows: range | np.ndarray) -> Batch:
            if len(rows):
                return self._take(map(int, rows))
            return _pytrees.tree_map(lambda column: column[:0], self._one)

        ahead = map_ahead(take, self._rows(epoch, start, share), threads=1, depth=_AHEAD)
        with contextlib.closing(ahead):
            yield from ahead

    @functools.cached_property
    def _one(self) -> Batch:
        return self._take([0])

    def _probed(self) -> list[int]:
        return [i * (len(self.samples) - 1) // (_PROBES - 1) for i in range(_PROBES)]

    def _probe(self, index: int) -> str:
        return tree_digest(self._take([index]))

    def _take(self, indices: Iterable[int]) -> Batch:
        with self._lock:
            samples = {index: self._sample(index) for index in indices}
        first, (_, structure) = next(iter(samples.items()))
        expected = _describe(*samples[first])
        shapes = [array.shape for array in samples[first][0]]
        for index, (arrays, own) in samples.items():
            if own != structure or [array.shape for array in arrays] != shapes:
                raise ArgumentError(
                    f"{self.name}[{index}] is {_describe(arrays, own)}, but {self.name}[{first}] "
                    f"is {expected}. Pad the samples to one shape, or pass your own batches."
                )
        columns = zip(*(arrays for arrays, _ in samples.values()), strict=True)
        return structure.unflatten(map(np.stack, columns))

    def _sample(self, index: int) -> tuple[list[np.ndarray], Any]:
        try:
            sample = self.samples[index]
            leaves, structure = _pytrees.flatten(_plain(as_batch(sample)), _is_numbers)
            # Copies, since a dataset may fill the same array again.
            arrays = [as_column(leaf).copy() for leaf in leaves]
        except Exception as error:
            error.add_note(f"It was raised in reading {self.name}[{index}].")
            raise
        if not arrays or any(array.dtype.kind in "OSU" for array in arrays):
            raise ArgumentTypeError(
                f"{self.name}[{index}] is {sample!r:.60}. A sample must be numbers or arrays, or a "
                "tuple or a dict of them."
            )
        return arrays, structure


def _plain(batch: Batch) -> Batch:
    """A tokenizer's own kind of dict is no pytree."""
    is_leaf = jax.tree_util.all_leaves
    return tuple(dict(x) if isinstance(x, Mapping) and is_leaf([x]) else x for x in batch)


def _is_numbers(node: PyTree) -> bool:
    """Whether `node` is a list that stands for an array."""
    return isinstance(node, list) and (not node or np.isscalar(node[0]) or _is_numbers(node[0]))


def _describe(arrays: list[np.ndarray], structure: Any) -> str:
    return str(structure.unflatten([list(array.shape) for array in arrays]))
