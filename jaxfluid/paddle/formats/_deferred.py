"""Arrays that stay in their files until they are needed, and that never mix two versions of one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from jaxfluid._files import Deferred, check_size, opened, reading, stamp, watch
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import FormatError
from jaxfluid.paddle.formats._arrays import Record
from jaxfluid.sparse import SelectedRows

T = TypeVar("T")


class Version:
    """A file as it is now. Make this before reading the headers that later reads rely on."""

    def __init__(self, path: Path) -> None:
        watch(path)
        self.path, self._stamp = path, stamp(path)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Refuses the block's result, or explains its failure, if the file is another by then."""
        self._check()
        try:
            with reading(self.path):
                yield
        finally:
            self._check()

    def read(self, read: Callable[[BinaryIO], T]) -> T:
        with self.unchanged(), opened(self.path) as (file, _):
            return read(file)

    def defer(self, record: Record) -> Deferred:
        return Deferred(record.shape, record.dtype, functools.partial(self.read, record.read))

    def _check(self) -> None:
        if stamp(self.path) != self._stamp:
            raise FormatError(
                f"{self.path} changed while it was being read. Try again once its save has ended."
            )


def in_memory(tree: PyTree, source: object) -> PyTree:
    """The dicts, lists and tuples of `tree`, which is from `source`, with every array read."""
    sizes: list[int] = []
    _map(lambda array: sizes.append(array.nbytes), tree)
    check_size(source, sum(sizes))
    return _map(np.asarray, tree)


def _map(function: Callable[[Deferred], object], node: PyTree) -> PyTree:
    if isinstance(node, dict):  # JAX would sort the keys, and fail on mixed ones.
        return type(node)((key, _map(function, value)) for key, value in node.items())
    if isinstance(node, list | tuple):
        return type(node)(_map(function, item) for item in node)
    if isinstance(node, SelectedRows):
        rows, values = _map(function, (node.rows, node.values))
        return dataclasses.replace(node, rows=rows, values=values)
    return function(node) if isinstance(node, Deferred) else node
