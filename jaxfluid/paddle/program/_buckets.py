"""Padding the inputs of a direct call to buckets, so that many lengths share a compilation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxfluid.export import InputSpec
from jaxfluid.paddle import _wide
from jaxfluid.paddle._lod import LoDTensor
from jaxfluid.paddle._padded import bucket, resized
from jaxfluid.paddle.program._apply import Policy

# The first few sizes that each axis of each feed has had.
SeenSizes = dict[tuple[int, int], set[int]]
_STATIC = {"static": True}
_FEW_SIZES = 2
_SEQUENCE_STEP = 8  # between the buckets for the number of sequences, whose padding costs little
_IMAGE_RANK = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Start:
    """The inputs of a run, or of its first piece.

    Attributes:
        lengths: the true sizes of padded axes, which have been padded to `bounds`.
        axes: for each padded axis its feed, its number, and its place in `lengths`. Axis 0 of a
            `LoDTensor` stands for its sequences.
    """

    feeds: list[Any]
    lengths: tuple[Any, ...] = ()
    bounds: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC)
    axes: tuple[tuple[int, int, int], ...] = dataclasses.field(default=(), metadata=_STATIC)
    policy: Policy = dataclasses.field(default=Policy(), metadata=_STATIC)


def bucketed(feeds: list[Any], specs: Sequence[InputSpec], seen: SeenSizes | None) -> Start:
    """Pads packed feeds, and the axes of others that keep changing. `seen` notes their sizes."""
    packed = [feed for feed in feeds if isinstance(feed, LoDTensor)]
    if any(not x.is_bucketed and np.asarray(x.lengths).sum() != x.shape[0] for x in packed):
        return Start(feeds)  # to be refused, which spare rows would hide
    free = {
        (index, axis): len(feed.lod[0]) if isinstance(feed, LoDTensor) else feed.shape[axis]
        for index, (feed, spec) in enumerate(zip(feeds, specs, strict=True))
        for axis in _free_axes(feed, spec)
    }
    bounds: dict[int, int] = {}
    if packed and (count := len(packed[0].lod[0])) > 1:  # a batch of one is quicker as it is
        free = {place: size for place, size in free.items() if place[1] == 0 and size == count}
        bounds[count] = next(n for k in range(1, 32) if (n := _SEQUENCE_STEP**k) >= count)
    # Resizing an image needs its exact size.
    elif not packed and seen is not None and all(len(s.shape) < _IMAGE_RANK for s in specs):
        for place, size in free.items():
            if len(sizes := seen.setdefault(place, set())) <= _FEW_SIZES:
                sizes.add(size)
        free = {place: size for place, size in free.items() if len(seen[place]) > _FEW_SIZES}
        bounds = {size: bucket(size) for size in free.values()}
    axes = tuple((*place, [*bounds].index(size)) for place, size in free.items() if size in bounds)
    # All packed feeds get one number of rows, or each mix of buckets would be compiled.
    rows = bucket(max((feed.shape[0] for feed in packed), default=0))

    def padded(index: int, feed: Any) -> Any:
        sizes = {axis: bounds[free[i, axis]] for i, axis, _ in axes if i == index}
        if not isinstance(feed, LoDTensor):
            return _padded(feed, sizes) if sizes else feed
        inner = (_padded(level, {0: max(rows, bucket(len(level)))}) for level in feed.lod[1:])
        lod = (_padded(feed.lod[0], sizes), *inner)
        return LoDTensor.tree_unflatten(True, (_padded(feed.data, {0: rows}), lod))

    feeds = [padded(index, feed) for index, feed in enumerate(feeds)]
    return Start(feeds, tuple(map(np.int32, bounds)), tuple(bounds.values()), axes)


def _free_axes(feed: Any, spec: InputSpec) -> list[int]:
    if isinstance(feed, LoDTensor):
        return [0]
    if not isinstance(feed, np.ndarray | jax.Array) or feed.ndim != len(spec.shape):
        return []
    return [axis for axis, size in enumerate(spec.shape) if size is None]


def _padded(x: Any, sizes: dict[int, int]) -> Any:
    x = resized(x, tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape)))
    if isinstance(x, np.ndarray) and x.dtype == np.int64 and not _wide.needs_64_bits(x):
        return x.astype(jax.dtypes.canonicalize_dtype(x.dtype))  # which spares later checks
    return x
