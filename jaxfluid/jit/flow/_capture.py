"""Running a function under a trace, with its control flow converted if it needs that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as linen

from jaxfluid import _compat
from jaxfluid.jit.flow._bound import poison, report_overflow
from jaxfluid.jit.flow._context import Context, current, entered
from jaxfluid.jit.flow._errors import CONCRETIZATION_ERRORS, explained
from jaxfluid.jit.flow._operators import callee

# Gets a function through which to pass each of the user's callables before calling it.
Body = Callable[[Callable[[Any], Any]], Any]


class Captured(NamedTuple):
    """A result, already NaN if `overflow`: whether a loop hit its bound (False if none can)."""

    result: Any
    overflow: Any


def capture(body: Body, max_loop_steps: int | None) -> Captured:
    """Trace the pure `body` as it is, and only if it branches on a traced value, converted."""
    try:
        return _run(lambda: body(lambda function: function), max_loop_steps)
    except CONCRETIZATION_ERRORS:
        pass  # retried below, so that a second error is not chained to this one
    return _run_converted(body, max_loop_steps)


def capture_inline(body: Body, max_loop_steps: int | None) -> Any:
    """Run `body` converted, in the caller's trace. It may write buffers, so it runs only once."""
    bound = current().max_loop_steps if max_loop_steps is None else max_loop_steps
    result, overflow = _run_converted(body, bound, current().loops)
    report_overflow(overflow)
    return result


def _run(function: Callable[[], Any], max_loop_steps: int | None, loops: Any = ()) -> Captured:
    context = Context(max_loop_steps, loops=list(loops))
    with entered(context):
        result = function()
    if context.failure is not None:
        raise context.failure
    overflow = context.flags["overflow"]
    return Captured(poison(result, overflow), overflow)


def _run_converted(body: Body, max_loop_steps: int | None, loops: Any = ()) -> Captured:
    def converted() -> Any:
        try:
            with linen.intercept_methods(_convert_method):
                return body(callee)
        except Exception as error:
            failure = explained(error, current(), in_block=False)
            raise failure from failure.__cause__

    return _run(converted, max_loop_steps, loops)


def _convert_method(method: Any, args: Any, kwargs: Any, call: Any) -> Any:
    """Reaches the methods of sub-layers, which linen calls through wrappers of its own."""
    scope = call.module.scope
    if call.method_name == "setup" or scope is None:
        return method(*args, **kwargs)
    # linen counts its keys in Python, so each step of a traced loop would draw the same numbers.
    steps = [index for index, counting in current().loops if id(call.module) not in counting]
    with _compat.folded_streams(scope, steps):
        return callee(call.orig_method)(*args, **kwargs)
