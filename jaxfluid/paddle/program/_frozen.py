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
    variable,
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
        symbols: each one's name, and all else that a `Symbol` has.
    """

    arrays: list[jax.Array]
    variables: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})
    symbols: tuple[tuple[str, int | None, bool, bool], ...] = dataclasses.field(
        metadata={"static": True}
    )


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
    symbols = tuple((name, s.bound, s.is_loose, s.is_bucketed) for name, s in kept.items())
    return Frozen([*(symbol.value for symbol in kept.values()), *arrays], variables, symbols)


def renumbered(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """`values` with their symbols numbered in order of use, and each symbol's new name.

    Runs that reach a step by different ways can then share the piece that starts there.
    """
    names: dict[str, str] = {}

    def size(old: Any) -> Any:
        own = {name: names.setdefault(name, f"n{len(names)}") for name in sorted(symbols_in(old))}
        return substituted(old, {name: variable(new) for name, new in own.items()})

    def value(old: Any) -> Any:
        if isinstance(old, list):
            return list(map(value, old))
        if isinstance(old, Bounded):
            return Bounded(old.words, tuple(map(size, old.shape)), tuple(map(value, old.lod)))
        return mapped_sizes(size, old) if is_symbolic(old) else old

    return {name: value(values[name]) for name in sorted(values)}, names


def describe_host(value: np.ndarray) -> _Host:
    content = str(value.tolist()).encode() if is_symbolic(value) else value.tobytes()
    return _Host((value.dtype, value.shape, hashlib.blake2b(content).digest()), value)


def thaw(frozen: Frozen, exact: Mapping[str, int]) -> tuple[dict[str, Any], Sizes]:
    """The inverse of `freeze`, but with the numbers in `exact` for some of the symbols."""
    arrays: Iterator[jax.Array] = iter(frozen.arrays)
    symbols = {symbol[0]: Symbol(next(arrays), *symbol[1:]) for symbol in frozen.symbols}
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
