"""Joining the shards of one array, which must cover each of its elements exactly once."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxfluid._files import Deferred, check_size
from jaxfluid.paddle.formats._arrays import is_shape

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Shard:
    """A block of an array or, with a `span`, that range of the block's elements in C order."""

    offset: Shape
    shape: Shape
    span: tuple[int, int] | None = None

    @property
    def stored_shape(self) -> Shape:
        return self.shape if self.span is None else (self.span[1] - self.span[0],)


def joined(key: str, shards: dict[Shard, Deferred], shape: Shape | None) -> Deferred:
    """The whole array, by default as large as its shards reach. Raises ValueError for a misfit."""
    if len({len(axes) for shard in shards for axes in (shard.offset, shard.shape)}) != 1:
        raise ValueError("its shards differ in their number of axes")
    ends = [tuple(map(sum, zip(s.offset, s.shape, strict=True))) for s in shards]
    reach = tuple(map(max, zip(*ends, strict=True)))
    shape = reach if shape is None else shape
    if not is_shape(shape) or len(shape) != len(reach) or any(map(int.__gt__, reach, shape)):
        raise ValueError(f"its shards do not fit in its shape {shape}")
    if len(dtypes := {array.dtype for array in shards.values()}) != 1:
        raise ValueError("its shards differ in dtype")

    blocks: dict[tuple[Shape, Shape], list[tuple[int, int]]] = defaultdict(list)
    for shard in shards:
        blocks[shard.offset, shard.shape].append(shard.span or (0, math.prod(shard.shape)))
    _check_tiling(list(blocks), shape)
    for (_, sizes), spans in blocks.items():
        _check_tiling([((start,), (stop - start,)) for start, stop in spans], (math.prod(sizes),))
    (dtype,) = dtypes
    return Deferred(shape, dtype, functools.partial(_read, key, shards, shape, dtype))


def _check_tiling(blocks: Sequence[tuple[Shape, Shape]], shape: Shape) -> None:
    if len(blocks) > 1:
        starts, sizes = np.array(blocks, np.int64).swapaxes(0, 1)
        ends = starts + sizes
        for i in range(1, len(blocks)):
            shared = np.maximum(starts[:i], starts[i]) < np.minimum(ends[:i], ends[i])
            if shared.all(axis=1).any():
                raise ValueError("two of its shards overlap")
    if sum(math.prod(sizes) for _, sizes in blocks) != math.prod(shape):
        raise ValueError("one of its shards is missing")


def _read(key: str, shards: dict[Shard, Deferred], shape: Shape, dtype: np.dtype) -> np.ndarray:
    if len(shards) == 1:
        return next(iter(shards.values())).read().reshape(shape)
    check_size(repr(key), math.prod(shape) * dtype.itemsize)
    whole = np.empty(shape, dtype)
    for shard, array in shards.items():
        places = (slice(at, at + size) for at, size in zip(shard.offset, shard.shape, strict=True))
        block = whole[tuple(places)]
        if shard.span is None:
            block[...] = array.read()
        else:
            block.flat[slice(*shard.span)] = array.read()
    return whole
