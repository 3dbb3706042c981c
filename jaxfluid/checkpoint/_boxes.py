"""Rectangular parts of an array, such as shards and chunks."""

from collections.abc import Sequence
from typing import Any

Box = tuple[tuple[int, int], ...]  # A start and a stop on each axis.


def of(index: Sequence[Any], shape: Sequence[int]) -> Box:
    """The box that the slices of `index` select in `shape`. What lies outside it is cut off."""
    return tuple(part.indices(n)[:2] for part, n in zip(index, shape, strict=False))


def shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def overlap(first: Box, second: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return box if all(start < stop for start, stop in box) else None


def within(inner: Box, outer: Box) -> tuple[Any, ...]:
    """The index of `inner` in an array that holds `outer`."""
    pairs = zip(inner, outer, strict=True)
    return (*(slice(start - at, stop - at) for (start, stop), (at, _) in pairs), ...)
