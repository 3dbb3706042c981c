"""The variables of a run as arrays and a hashable description, to leave one trace for another."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxfluid.paddle import _wide
from jaxfluid.paddle._values import is_host, is_symbolic
from jaxfluid.paddle.program._sizes import (
    Bounded,
    Sizes,
    Symbol,
    is_free,
    mapped_sizes,
    substituted,
    symbols_in,
)


@dataclasses.dataclass(frozen=True)
class _Host:
    digest: tuple[object, ...]
    value: np.ndarray = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """`shape` has the text of each symbolic size, which is quicker to compare."""

    words: int
    shape: tuple[int | str, ...]
    lod: tuple["_Tensor", ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frozen:
    """A pytree of variables, and of the symbols that they use.

    Attributes:
        arrays: the value of each symbol, and then the arrays of the variables.
        symbols: each one's name, its bound, and whether that is loose.
    """

    arrays: list[jax.Array]
    variables: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})
    symbols: tuple[tuple[str, int | None, bool], ...] = dataclasses.field(metadata={"static": True})


def freeze(values: Mapping[str, Any], sizes: Sizes) -> Frozen:
    arrays: list[jax.Array] = []
    used: set[str] = set()

    def describe(value: Any) -> Any:
        used.update(symbols_in(value))
        if isinstance(value, list):
            return tuple(map(describe, value))
        if is_host(value):
            return describe_host(np.asarray(value))
        if not (isinstance(value, Bounded | jax.Array) or _wide.is_wide(value)):
            return value
        value = Bounded.of(value)
        arrays.extend(value.words)
        shape = tuple(str(size) if is_free(size) else size for size in value.shape)
        return _Tensor(len(value.words), shape, tuple(map(describe, value.lod)))

    variables = tuple((name, describe(values[name])) for name in sorted(values))
    kept = {name: sizes[name] for name in sorted(used)}
    symbols = tuple((name, symbol.bound, symbol.is_loose) for name, symbol in kept.items())
    return Frozen([*(symbol.value for symbol in kept.values()), *arrays], variables, symbols)


def describe_host(value: np.ndarray) -> _Host:
    content = str(value.tolist()).encode() if is_symbolic(value) else value.tobytes()
    return _Host((value.dtype, value.shape, hashlib.blake2b(content).digest()), value)


def thaw(frozen: Frozen, exact: Mapping[str, int]) -> tuple[dict[str, Any], Sizes]:
    """The inverse of `freeze`, but with the numbers in `exact` for some of the symbols."""
    arrays: Iterator[jax.Array] = iter(frozen.arrays)
    symbols = {name: Symbol(next(arrays), *limits) for name, *limits in frozen.symbols}
    sizes = Sizes({name: symbol for name, symbol in symbols.items() if name not in exact})
    variables = {name: size + 1 for name, size in exact.items()}

    def tensor(kind: _Tensor) -> Bounded:
        words = tuple(next(arrays) for _ in range(kind.words))
        shape = tuple(substituted(size, variables) for size in kind.shape)
        return sizes.fitted(Bounded(words, shape, tuple(map(tensor, kind.lod))))

    def value(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return list(map(value, kind))
        if isinstance(kind, _Host) and is_symbolic(kind.value):
            return mapped_sizes(lambda size: substituted(size, variables), kind.value)
        if isinstance(kind, _Host):
            return kind.value
        return tensor(kind).simplest() if isinstance(kind, _Tensor) else kind

    return {name: value(kind) for name, kind in frozen.variables}, sizes
