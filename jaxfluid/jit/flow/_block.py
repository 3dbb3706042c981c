"""Tracing one block, and finding a type that fits a slot's values from several paths."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxfluid._repr import array_type
from jaxfluid.jit.flow._context import current
from jaxfluid.jit.flow._errors import explained
from jaxfluid.jit.flow._slots import UNSET, Slot, Watch

_NUMBERS = (jax.Array, np.ndarray, np.number, np.bool_, int, float, complex)


@dataclasses.dataclass(frozen=True)
class _Output:
    """Stands for an array that a traced block computes."""

    index: int
    type: Any


@dataclasses.dataclass(frozen=True)
class Traced:
    """A block as a jaxpr, and what it wrote: pytrees with an `_Output` for each new array."""

    jaxpr: Any
    writes: dict[Slot, Any]

    def run(self, inputs: Sequence[Any] = ()) -> dict[Slot, Any]:
        outputs = jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *inputs)

        def fill(leaf: Any) -> Any:
            return outputs[leaf.index] if isinstance(leaf, _Output) else leaf

        return {slot: _map_new(fill, value) for slot, value in self.writes.items()}


def trace(watch: Watch, block: Callable[..., Any], inputs: Sequence[Any] = ()) -> Traced:
    """Trace `block(*inputs)`, and undo what it wrote."""
    context, writes = current(), {}
    outer = context.trace
    reachable = context.is_reachable

    def traced(*tracers: Any) -> list[Any]:
        context.trace = get_opaque_trace_state() if reachable else outer
        block(*tracers)
        outputs: list[Any] = []

        def output(leaf: Any) -> Any:
            if not isinstance(leaf, jax.core.Tracer):
                return leaf
            outputs.append(leaf)
            return _Output(len(outputs) - 1, jax.typeof(leaf))

        writes.update({slot: _map_new(output, value) for slot, value in watch.changes().items()})
        return outputs

    try:
        return Traced(jax.make_jaxpr(traced)(*inputs), writes)
    except Exception as error:
        failure = explained(error, context, in_block=True)
        context.failure = context.failure or failure
        raise failure from failure.__cause__
    finally:
        context.trace = outer
        watch.restore()


def _map_new(function: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map` that keeps dict order, and the identity of what it leaves unchanged."""
    if type(tree) is dict:
        new = {key: _map_new(function, value) for key, value in tree.items()}
        return tree if all(new[key] is tree[key] for key in tree) else new
    parts, structure = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
    if len(parts) == 1 and parts[0] is tree:
        return function(tree)
    mapped = [_map_new(function, part) for part in parts]
    unchanged = all(a is b for a, b in zip(mapped, parts, strict=True))
    return tree if unchanged else jax.tree.unflatten(structure, mapped)


@dataclasses.dataclass(frozen=True)
class Variable:
    """The type of an array whose value depends on the path taken."""

    shape: tuple[int, ...]
    dtype: Any
    weak: bool

    def cast(self, value: Any) -> jax.Array:
        if value is UNSET:  # on a path that will not read it
            value = np.nan if jnp.issubdtype(self.dtype, jnp.inexact) else 0
            if jax.dtypes.issubdtype(self.dtype, jax.dtypes.prng_key):
                return jax.lax.full(self.shape, 0, self.dtype)
        if self.weak:  # so that it goes on mixing with any dtype, like the Python number it was
            return jnp.broadcast_to(jnp.asarray(value) * np.ones((), self.dtype).item(), self.shape)
        return jnp.broadcast_to(jnp.asarray(value, self.dtype), self.shape)


class Mismatch(Exception):
    """No one type fits two values."""


def unify(a: Any, b: Any) -> Any:
    """A pytree like both, with a `Variable` wherever they may differ."""
    if a is b:
        return a
    structures = {jax.tree.structure(a), jax.tree.structure(b)}
    if a is UNSET or b is UNSET or len(structures) > 1:
        raise Mismatch(f"{describe(a)} and {describe(b)}")
    others = iter(jax.tree.leaves(b))
    return _with_leaves(a, [_unify_leaves(leaf, next(others)) for leaf in jax.tree.leaves(a)])


def alone(value: Any) -> Any:
    """The type of a slot that only one path gives a value."""
    return _map_new(lambda leaf: _type(leaf) if isinstance(leaf, _Output) else leaf, value)


def pack(types: dict[Slot, Any], values: dict[Slot, Any]) -> list[jax.Array]:
    """The variable parts of `values`, cast to `types`."""
    arrays = []
    for slot, tree in types.items():
        kinds, value = jax.tree.leaves(tree), values[slot]
        leaves = [UNSET] * len(kinds) if value is UNSET else jax.tree.leaves(value)
        pairs = zip(kinds, leaves, strict=True)
        arrays += [kind.cast(leaf) for kind, leaf in pairs if isinstance(kind, Variable)]
    return arrays


def unpack(types: dict[Slot, Any], arrays: Sequence[Any]) -> None:
    """Set each slot from a result of `pack`."""
    rest = iter(arrays)
    for slot, tree in types.items():
        leaves = [next(rest) if isinstance(k, Variable) else k for k in jax.tree.leaves(tree)]
        slot.set(_with_leaves(tree, leaves))


class _Text(str):
    """Shows without quotes inside a container."""

    __repr__ = str.__str__


def describe(value: Any) -> str:
    def leaf(x: Any) -> Any:
        if not isinstance(x, (*_NUMBERS, _Output, Variable)):
            return x
        return _Text(array_type(_type(x)))

    return repr(jax.tree.map(leaf, value))


def _with_leaves(tree: Any, leaves: list[Any]) -> Any:
    def reorder(like: Any, new: Any) -> Any:  # JAX sorts the keys of a dict
        if type(like) is dict:
            return {key: reorder(like[key], new[key]) for key in like}
        return type(like)(map(reorder, like, new)) if type(like) in (list, tuple) else new

    if all(a is b for a, b in zip(leaves, jax.tree.leaves(tree), strict=True)):
        return tree
    return reorder(tree, jax.tree.unflatten(jax.tree.structure(tree), leaves))


def _type(leaf: Any) -> Variable:
    if isinstance(leaf, Variable):
        return leaf
    kind = leaf.type if isinstance(leaf, _Output) else jax.typeof(leaf)
    return Variable(kind.shape, kind.dtype, kind.weak_type and kind.dtype != bool)


def _unify_leaves(a: Any, b: Any) -> Any:
    if a is b or (type(a) is type(b) and isinstance(a, str | bytes | int | float) and a == b):
        return a
    mismatch = Mismatch(f"{describe(a)} and {describe(b)}")
    if not all(isinstance(x, (*_NUMBERS, _Output, Variable)) for x in (a, b)):
        raise mismatch
    first, second = _type(a), _type(b)
    # Python's 0 is how a sum starts, whatever the shape of its terms.
    shapes = {t.shape for t, x in ((first, a), (second, b)) if type(x) not in (int, float) or x}
    if len(shapes) > 1:
        raise mismatch
    weak = first.weak and second.weak
    if first.dtype == second.dtype:
        return Variable(next(iter(shapes), ()), first.dtype, weak)
    if not (first.weak or second.weak):
        raise mismatch
    samples = [np.zeros((), t.dtype).item() if t.weak else t.dtype for t in (first, second)]
    return Variable(next(iter(shapes), ()), jnp.result_type(*samples), weak)
