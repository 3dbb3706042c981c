"""Tracing one block, and finding a type that fits a slot's values from several paths."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jaxfluid import _pytrees
from jaxfluid._repr import array_type
from jaxfluid.jit.flow._context import current
from jaxfluid.jit.flow._copies import copy_of, guard, numpy_origins, parts_of, stand_for
from jaxfluid.jit.flow._errors import explained, raise_hidden
from jaxfluid.jit.flow._numbers import (
    check_fits,
    is_ambiguous,
    is_number,
    mark,
    mark_ambiguous,
    unmarked,
)
from jaxfluid.jit.flow._slots import UNSET, Slot, Watch

_NUMBERS = (jax.Array, np.ndarray, np.number, np.bool_, int, float, complex)


@dataclasses.dataclass(frozen=True)
class _Output:
    """Stands for an array that a traced block computes."""

    index: int
    type: "Variable"


@dataclasses.dataclass(frozen=True)
class Traced:
    """A block as a jaxpr, and what it wrote: pytrees with an `_Output` for each new array."""

    jaxpr: Any
    writes: dict[Slot, Any]

    def run(self, inputs: Sequence[Any] = ()) -> dict[Slot, Any]:
        outputs = jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *inputs)

        def fill(leaf: Any) -> Any:
            return outputs[leaf.index] if isinstance(leaf, _Output) else leaf

        return {slot: _pytrees.tree_map(fill, value) for slot, value in self.writes.items()}


def trace(watch: Watch, block: Callable[..., Any], inputs: Sequence[Any] = ()) -> Traced:
    """Trace `block(*inputs)`, and undo what it wrote."""
    context, writes = current(), {}
    earlier_errors = len(context.errors)

    def traced(*tracers: Any) -> list[Any]:
        block(*tracers)
        raise_hidden(context, earlier_errors)
        outputs: list[Any] = []

        def output(leaf: Any) -> Any:
            if not isinstance(leaf, jax.core.Tracer):
                return leaf
            outputs.append(leaf)
            return _Output(len(outputs) - 1, _type(leaf))

        writes.update({slot: _map(output, value) for slot, value in watch.changes().items()})
        return outputs

    try:
        return Traced(jax.make_jaxpr(traced)(*inputs), writes)
    except Exception as error:
        failure = explained(error, context, in_block=True)
        context.failure = context.failure or failure
        raise failure from failure.__cause__
    finally:
        watch.restore()


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree_map` that records its copies, and makes none of a container that can stay."""
    parts, structure = parts_of(tree)
    if structure is None:
        return function(tree)
    mapped = [_map(function, part) for part in parts]
    unchanged = all(a is b for a, b in zip(mapped, parts, strict=True))
    # A type is never handed out itself, since the user's code may change it.
    return tree if unchanged and id(tree) not in current().copies else copy_of(mapped, tree)


@dataclasses.dataclass(frozen=True)
class Variable:
    """The type of an array whose value depends on the path taken."""

    shape: tuple[int, ...]
    dtype: Any
    weak: bool
    python: bool  # a Python number or bool on every path
    ambiguous: bool  # a bool that is Python's, and may be True, on only some paths
    numpy: tuple[np.ndarray, ...] = dataclasses.field(compare=False)  # those that it may be

    def cast(self, value: Any) -> jax.Array:
        if value is UNSET:  # on a path that will not read it
            value = np.nan if jnp.issubdtype(self.dtype, jnp.inexact) else 0
            if jax.dtypes.issubdtype(self.dtype, jax.dtypes.prng_key):
                return jax.lax.full(self.shape, 0, self.dtype)
        if type(value) is int and jnp.issubdtype(self.dtype, jnp.floating):
            value = float(value)
        if self.weak:
            check_fits(value)
        if self.weak:  # so that it goes on mixing with any dtype, like the Python number it was
            return jnp.broadcast_to(jnp.asarray(value) * np.ones((), self.dtype).item(), self.shape)
        return jnp.broadcast_to(jnp.asarray(value, self.dtype), self.shape)


class Mismatch(Exception):
    """No one type fits two values."""


def unify(a: Any, b: Any) -> Any:
    """A pytree like both, with a `Variable` wherever they may differ."""
    if a is b:
        return a
    (parts, structure), (others, other_structure) = parts_of(a), parts_of(b)
    if a is UNSET or b is UNSET or structure != other_structure:
        raise Mismatch(f"{describe(a)} and {describe(b)}")
    if structure is None:
        return _unify_leaves(a, b)
    if _pytrees.is_reordered(a):
        others = [b[key] for key in a]
    return copy_of([unify(*pair) for pair in zip(parts, others, strict=True)], a, b)


def alone(value: Any) -> Any:
    """The type of a slot that only one path gives a value."""
    return _map(lambda leaf: _type(leaf) if isinstance(leaf, _Output) else leaf, value)


def pack(types: dict[Slot, Any], values: dict[Slot, Any]) -> list[jax.Array]:
    """The variable parts of `values`, cast to `types`."""
    arrays = []

    def take(kind: Any, value: Any = UNSET) -> None:
        if isinstance(kind, Variable):
            arrays.append(kind.cast(value))

    for slot, tree in types.items():
        _pytrees.tree_map(take, tree, *(() if values[slot] is UNSET else (values[slot],)))
    return arrays


def unpack(types: dict[Slot, Any], arrays: Sequence[Any]) -> None:
    """Set each slot from a result of `pack`."""
    rest = iter(arrays)

    def fill(kind: Any) -> Any:
        if not isinstance(kind, Variable):
            return kind
        if kind.python:
            return mark(next(rest))
        array = stand_for(unmarked(next(rest)), kind.numpy)
        return mark_ambiguous(array) if kind.ambiguous else array

    values = {slot: _map(fill, tree) for slot, tree in types.items()}
    for slot, value in values.items():
        slot.set(value)
    guard(list(values.values()))


class _Text(str):
    """Shows without quotes inside a container."""

    __repr__ = str.__str__


def describe(value: Any) -> str:
    def leaf(x: Any) -> Any:
        if not isinstance(x, (*_NUMBERS, _Output, Variable)):
            return x
        return _Text(array_type(_type(x)))

    return repr(_pytrees.tree_map(leaf, value))


def _type(leaf: Any) -> Variable:
    if isinstance(leaf, Variable):
        return leaf
    if isinstance(leaf, _Output):
        return leaf.type
    kind = jax.typeof(0 if type(leaf) is int or is_symbolic_dim(leaf) else leaf)
    weak = kind.weak_type and kind.dtype != bool
    return Variable(
        kind.shape, kind.dtype, weak, is_number(leaf), is_ambiguous(leaf), numpy_origins(leaf)
    )


def _is_constant(leaf: Any) -> bool:
    return isinstance(leaf, str | bytes | int | float) or is_symbolic_dim(leaf)


def _unify_leaves(a: Any, b: Any) -> Any:
    if a is b or (type(a) is type(b) and _is_constant(a) and a == b):
        return a
    mismatch = Mismatch(f"{describe(a)} and {describe(b)}")
    if not all(isinstance(x, (*_NUMBERS, _Output, Variable)) or is_number(x) for x in (a, b)):
        raise mismatch
    first, second = _type(a), _type(b)
    # Python's 0 is how a sum starts, whatever the shape of its terms.
    shapes = {t.shape for t, x in ((first, a), (second, b)) if type(x) not in (int, float) or x}
    if len(shapes) > 1:
        raise mismatch
    weak, python = first.weak and second.weak, first.python and second.python
    dtype = first.dtype
    if dtype != second.dtype:
        if not (first.weak or second.weak):
            raise mismatch
        samples = [np.zeros((), t.dtype).item() if t.weak else t.dtype for t in (first, second)]
        dtype, weak = jnp.result_type(*samples), weak or python
    counts = (t.ambiguous or (t.python and x is not False) for t, x in ((first, a), (second, b)))
    ambiguous = jnp.issubdtype(dtype, bool) and not python and any(counts)
    numpy = {id(array): array for array in first.numpy + second.numpy}
    return Variable(next(iter(shapes), ()), dtype, weak, python, ambiguous, tuple(numpy.values()))
