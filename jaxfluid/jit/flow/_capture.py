"""Running a function under a trace, with its control flow converted if it needs that."""

import dataclasses
import dis
import functools
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import flax.linen as linen
from flax.linen.module import InterceptorContext

from jaxfluid import _compat
from jaxfluid.errors import CaptureError
from jaxfluid.jit.flow._context import CONCRETIZATION_ERRORS, Context, active, current, refusal
from jaxfluid.jit.flow._convert import is_user_frame
from jaxfluid.jit.flow._copies import check_order
from jaxfluid.jit.flow._numbers import is_undecided
from jaxfluid.jit.flow._operators import callee

_T = TypeVar("_T")
# Gets a function through which to pass each of the user's callables before calling it.
_Body = Callable[[Callable[[Any], Any]], _T]


def capture(body: _Body[_T], max_loop_steps: int | None) -> _T:
    """Trace the pure `body` as it is, and only if it branches on a traced value, converted."""
    context = Context(max_loop_steps)
    # The retry is outside the handler, so that a second error is not chained to the first.
    try:
        result = _run(lambda: body(lambda function: function), context)
        if not context.must_convert():
            return result
    except Exception as error:
        if not (isinstance(error, CONCRETIZATION_ERRORS) or context.must_convert()):
            raise

    def checked(convert: Callable[[object], object]) -> _T:
        check_order(result := body(convert))
        return result

    return _run_converted(checked, Context(max_loop_steps))


def capture_inline(body: _Body[_T], max_loop_steps: int | None) -> _T:
    """Run `body` converted, in the caller's trace. It may write buffers, so it runs only once."""
    outer = current()
    bound = outer.max_loop_steps if max_loop_steps is None else max_loop_steps
    context = dataclasses.replace(outer, max_loop_steps=bound, unbound={}, failure=None, errors=[])
    try:
        return _run_converted(body, context)
    finally:
        outer.needs_conversion |= context.needs_conversion


def _run(function: Callable[[], _T], context: Context) -> _T:
    _observe()
    token = active.set(context)
    try:
        result = function()
    finally:
        active.reset(token)
    if context.failure is not None:
        raise context.failure
    return result


def _run_converted(body: _Body[_T], context: Context) -> _T:
    def converted() -> _T:
        try:
            with linen.intercept_methods(_convert_method):
                result = body(callee)
            context.raise_hidden()
            return result
        except Exception as error:
            failure = context.explained(error, in_block=False)
            raise failure from failure.__cause__

    try:
        return _run(converted, context)
    except CaptureError as error:
        current().errors.append(error)  # in case a program around this one swallows it
        raise


def _convert_method(
    method: Callable[..., _T],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    call: InterceptorContext,
) -> _T:
    """Reaches the methods of sub-layers, which linen calls through wrappers of its own."""
    scope = call.module.scope
    if call.method_name == "setup" or scope is None:
        return method(*args, **kwargs)
    # linen counts its keys in Python, so each step of a traced loop would draw the same numbers.
    steps = [index for index, counting in current().loops if id(call.module) not in counting]
    with _compat.folded_streams(scope, steps):
        return callee(call.orig_method)(*args, **kwargs)


@functools.cache
def _observe() -> None:
    _compat.observe_tracing_errors(lambda error: current().errors.append(error))
    _compat.observe_plain_failures(lambda: setattr(current(), "needs_conversion", True))
    _compat.observe_symbolic_sizes(_on_size)


def _on_size(caller: FrameType, question: str, size: object, other: object = 0) -> None:
    """Stops the user's code from acting on JAX's guess at whether a free size equals something."""
    if active.get() is None or not is_user_frame(caller):
        return
    if question != "__hash__" and not is_undecided(size, other):
        return
    current().needs_conversion = True
    # JAX's compiled caches hash their arguments too, with no frame of their own.
    if question != "__hash__" or dis.opname[caller.f_code.co_code[caller.f_lasti]] == "CONTAINS_OP":
        raise refusal(
            f"This depends on the free size {size}, in a way that cannot be converted. Compare it "
            "in a plain if statement, or give that size as a number in input_spec."
        )
