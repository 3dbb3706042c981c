"""What converted code calls. Each is plain Python until it meets a traced condition."""

import builtins
import functools
import operator
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid.errors import CaptureError
from jaxfluid.jit.flow import _sequences
from jaxfluid.jit.flow._branch import branch
from jaxfluid.jit.flow._context import current
from jaxfluid.jit.flow._convert import convert
from jaxfluid.jit.flow._errors import refusal
from jaxfluid.jit.flow._loop import loop
from jaxfluid.jit.flow._syntax import SKIP

Block = Callable[[], Any]

# Up to this many steps of known number are unrolled, which keeps their items Python values.
_UNROLLED = 32
_MOST_GUARDED_STEPS = 1000


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def truth(value: Any) -> Any:
    """`bool(value)`, or a traced boolean if that is not known yet."""
    if not _is_traced(value):
        return bool(value)
    if value.size != 1:
        raise refusal(f"The condition has shape {value.shape}. Reduce it with .any() or .all().")
    return (value.reshape(()) if value.ndim else value).astype(bool)


def if_(condition: Any, yes: Block, no: Block) -> None:
    if _is_traced(condition):
        branch(condition, yes, no)
    else:
        (yes if condition else no)()


def unless(jumped: Any, flag: str, rest: Block) -> None:
    if _is_traced(jumped):
        branch(~jumped, rest, lambda: None, flag)
    elif not jumped:
        rest()


def choose(condition: Any, yes: Block, no: Block) -> Any:
    if not _is_traced(condition):
        return yes() if condition else no()
    _jf_result: Any  # this name makes a mismatch an error at once

    def evaluate(block: Block) -> None:
        nonlocal _jf_result
        _jf_result = block()

    branch(condition, lambda: evaluate(yes), lambda: evaluate(no))
    return _jf_result


def and_(left: Any, right: Block) -> Any:
    return choose(truth(left), right, lambda: left)


def or_(left: Any, right: Block) -> Any:
    return choose(truth(left), lambda: left, right)


def not_(condition: Any) -> Any:
    return ~condition if _is_traced(condition) else not condition


def in_(item: Any, items: Any) -> Any:
    if _is_traced(items) or (_is_traced(item) and isinstance(items, jax.Array)):
        return (items == item).any()
    if _is_traced(item) and isinstance(items, list | tuple | set | frozenset):
        return callee(any)(item is other or item == other for other in items)
    return item in items


def while_(test: Block, body: Block, stopped: Block) -> None:
    def goes_on() -> Any:
        return and_(not_(stopped()), test)

    def step(_: jax.Array) -> Any:
        body()
        return goes_on()

    while not _is_traced(active := goes_on()):
        if not active:
            return
        body()
    loop(active, step)


def for_(items: Any, body: Callable[[Any], Any], stopped: Block) -> None:
    if isinstance(items, _sequences.TracedSequence):
        _loop_over(items, body, stopped)
        return
    iterator, guarded = iter(items), 0
    indexed = isinstance(items, jax.Array | range)
    for done, item in enumerate(iterator, 1):
        unless(stopped(), SKIP, functools.partial(body, item))
        if not _is_traced(stopped()):
            if stopped():
                return
        elif (guarded := guarded + 1) > _MOST_GUARDED_STEPS:
            raise refusal("This loop is too long to unroll. Use while, a range or an array.")
        long = indexed and len(items) - done > _UNROLLED
        if long and (guarded or isinstance(items, jax.Array)):
            if _try_rolling(items[done:], body, stopped):
                return
            indexed = False


def _try_rolling(items: Any, body: Callable[[Any], Any], stopped: Block) -> bool:
    """Run the rest of a long loop as one traced loop, unless its body needs Python values."""
    context, count = current(), len(items)
    failure, unbound = context.failure, dict(context.unbound)
    try:
        _loop_over(_sequences.indexable(items), body, stopped, count)
    except CaptureError:
        context.failure, context.unbound = failure, unbound
        return False
    return True


def _loop_over(
    items: _sequences.TracedSequence, body: Any, stopped: Block, length: int | None = None
) -> None:
    def step(index: jax.Array) -> Any:
        body(items.item(index))
        return items.has(index + 1) & not_(stopped())

    loop(items.has(0) & not_(stopped()), step, length)


def _extreme(builtin: Any, beats: Any) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
        if options or not args:
            return builtin(*args, **options)
        values = list(args[0] if len(args) == 1 else args)
        if not any(map(_is_traced, values)):
            return builtin(values)
        return functools.reduce(lambda a, b: jnp.where(truth(beats(b, a)), b, a), values)

    return extreme


def _quantifier(combine: Any, start: bool) -> Callable[..., Any]:
    def quantifier(values: Any) -> Any:
        result: Any = start
        for value in values:
            result = combine(result, truth(value))
            if result is (not start):
                break
        return result

    return quantifier


def _cast(builtin: type) -> Callable[..., Any]:
    def cast(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and _is_traced(args[0]):
            return args[0].reshape(()).astype(builtin)
        return builtin(*args, **options)

    return cast


def _item(array: jax.Array, *index: Any) -> Any:
    """A Python number has no gradient."""
    return array.item(*index) if index else jax.lax.stop_gradient(array.reshape(()))


def _taking_a_function(transform: Any) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        return transform(*map(callee, args[:1]), *args[1:], **options)

    return call


_TRANSFORMS = (map, jax.vmap, jax.grad, jax.value_and_grad, jax.jit, jax.checkpoint)
_OVERLOADS: dict[int, Any] = {
    id(range): _sequences.range_,
    id(reversed): _sequences.reversed_,
    id(enumerate): _sequences.enumerate_,
    id(zip): _sequences.zip_,
    id(max): _extreme(max, operator.gt),
    id(min): _extreme(min, operator.lt),
    id(any): _quantifier(operator.or_, False),
    id(all): _quantifier(operator.and_, True),
    **{id(kind): _cast(kind) for kind in (builtins.int, builtins.float, builtins.bool)},
    **{
        id(f): _taking_a_function(f)
        for f in (*_TRANSFORMS, jax.lax.scan, jax.lax.map, jax.tree.map)
    },
}


def callee(function: Any) -> Any:
    """What to call in place of `function`."""
    array: Any = function.__self__ if isinstance(function, MethodType) else None
    if _is_traced(array) and function == array.item:
        return functools.partial(_item, array)
    return _OVERLOADS.get(id(function)) or convert(function, sys.modules[__name__])
