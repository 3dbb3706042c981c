"""Sizes that depend on the data, as symbols.

Each symbol has a traced value and a bound. A shape holds JAX's symbolic expressions of them, and an
array of such a shape is kept padded to the largest values that those can take. JAX takes every
variable to be at least 1, so the size with the variable `n0` is written `n0 - 1`.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults
from jaxfluid.errors import CaptureError
from jaxfluid.paddle import _wide
from jaxfluid.paddle._padded import resized
from jaxfluid.paddle._values import host_sizes, is_symbolic, on_device

_SCOPE = jax.export.SymbolicScope()
_VARIABLE = re.compile(r"\b[nt]\d+\b")
_HUGE = 2**24  # stands for a bound that is not known


def is_free(size: Any) -> bool:
    """Whether `size` depends on the data. A free size of an export does not."""
    return jax.export.is_symbolic_dim(size) and size.scope is _SCOPE


def is_symbol(size: Any) -> bool:
    """Whether `size` is one symbol, and no expression."""
    return is_free(size) and bool(_VARIABLE.fullmatch(str(size + 1)))


class Stuck(BaseException):
    """The trace cannot go on until the host has read something.

    It is no `Exception`, so that it passes all code that explains errors.

    Attributes:
        variables: the variables whose values must be known.
        exact: the symbols whose values must be known.
        bounded: the symbols that need a bound, or a nearer one.
        path: where to go on: for each block from the outermost, a step and then its inner block.
        live: the variables that are read from there on.
    """

    def __init__(
        self,
        why: str,
        *,
        variables: Collection[str] = (),
        exact: Collection[str] = (),
        bounded: Collection[str] = (),
    ) -> None:
        super().__init__(why)
        self.why = why
        self.variables, self.exact, self.bounded = (
            tuple(sorted(names)) for names in (variables, exact, bounded)
        )
        self.path: tuple[int, ...] = ()
        self.live: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Bounded:
    """A value of a program whose shape holds symbols, or whose rows are packed sequences.

    Attributes:
        words: the padded array, or the three of a 64-bit one. The padding may hold anything.
        lod: the lengths of the sequences, for each level from the outermost.
    """

    words: tuple[jax.Array, ...]
    shape: tuple[Any, ...]
    lod: tuple["Bounded", ...] = ()

    @classmethod
    def of(cls, value: Any) -> "Bounded":
        """Any tensor in this form."""
        if isinstance(value, Bounded):
            return value
        if not _wide.is_wide(value) and _wide.needs_64_bits(value):
            value = _wide.from_host(np.asarray(value))
        words = _wide.to_words(value) if _wide.is_wide(value) else [on_device(value)]
        return cls(tuple(words), value.shape)

    @property
    def data(self) -> Any:
        """The padded array, which may be `Wide`."""
        return _wide.from_words(*self.words) if len(self.words) > 1 else self.words[0]

    @property
    def dtype(self) -> np.dtype:
        return self.words[0].dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def simplest(self) -> Any:
        """An ordinary array, if that loses nothing."""
        return self if self.lod or any(map(is_free, self.shape)) else self.data


@dataclasses.dataclass(frozen=True)
class Symbol:
    """A size from the data.

    Attributes:
        value: an int32 `[]`.
        is_loose: whether the bound may be far above the value.
        is_bucketed: whether the bound comes from reading the value.
    """

    value: jax.Array
    bound: int | None
    is_loose: bool = False
    is_bucketed: bool = False


class Sizes(dict[str, Symbol]):
    """The symbols of a run, by their variables' names."""

    def new(self, value: Any, bound: Any, is_loose: bool = False) -> Any:
        """The size that has `value`: a new symbol, or an int if it is known."""
        if bound == 0 or not isinstance(value, jax.core.Tracer):
            return 0 if bound == 0 else int(value)
        if jax.export.is_symbolic_dim(bound):
            raise CaptureError("its padded form needs fixed sizes. Give those in input_spec")
        return self.symbol(value, bound, is_loose)

    def symbol(self, value: Any, bound: int | None, is_loose: bool = False) -> Any:
        name = next(name for k in itertools.count() if (name := f"n{k}") not in self)
        self[name] = Symbol(jnp.asarray(value, np.int32), bound, is_loose)
        return variable(name) - 1

    def value(self, size: Any) -> Any:
        """What `size` comes to, as an int or a traced int32."""
        if not is_free(size):
            return size
        return _evaluate(str(size), lambda name: self[name].value + 1, jnp.maximum, jnp.minimum)

    def bound(self, size: Any) -> Any:
        """The largest that `size` can be. Equal expressions get equal bounds."""
        if not is_free(size):
            return size if jax.export.is_symbolic_dim(size) else int(size)
        names = symbols_in(size)
        found = {
            _largest(str(size), tuple((name, self[name].bound or huge) for name in sorted(names)))
            for huge in (_HUGE, 2 * _HUGE)
        }
        if len(found) > 1:
            unbounded = [name for name, symbol in self.items() if symbol.bound is None]
            raise Stuck("the data decides a size that has no fixed bound", bounded=unbounded)
        return found.pop()

    def at_bounds(self, size: Any) -> int:
        """What `size` comes to when each of its symbols is as large as it can be."""
        return _evaluate(str(size), lambda name: (self[name].bound or _HUGE) + 1, max, min)

    def bounds(self, shape: tuple[Any, ...]) -> tuple[int, ...]:
        return tuple(map(self.bound, shape))

    def fitted(self, value: Bounded, shape: tuple[Any, ...] | None = None) -> Bounded:
        """`value` with `shape`, by default its own, and padded to just the bounds of that."""
        shape = value.shape if shape is None else shape
        words = tuple(jnp.asarray(resized(x, self.bounds(shape))) for x in value.words)
        return Bounded(words, shape, value.lod)

    def masked(self, x: jax.Array, shape: tuple[Any, ...], fill: Any = 0) -> jax.Array:
        """`x` with `fill` beyond each size in `shape` that is symbolic."""
        real = self.mask(x.shape, shape)
        return x if real is None else jax.lax.select(real, x, jax.lax.full_like(x, fill))

    def mask(self, padded: tuple[int, ...], shape: tuple[Any, ...]) -> jax.Array | None:
        masks = [
            jax.lax.broadcasted_iota(np.int32, padded, axis) < self.value(size)
            for axis, size in enumerate(shape)
            if is_free(size)
        ]
        return functools.reduce(jnp.logical_and, masks) if masks else None

    def lowered(self, value: Any, dtype: np.dtype | None = None) -> Any:
        """`value`, but as a JAX array if it is a host value with symbols."""
        if not (self and is_symbolic(value)):
            return value
        items = [jnp.asarray(self.value(item), np.int32) for item in value.flat]
        array = jnp.stack(items).reshape(value.shape)
        return array if dtype is None else array.astype(jax.dtypes.canonicalize_dtype(dtype))


def assume(holds: Any, what: str) -> None:
    """Has the run fail unless `holds`. A direct call then starts again, with exact shapes."""
    _faults.check(
        jnp.logical_not(holds),
        f"The program was traced on the assumption that {what}, which fails for this input. Call "
        "it outside jax.jit and jax.vmap, and load it without padded=True.",
        error=CaptureError,
    )


@functools.lru_cache(maxsize=1024)
def variable(name: str) -> Any:
    return jax.export.symbolic_shape(name, scope=_SCOPE)[0]


def substituted(size: Any, sizes: Mapping[str, Any]) -> Any:
    """`size`, or its text, with the expressions in `sizes` for some of its variables."""
    if not (is_free(size) or isinstance(size, str)):
        return size
    return _evaluate(
        str(size),
        lambda name: sizes[name] if name in sizes else variable(name),
        jax.core.max_dim,
        jax.core.min_dim,
    )


def sizes_in(value: Any) -> Iterator[Any]:
    """The symbolic sizes in the shape of a value, or among its items if it is a host value."""
    if isinstance(value, list | tuple):
        yield from itertools.chain.from_iterable(map(sizes_in, value))
    elif isinstance(value, Bounded):
        yield from filter(is_free, value.shape)
    elif is_symbolic(value):
        yield from filter(is_free, value.flat)
    elif is_free(value):
        yield value


def symbols_in(value: Any) -> set[str]:
    """The variables of `sizes_in(value)`."""
    return {name for size in sizes_in(value) for name in _variables(size)}


@functools.lru_cache(maxsize=4096)
def _variables(size: Any) -> list[str]:
    return _VARIABLE.findall(str(size))


def mapped_sizes(function: Callable[[Any], Any], value: np.ndarray) -> np.ndarray:
    """The host value with `function` of each of the items of `value`."""
    return host_sizes(list(map(function, value.flat))).reshape(value.shape)


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> Any:
    """`text` is how JAX prints a symbolic size, which is nearly Python."""
    return compile(text.replace("^", "**"), "<size>", "eval")


def _evaluate(
    text: str, read: Callable[[str], Any], larger: Callable[..., Any], smaller: Callable[..., Any]
) -> Any:
    names = {name: read(name) for name in _VARIABLE.findall(text)}
    names |= {"max": larger, "min": smaller}
    names |= {"floordiv": lambda a, b: a // b, "mod": lambda a, b: a % b}
    return eval(_compiled(text), {"__builtins__": {}}, names)


@functools.lru_cache(maxsize=4096)
def _largest(text: str, bounds: tuple[tuple[str, int], ...]) -> int:
    """The maximum over the sizes from 0 to `bounds`, found one symbol at a time.

    That could miss the peak of an odd expression, so results are checked against their bounds.
    """
    point, best = {name: float(bound) for name, bound in bounds}, 1.0
    for name, bound in bounds * 2:
        near = np.arange(min(bound, 1024) + 1.0)
        tried = np.concatenate([bound - near, near, np.geomspace(1, bound, 64).round()])
        at: dict[str, Any] = {key: size + 1 for key, size in point.items()}
        at[name] = tried + 1
        with np.errstate(all="ignore"):
            found = _evaluate(text, at.__getitem__, np.maximum, np.minimum)
        found = np.nan_to_num(found, posinf=0)
        point[name], best = tried[found.argmax()], max(best, found.max())
    return int(best)
