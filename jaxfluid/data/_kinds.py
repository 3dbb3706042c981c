"""Telling the kinds of data apart, to give each its `Loader`."""

import os
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid.data._dataset import Dataset
from jaxfluid.data._indexed import IndexedLoader, is_indexed
from jaxfluid.data._iterable import IterableLoader
from jaxfluid.data._loader import (
    ArrayLoader,
    Data,
    DatasetLoader,
    Loader,
    SampleLoader,
    as_batch,
    as_column,
)
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.sharding import Layout


def make_loader(
    name: str, data: Data, layout: Layout, batch_size: int | None, seed: int | None, *, track: bool
) -> Loader:
    """The loader for `data`, which messages call `name`.

    `batch_size` and `seed`, which shuffles unless it is None, apply to arrays and datasets.
    `track` has an iterable note what it has `seen`, for a resume to compare.
    """
    if isinstance(data, Dataset):
        if batch_size is None:
            raise ArgumentError(f"{name} is a Dataset, but batch_size is None. Give a batch size.")
        return DatasetLoader(name, layout, batch_size, seed, data)
    if _is_arrays(data, batch_size):
        columns, structure = _columns(name, data)
        size = batch_size or len(columns[0])
        return ArrayLoader(name, layout, size, seed, columns[0], columns, structure)
    if isinstance(data, str | bytes | os.PathLike):
        raise ArgumentTypeError(
            f"{name} is the path {data!r}. To read files, pass Dataset(path, parser)."
        )
    if batch_size is not None and is_indexed(data):
        return IndexedLoader(name, layout, batch_size, seed, data)
    if isinstance(data, Iterable) or callable(data) or hasattr(data, "__getitem__"):
        return IterableLoader(name, layout, None, data, track)
    raise ArgumentTypeError(
        f"{name} is of type {type(data).__name__}. Pass arrays, a Dataset, an iterable of "
        "batches, or a function that returns one."
    )


def as_batches_beside(loader: Loader, other: Loader, *, track: bool) -> Loader:
    """`loader`, or one for batches if it has an indexed dataset whose items are such.

    `batch_size` may be meant for the samples of `other` alone, whose batches then have the ranks of
    those items.
    """
    if not (isinstance(loader, IndexedLoader) and isinstance(other, SampleLoader)):
        return loader
    if len(loader.samples) and (not isinstance(other, IndexedLoader) or len(other.samples)):
        item, batch = _ranks(as_batch(loader.samples[0])), _ranks(other.first())
        shared = item.keys() & batch.keys()
        if shared and all(item[path] == batch[path] for path in shared):
            return IterableLoader(loader.name, loader.layout, None, loader.samples, track)
    return loader


def _ranks(batch: PyTree) -> dict[str, int]:
    leaves = _pytrees.leaves_with_path(batch, lambda x: isinstance(x, list))
    return {jax.tree_util.keystr(path): np.ndim(leaf) for path, leaf in leaves}


def _is_arrays(data: Data, batch_size: int | None) -> bool:
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        return True
    # Without a batch size, a list of arrays is a list of batches.
    if isinstance(data, tuple) or (isinstance(data, list) and batch_size is not None):
        has_arrays = any(hasattr(x, "__array__") for x in data)
        return has_arrays and not any(isinstance(x, tuple) for x in data)
    return False


def _columns(name: str, data: PyTree) -> tuple[list[np.ndarray], jax.tree_util.PyTreeDef]:
    batch = as_batch(dict(data) if isinstance(data, Mapping) else data)
    leaves, structure = _pytrees.flatten(batch, is_leaf=lambda x: isinstance(x, list))
    columns = [as_column(leaf) for leaf in leaves]
    if any(column.dtype.kind in "OSU" for column in columns):
        raise ArgumentTypeError(f"{name} holds text or Python objects. Convert them to numbers.")
    lengths = {len(column) if column.ndim else 0 for column in columns}
    if len(lengths) != 1 or 0 in lengths:
        raise ArgumentError(
            f"The arrays of {name} have shapes {[column.shape for column in columns]}. "
            "Their first axis counts the samples, so it must be the same, and at least 1."
        )
    return columns, structure
