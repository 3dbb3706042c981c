"""Tracing one block, and finding a type that fits a location's values from several paths."""

import dataclasses
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfluid import _faults, _pytrees
from jaxfluid._repr import array_type
from jaxfluid.errors import CaptureError, LoopBoundError
from jaxfluid.jit._arguments import PYTREE_ADVICE
from jaxfluid.jit.flow._context import (
    current,
    explained,
    file_and_line,
    here,
    raise_hidden,
    refusal,
)
from jaxfluid.jit.flow._copies import copy_of, guard, numpy_origins, parts_of, stand_for
from jaxfluid.jit.flow._numbers import (
    check_fits,
    is_ambiguous,
    is_number,
    mark,
    mark_ambiguous,
    unmarked,
)
from jaxfluid.jit.flow._rewrite import RESULT, RETURNED, SKIP
from jaxfluid.jit.flow._writes import UNSET, Location, WriteTracker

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
    writes: dict[Location, Any]

    def run(self, inputs: Sequence[Any] = ()) -> dict[Location, Any]:
        outputs = jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *inputs)

        def fill(leaf: Any) -> Any:
            return outputs[leaf.index] if isinstance(leaf, _Output) else leaf

        return {loc: _pytrees.tree_map(fill, value) for loc, value in self.writes.items()}


def trace(tracker: WriteTracker, block: Callable[..., Any], inputs: Sequence[Any] = ()) -> Traced:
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

        writes.update({loc: _map(output, value) for loc, value in tracker.changes().items()})
        return outputs

    try:
        return Traced(jax.make_jaxpr(traced)(*inputs), writes)
    except Exception as error:
        failure = explained(error, context, in_block=True)
        context.failure = context.failure or failure
        raise failure from failure.__cause__
    finally:
        tracker.restore()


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
    """The type of a location that only one path gives a value."""
    return _map(lambda leaf: _type(leaf) if isinstance(leaf, _Output) else leaf, value)


def pack(types: dict[Location, Any], values: dict[Location, Any]) -> list[jax.Array]:
    """The variable parts of `values`, cast to `types`."""
    arrays = []

    def take(kind: Any, value: Any = UNSET) -> None:
        if isinstance(kind, Variable):
            arrays.append(kind.cast(value))

    for loc, tree in types.items():
        _pytrees.tree_map(take, tree, *(() if values[loc] is UNSET else (values[loc],)))
    return arrays


def unpack(types: dict[Location, Any], arrays: Sequence[Any]) -> None:
    """Set each location from a result of `pack`."""
    rest = iter(arrays)

    def fill(kind: Any) -> Any:
        if not isinstance(kind, Variable):
            return kind
        if kind.python:
            return mark(next(rest))
        array = stand_for(unmarked(next(rest)), kind.numpy)
        return mark_ambiguous(array) if kind.ambiguous else array

    values = {loc: _map(fill, tree) for loc, tree in types.items()}
    for loc, value in values.items():
        loc.set(value)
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


def branch(
    condition: jax.Array, yes: Callable[[], Any], no: Callable[[], Any], no_jumped: str = ""
) -> None:
    """Run `yes` or `no` through `lax.cond`. `no_jumped` names a jump flag that is set on `no`."""
    tracker = WriteTracker(yes, no)
    blocks = trace(tracker, yes), trace(tracker, no)
    jumps = _jump(blocks[0]), _jump(blocks[1]) or no_jumped
    types: dict[Location, Any] = {}
    unread: set[tuple[Location, int]] = set()
    for loc in blocks[0].writes | blocks[1].writes:
        values = [block.writes.get(loc, tracker.original(loc)) for block in blocks]
        if loc.name == no_jumped and values[0] is True:  # set on both paths, so known
            values[1] = True
        try:
            types[loc] = unify(*values)
        except Mismatch as mismatch:
            side = next((i for i in (0, 1) if _is_unread(loc, values[i], jumps[i])), None)
            if side is None:
                give_up(loc, f"is {mismatch} on its two paths")
            else:
                types[loc] = alone(values[1 - side])
                unread.add((loc, side))

    def path(side: int) -> Callable[[], list[jax.Array]]:
        def run() -> list[jax.Array]:
            values = {loc: tracker.original(loc) for loc in types} | blocks[side].run()
            return pack(types, values | {loc: UNSET for loc, i in unread if i == side})

        return run

    unpack(types, _faults.hoisted(lambda: jax.lax.cond(condition, path(0), path(1))))


def give_up(loc: Location, problem: str) -> None:
    """Leave a variable without a value, which is an error only if it is read. Refuse the rest."""
    advice = "Give it the same structure, shape and dtype on every path."
    if "Tracer" in problem:  # an array inside an object that JAX cannot open
        advice = PYTREE_ADVICE
    if loc.name.startswith("The order"):
        advice = "Add its keys in the same order on every path."
    if loc.name == RESULT or not loc.is_variable:
        raise refusal(f"{'The result' if loc.name == RESULT else loc.name} {problem}. {advice}")
    current().unbound[loc.name] = f"\n{here()}\nThere, {loc.name} {problem}. {advice}"
    loc.set(UNSET)


def _jump(block: Traced) -> str:
    """The flag of the jump with which `block` is sure to end, if any."""
    flags = {loc.name for loc, value in block.writes.items() if value is True}
    return RETURNED if RETURNED in flags else next((f for f in flags if f.startswith(SKIP)), "")


def _is_unread(loc: Location, value: Any, jump: str) -> bool:
    """Whether the code that follows a path skips any use of what the path left in `location`."""
    if loc.name == RESULT:
        return value is UNSET
    never_set = value is UNSET and loc.name not in current().unbound
    return bool(jump) and _is_local(loc) and (jump == RETURNED or never_set)


def _is_local(loc: Location) -> bool:
    """Whether `location` is a variable of the function that jumps, and so does not outlive it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        names = frame.f_code.co_cellvars
        if any(name == RETURNED or name.startswith(SKIP) for name in names):
            return loc.is_variable and loc.name in names
    return False


def loop(active: Any, step: Callable[[jax.Array], Any], length: int | None = None) -> None:
    """While `active`, `active = step(i)` for i from 0. `length` is a bound known to hold."""
    context, goes_on = current(), {"active": None}
    tracker = WriteTracker(step, goes_on)
    verdict = next(loc for loc in tracker.before if loc.holder is goes_on)
    types: dict[Location, Any] = {}  # what is carried from step to step
    scratch: set[Location] = set()  # variables that each step makes anew

    def body(index: jax.Array, *carry: Any) -> None:
        unpack(types, carry)
        for loc in scratch:
            loc.set(UNSET)
        context.loops.append((index, tracker.layers))
        try:
            goes_on["active"] = step(index)
        finally:
            context.loops.pop()

    # What a step writes can depend on what is traced, so trace until nothing new turns up.
    while True:
        start = (jnp.asarray(0), *pack(types, {loc: tracker.original(loc) for loc in types}))
        traced = trace(tracker, body, start)
        if not _widen(types, scratch, tracker, traced, verdict):
            break

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        writes = traced.run(carry[1:])
        values = {loc: writes.get(loc, tracker.original(loc)) for loc in types}
        return jnp.asarray(writes[verdict], bool), carry[1] + 1, *pack(types, values)

    def masked(carry: tuple[Any, ...], _: None) -> tuple[Any, None]:
        # A cond, not a select: steps past the end may give NaN, which would reach the gradient.
        return jax.lax.cond(carry[0], advance, lambda same: same, carry), None

    carry = (jnp.asarray(active, bool), *start)
    bound = context.max_loop_steps if length is None else length
    if bound is None:
        place = here()
        carry = _faults.hoisted(lambda: jax.lax.while_loop(lambda c: c[0], advance, carry))
        carry = tuple(_unbounded.bind(x, place=place) if _is_real(x) else x for x in carry)
    else:
        carry, _ = _faults.hoisted(lambda: jax.lax.scan(masked, carry, length=bound))
    if length is None and bound is not None:
        message = (
            f"The loop at {file_and_line()} was still running after max_loop_steps={bound} steps. "
            "Raise max_loop_steps, or check that the loop ends."
        )
        carry = _faults.spoiled(carry, _faults.check(carry[0], message, error=LoopBoundError))
    unpack(types, carry[2:])
    for loc in scratch:
        loc.set(UNSET)


def _widen(
    types: dict[Location, Any],
    scratch: set[Location],
    tracker: WriteTracker,
    traced: Traced,
    verdict: Location,
) -> bool:
    """Make `types` and `scratch` cover what a step wrote; say if it must be traced again."""
    again = False
    for loc, value in traced.writes.items():
        if loc == verdict or loc in scratch:
            continue
        old = types.get(loc, tracker.original(loc))
        try:
            new = alone(value) if old is UNSET and loc.name == RESULT else unify(old, value)
        except Mismatch as mismatch:
            give_up(loc, f"is {mismatch} before and after a step of the loop")
            scratch.add(loc)
            types.pop(loc, None)
            again |= old is not UNSET
            continue
        again |= loc not in types or _variables(new) != _variables(old)
        types[loc] = new
    return again


def _variables(tree: Any) -> list[Any]:
    return [leaf if isinstance(leaf, Variable) else None for leaf in _pytrees.leaves(tree)]


def _is_real(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _refuse_gradient(cotangent: Any, _: Any, *, place: str) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    raise CaptureError(
        f"{place}\nA gradient through this loop needs a bound on its steps. Pass max_loop_steps= "
        "to jf.to_static or jf.minimize."
    )


# The identity, put on the results of a `while_loop`. A reverse pass meets it before the loop, whose
# own error knows nothing of max_loop_steps. Forward-mode derivatives pass through.
_unbounded = Primitive("unbounded_loop")
_unbounded.def_impl(lambda x, place: x)
_unbounded.def_abstract_eval(lambda x, place: x)
ad.deflinear2(_unbounded, _refuse_gradient)
batching.defvectorized(_unbounded)
mlir.register_lowering(_unbounded, lambda _, x, place: [x])
