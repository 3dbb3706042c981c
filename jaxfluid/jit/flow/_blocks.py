"""Branches and loops on a traced condition.

Each block is traced once to a jaxpr, and its writes are undone. Every location that a block wrote
then gets one type that fits its values from all paths, and the parts that differ are carried
through `lax.cond` or the loop as arrays.
"""

import dataclasses
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jaxfluid import _faults, _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import array_type
from jaxfluid.errors import CaptureError, LoopBoundError
from jaxfluid.jit._arguments import PYTREE_ADVICE
from jaxfluid.jit.flow._context import current, file_and_line, here, refusal
from jaxfluid.jit.flow._copies import copy_of, guard, numpy_origins, parts_of, stand_for
from jaxfluid.jit.flow._numbers import (
    check_fits,
    is_ambiguous,
    is_free_size,
    is_number,
    mark,
    mark_ambiguous,
    unmarked,
)
from jaxfluid.jit.flow._rewrite import RESULT, RETURNED, SKIP
from jaxfluid.jit.flow._writes import UNSET, Location, WriteTracker

_NUMBERS = (jax.Array, np.ndarray, np.number, np.bool_, int, float, complex)

_Values = dict[Location, PyTree]  # or their types, which have a `_Varying` for each traced part


@dataclasses.dataclass(frozen=True)
class _Varying:
    """The type of an array whose value depends on the path taken."""

    shape: tuple[int, ...]
    dtype: np.dtype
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
        if self.weak:  # so that it goes on mixing with any dtype, like the Python number it was
            check_fits(value)
            return jnp.broadcast_to(jnp.asarray(value) * np.ones((), self.dtype).item(), self.shape)
        return jnp.broadcast_to(jnp.asarray(value, self.dtype), self.shape)


@dataclasses.dataclass(frozen=True)
class _Output:
    """Stands for an array that a traced block computes."""

    index: int
    type: _Varying


@dataclasses.dataclass(frozen=True)
class _TracedBlock:
    """A block as a jaxpr, and what it wrote: pytrees with an `_Output` for each new array."""

    jaxpr: ClosedJaxpr
    writes: _Values

    def run(self, inputs: Sequence[jax.Array] = ()) -> _Values:
        outputs = jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *inputs)

        def fill(leaf: object) -> object:
            return outputs[leaf.index] if isinstance(leaf, _Output) else leaf

        return {loc: _pytrees.tree_map(fill, value) for loc, value in self.writes.items()}


class _Mismatch(Exception):
    """No one type fits two values."""


def branch(
    condition: jax.Array, yes: Callable[[], object], no: Callable[[], object], no_jumped: str = ""
) -> None:
    """Run `yes` or `no` through `lax.cond`. `no_jumped` names a jump flag that is set on `no`."""
    tracker = WriteTracker(yes, no)
    blocks = _trace(tracker, yes), _trace(tracker, no)
    jumps = _jump(blocks[0]), _jump(blocks[1]) or no_jumped
    types: _Values = {}
    unread: set[tuple[Location, int]] = set()
    for loc in blocks[0].writes | blocks[1].writes:
        values = [block.writes.get(loc, tracker.original(loc)) for block in blocks]
        if loc.name == no_jumped and values[0] is True:  # set on both paths, so known
            values[1] = True
        try:
            types[loc] = _unify(*values)
        except _Mismatch as mismatch:
            side = next((i for i in (0, 1) if _is_unread(loc, values[i], jumps[i])), None)
            if side is None:
                _unbind_or_refuse(loc, f"is {mismatch} on its two paths")
            else:
                types[loc] = _type_of_one_path(values[1 - side])
                unread.add((loc, side))

    def path(side: int) -> list[jax.Array]:
        values = {loc: tracker.original(loc) for loc in types} | blocks[side].run()
        return _pack(types, values | {loc: UNSET for loc, i in unread if i == side})

    arrays = _faults.hoisted(lambda: jax.lax.cond(condition, lambda: path(0), lambda: path(1)))
    _unpack(types, arrays)


def _jump(block: _TracedBlock) -> str:
    """The flag of the jump with which `block` is sure to end, if any."""
    flags = {loc.name for loc, value in block.writes.items() if value is True}
    return RETURNED if RETURNED in flags else next((f for f in flags if f.startswith(SKIP)), "")


def _is_unread(loc: Location, value: object, jump: str) -> bool:
    """Whether the code that follows a path skips any use of what the path left in `loc`."""
    if loc.name == RESULT:
        return value is UNSET
    never_set = value is UNSET and loc.name not in current().unbound
    return bool(jump) and _is_local(loc) and (jump == RETURNED or never_set)


def _is_local(loc: Location) -> bool:
    """Whether `loc` is a variable of the function that jumps, and so does not outlive it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        names = frame.f_code.co_cellvars
        if any(name == RETURNED or name.startswith(SKIP) for name in names):
            return loc.is_variable and loc.name in names
    return False


def loop(active: ArrayLike, step: Callable[[jax.Array], object], length: int | None = None) -> None:
    """While `active`, `active = step(i)` for i from 0. `length` is a bound known to hold."""
    context = current()
    goes_on: dict[str, object] = {"active": None}
    tracker = WriteTracker(step, goes_on)
    condition = next(loc for loc in tracker.before if loc.holder is goes_on)
    types: _Values = {}  # what is carried from step to step
    scratch: set[Location] = set()  # variables that each step makes anew

    def body(index: jax.Array, *carry: jax.Array) -> None:
        _unpack(types, carry)
        for loc in scratch:
            loc.set(UNSET)
        context.loops.append((index, tracker.layers))
        try:
            goes_on["active"] = step(index)
        finally:
            context.loops.pop()

    # What a step writes can depend on what is traced, so trace until nothing new turns up.
    while True:
        start = (jnp.asarray(0), *_pack(types, {loc: tracker.original(loc) for loc in types}))
        traced = _trace(tracker, body, start)
        if not _widen(types, scratch, tracker, traced, condition):
            break

    def advance(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        writes = traced.run(carry[1:])
        values = {loc: writes.get(loc, tracker.original(loc)) for loc in types}
        return jnp.asarray(writes[condition], bool), carry[1] + 1, *_pack(types, values)

    def masked(carry: tuple[jax.Array, ...], _: None) -> tuple[PyTree, None]:
        # A cond, not a select: steps past the end may give NaN, which would reach the gradient.
        return jax.lax.cond(carry[0], advance, lambda same: same, carry), None

    carry = (jnp.asarray(active, bool), *start)
    bound = context.max_loop_steps if length is None else length
    if bound is None:
        place = here()
        carry = _faults.hoisted(lambda: jax.lax.while_loop(lambda c: c[0], advance, carry))
        carry = tuple(
            _unbounded.bind(x, place=place) if jnp.issubdtype(x.dtype, jnp.inexact) else x
            for x in carry
        )
    else:
        carry, _ = _faults.hoisted(lambda: jax.lax.scan(masked, carry, length=bound))
    if length is None and bound is not None:
        message = (
            f"The loop at {file_and_line()} was still running after max_loop_steps={bound} steps. "
            "Raise max_loop_steps, or check that the loop ends."
        )
        carry = _faults.spoiled(carry, _faults.check(carry[0], message, error=LoopBoundError))
    _unpack(types, carry[2:])
    for loc in scratch:
        loc.set(UNSET)


def _widen(
    types: _Values,
    scratch: set[Location],
    tracker: WriteTracker,
    traced: _TracedBlock,
    condition: Location,
) -> bool:
    """Make `types` and `scratch` cover what a step wrote; say if it must be traced again."""
    again = False
    for loc, value in traced.writes.items():
        if loc == condition or loc in scratch:
            continue
        old = types.get(loc, tracker.original(loc))
        try:
            new = (
                _type_of_one_path(value)
                if old is UNSET and loc.name == RESULT
                else _unify(old, value)
            )
        except _Mismatch as mismatch:
            _unbind_or_refuse(loc, f"is {mismatch} before and after a step of the loop")
            scratch.add(loc)
            types.pop(loc, None)
            again |= old is not UNSET
            continue
        again |= loc not in types or _varying_leaves(new) != _varying_leaves(old)
        types[loc] = new
    return again


def _varying_leaves(tree: PyTree) -> list[_Varying | None]:
    return [leaf if isinstance(leaf, _Varying) else None for leaf in _pytrees.leaves(tree)]


def _unbind_or_refuse(loc: Location, problem: str) -> None:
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


def _trace(
    tracker: WriteTracker, block: Callable[..., object], inputs: Sequence[jax.Array] = ()
) -> _TracedBlock:
    """Trace `block(*inputs)`, and undo what it wrote."""
    context, writes = current(), {}
    earlier_errors = len(context.errors)

    def traced(*tracers: jax.Array) -> list[jax.core.Tracer]:
        block(*tracers)
        context.raise_hidden(earlier_errors)
        outputs: list[jax.core.Tracer] = []

        def output(leaf: object) -> object:
            if not isinstance(leaf, jax.core.Tracer):
                return leaf
            outputs.append(leaf)
            return _Output(len(outputs) - 1, _type(leaf))

        writes.update({loc: _map(output, value) for loc, value in tracker.changes().items()})
        return outputs

    try:
        return _TracedBlock(jax.make_jaxpr(traced)(*inputs), writes)
    except Exception as error:
        failure = context.explained(error, in_block=True)
        context.failure = context.failure or failure
        raise failure from failure.__cause__
    finally:
        tracker.restore()


def _map(function: Callable[[object], object], tree: PyTree) -> PyTree:
    """`tree_map` that records its copies, and makes none of a container that can stay."""
    parts, structure = parts_of(tree)
    if structure is None:
        return function(tree)
    mapped = [_map(function, part) for part in parts]
    unchanged = all(a is b for a, b in zip(mapped, parts, strict=True))
    # A type is never handed out itself, since the user's code may change it.
    return tree if unchanged and id(tree) not in current().copies else copy_of(mapped, tree)


def _unify(a: PyTree, b: PyTree) -> PyTree:
    """A pytree like both, with a `_Varying` wherever they may differ."""
    if a is b:
        return a
    (parts, structure), (others, other_structure) = parts_of(a), parts_of(b)
    if a is UNSET or b is UNSET or structure != other_structure:
        raise _Mismatch(f"{_describe(a)} and {_describe(b)}")
    if structure is None:
        return _unify_leaves(a, b)
    if _pytrees.is_reordered(a):
        others = [b[key] for key in a]
    return copy_of([_unify(*pair) for pair in zip(parts, others, strict=True)], a, b)


def _type_of_one_path(value: PyTree) -> PyTree:
    """The type of a location that only one path gives a value."""
    return _map(lambda leaf: _type(leaf) if isinstance(leaf, _Output) else leaf, value)


def _pack(types: _Values, values: _Values) -> list[jax.Array]:
    """The variable parts of `values`, cast to `types`."""
    arrays = []

    def take(kind: object, value: object = UNSET) -> None:
        if isinstance(kind, _Varying):
            arrays.append(kind.cast(value))

    for loc, tree in types.items():
        _pytrees.tree_map(take, tree, *(() if values[loc] is UNSET else (values[loc],)))
    return arrays


def _unpack(types: _Values, arrays: Sequence[jax.Array]) -> None:
    """Set each location from a result of `_pack`."""
    rest = iter(arrays)

    def fill(kind: object) -> object:
        if not isinstance(kind, _Varying):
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


def _describe(value: object) -> str:
    def leaf(x: object) -> object:
        if not isinstance(x, (*_NUMBERS, _Output, _Varying)):
            return x
        return _Text(array_type(_type(x)))

    return repr(_pytrees.tree_map(leaf, value))


def _type(leaf: object) -> _Varying:
    if isinstance(leaf, _Varying):
        return leaf
    if isinstance(leaf, _Output):
        return leaf.type
    kind = jax.typeof(0 if type(leaf) is int or is_free_size(leaf) else leaf)
    weak = kind.weak_type and kind.dtype != bool
    return _Varying(
        kind.shape, kind.dtype, weak, is_number(leaf), is_ambiguous(leaf), numpy_origins(leaf)
    )


def _is_constant(leaf: object) -> bool:
    return isinstance(leaf, str | bytes | int | float) or is_free_size(leaf)


def _unify_leaves(a: object, b: object) -> object:
    if a is b or (type(a) is type(b) and _is_constant(a) and a == b):
        return a
    mismatch = _Mismatch(f"{_describe(a)} and {_describe(b)}")
    if not all(isinstance(x, (*_NUMBERS, _Output, _Varying)) or is_number(x) for x in (a, b)):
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
    return _Varying(next(iter(shapes), ()), dtype, weak, python, ambiguous, tuple(numpy.values()))


def _refuse_gradient(cotangent: object, _: object, *, place: str) -> list[None]:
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
