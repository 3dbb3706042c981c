"""A branch on a traced condition."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import jax

from jaxfluid import _faults
from jaxfluid.jit._signature import PYTREE_ADVICE
from jaxfluid.jit.flow._block import Mismatch, Traced, alone, pack, trace, unify, unpack
from jaxfluid.jit.flow._context import current
from jaxfluid.jit.flow._errors import here, refusal
from jaxfluid.jit.flow._slots import UNSET, Slot, Watch
from jaxfluid.jit.flow._syntax import RESULT, RETURNED, SKIP


def branch(
    condition: jax.Array, yes: Callable[[], Any], no: Callable[[], Any], no_jumped: str = ""
) -> None:
    """Run `yes` or `no` through `lax.cond`. `no_jumped` names a jump flag that is set on `no`."""
    watch = Watch(yes, no)
    blocks = trace(watch, yes), trace(watch, no)
    jumps = _jump(blocks[0]), _jump(blocks[1]) or no_jumped
    types: dict[Slot, Any] = {}
    unread: set[tuple[Slot, int]] = set()
    for slot in blocks[0].writes | blocks[1].writes:
        values = [block.writes.get(slot, watch.original(slot)) for block in blocks]
        if slot.name == no_jumped and values[0] is True:  # set on both paths, so known
            values[1] = True
        try:
            types[slot] = unify(*values)
        except Mismatch as mismatch:
            side = next((i for i in (0, 1) if _is_unread(slot, values[i], jumps[i])), None)
            if side is None:
                give_up(slot, f"is {mismatch} on its two paths")
            else:
                types[slot] = alone(values[1 - side])
                unread.add((slot, side))

    def path(side: int) -> Callable[[], list[jax.Array]]:
        def run() -> list[jax.Array]:
            values = {slot: watch.original(slot) for slot in types} | blocks[side].run()
            return pack(types, values | {slot: UNSET for slot, i in unread if i == side})

        return run

    unpack(types, _faults.hoisted(lambda: jax.lax.cond(condition, path(0), path(1))))


def give_up(slot: Slot, problem: str) -> None:
    """Leave a variable without a value, which is an error only if it is read. Refuse the rest."""
    advice = "Give it the same structure, shape and dtype on every path."
    if "Tracer" in problem:  # an array inside an object that JAX cannot open
        advice = PYTREE_ADVICE
    if slot.name.startswith("The order"):
        advice = "Add its keys in the same order on every path."
    if slot.name == RESULT or not slot.is_variable:
        raise refusal(f"{'The result' if slot.name == RESULT else slot.name} {problem}. {advice}")
    current().unbound[slot.name] = f"\n{here()}\nThere, {slot.name} {problem}. {advice}"
    slot.set(UNSET)


def _jump(block: Traced) -> str:
    """The flag of the jump with which `block` is sure to end, if any."""
    flags = {slot.name for slot, value in block.writes.items() if value is True}
    return RETURNED if RETURNED in flags else next((f for f in flags if f.startswith(SKIP)), "")


def _is_unread(slot: Slot, value: Any, jump: str) -> bool:
    """Whether the code that follows a path skips any use of what the path left in `slot`."""
    if slot.name == RESULT:
        return value is UNSET
    never_set = value is UNSET and slot.name not in current().unbound
    return bool(jump) and _is_local(slot) and (jump == RETURNED or never_set)


def _is_local(slot: Slot) -> bool:
    """Whether `slot` is a variable of the function that jumps, and so does not outlive it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        names = frame.f_code.co_cellvars
        if any(name == RETURNED or name.startswith(SKIP) for name in names):
            return slot.is_variable and slot.name in names
    return False
