"""A loop on a traced condition."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfluid import _faults, _pytrees
from jaxfluid.errors import CaptureError, LoopBoundError
from jaxfluid.jit.flow._block import Mismatch, Traced, Variable, alone, pack, trace, unify, unpack
from jaxfluid.jit.flow._branch import give_up
from jaxfluid.jit.flow._context import current
from jaxfluid.jit.flow._errors import file_and_line, here
from jaxfluid.jit.flow._slots import UNSET, Slot, Watch
from jaxfluid.jit.flow._syntax import RESULT


def loop(active: Any, step: Callable[[jax.Array], Any], length: int | None = None) -> None:
    """While `active`, `active = step(i)` for i from 0. `length` is a bound known to hold."""
    context, goes_on = current(), {"active": None}
    watch = Watch(step, goes_on)
    verdict = next(slot for slot in watch.before if slot.holder is goes_on)
    types: dict[Slot, Any] = {}  # what is carried from step to step
    scratch: set[Slot] = set()  # variables that each step makes anew

    def body(index: jax.Array, *carry: Any) -> None:
        unpack(types, carry)
        for slot in scratch:
            slot.set(UNSET)
        context.loops.append((index, watch.layers))
        try:
            goes_on["active"] = step(index)
        finally:
            context.loops.pop()

    # What a step writes can depend on what is traced, so trace until nothing new turns up.
    while True:
        start = (jnp.asarray(0), *pack(types, {slot: watch.original(slot) for slot in types}))
        traced = trace(watch, body, start)
        if not _widen(types, scratch, watch, traced, verdict):
            break

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        writes = traced.run(carry[1:])
        values = {slot: writes.get(slot, watch.original(slot)) for slot in types}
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
    for slot in scratch:
        slot.set(UNSET)


def _widen(
    types: dict[Slot, Any], scratch: set[Slot], watch: Watch, traced: Traced, verdict: Slot
) -> bool:
    """Make `types` and `scratch` cover what a step wrote; say if it must be traced again."""
    again = False
    for slot, value in traced.writes.items():
        if slot == verdict or slot in scratch:
            continue
        old = types.get(slot, watch.original(slot))
        try:
            new = alone(value) if old is UNSET and slot.name == RESULT else unify(old, value)
        except Mismatch as mismatch:
            give_up(slot, f"is {mismatch} before and after a step of the loop")
            scratch.add(slot)
            types.pop(slot, None)
            again |= old is not UNSET
            continue
        again |= slot not in types or _variables(new) != _variables(old)
        types[slot] = new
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
