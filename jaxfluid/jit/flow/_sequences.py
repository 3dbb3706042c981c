"""Sequences whose length is traced: a `range`, and `reversed`, `enumerate` and `zip` of one."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.jit.flow._errors import refusal
from jaxfluid.jit.flow._numbers import check_fits, operate, python_type, to_number


@dataclasses.dataclass(frozen=True)
class TracedSequence:
    """`item(i)` for each i from 0 for which `has(i)`."""

    item: Callable[[Any], Any]
    has: Callable[[Any], Any]
    bounds: tuple[Any, Any, Any] | None = None  # of a range

    def __iter__(self) -> Iterator[Any]:
        _refuse()

    def __len__(self) -> int:
        _refuse()


def indexable(items: jax.Array | np.ndarray | range) -> TracedSequence:
    """An array or a range of known length, made to take a traced index."""
    if isinstance(items, range):
        return _counting(items.start, items.stop, items.step)
    array = jnp.asarray(items)
    return TracedSequence(lambda index: array[index], lambda index: index < len(array))


def range_(*args: Any) -> Any:
    if not any(isinstance(arg, jax.core.Tracer) for arg in args):
        return range(*args)
    if not all(python_type(arg) in (int, bool) for arg in args):
        raise refusal("range needs integers. Convert its argument with int(...).")
    bounds = [to_number(arg, int) if isinstance(arg, jax.core.Tracer) else arg for arg in args]
    return _counting(0, *bounds) if len(args) == 1 else _counting(*bounds)


def reversed_(items: Any) -> Any:
    if not isinstance(items, TracedSequence):
        return reversed(items)
    start, stop, step = items.bounds or _refuse()
    length = jnp.maximum(-((start - stop) // step), 0)
    return _counting(start + (length - 1) * step, start - step, -step)


def enumerate_(iterable: Any, start: Any = 0) -> Any:
    if not isinstance(iterable, TracedSequence):
        return enumerate(iterable, start)
    return TracedSequence(
        lambda index: (operate("add", start, to_number(index)), iterable.item(index)), iterable.has
    )


def zip_(*parts: Any, strict: bool = False) -> Any:
    if not any(isinstance(part, TracedSequence) for part in parts):
        return zip(*parts, strict=strict)
    kinds = (TracedSequence, jax.Array, np.ndarray, range)
    if strict or not all(isinstance(part, kinds) for part in parts):
        _refuse()
    traced = [part if isinstance(part, TracedSequence) else indexable(part) for part in parts]
    return TracedSequence(
        lambda index: tuple(part.item(index) for part in traced),
        lambda index: functools.reduce(operator.and_, (part.has(index) for part in traced)),
    )


def _counting(start: Any, stop: Any, step: Any = 1) -> TracedSequence:
    for bound in (start, stop, step):
        check_fits(bound)

    def has(index: Any) -> Any:
        # The item past the end may wrap, and is then on the wrong side of the one before it.
        item, before = start + index * step, start + (index - 1) * step
        wrapped = (index > 0) & ((item > before) != (step > 0))
        return jnp.where(step > 0, item < stop, item > stop) & jnp.logical_not(wrapped)

    return TracedSequence(lambda index: to_number(start + index * step), has, (start, stop, step))


def _refuse() -> NoReturn:
    raise refusal(
        "A range of traced length can only be looped over by a for statement: directly, reversed, "
        "enumerated, or zipped (not strictly) with arrays and ranges."
    )
