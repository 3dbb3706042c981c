"""Sequences whose length is traced: a `range`, and `reversed`, `enumerate` and `zip` of one."""

import collections
import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, KeysView
from types import BuiltinMethodType, MethodType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.errors import CaptureError
from jaxfluid.jit.flow import _numbers
from jaxfluid.jit.flow._blocks import branch, loop
from jaxfluid.jit.flow._context import current, refusal
from jaxfluid.jit.flow._context import noting_errors as noting_errors
from jaxfluid.jit.flow._convert import convert
from jaxfluid.jit.flow._copies import check_writes as check_writes
from jaxfluid.jit.flow._copies import in_order, may_be_same
from jaxfluid.jit.flow._numbers import (
    check_fits,
    has_free_size,
    is_number,
    is_traced_number,
    operate,
    python_type,
    to_number,
)
from jaxfluid.jit.flow._rewrite import SKIP


@dataclasses.dataclass(frozen=True)
class TracedSequence:
    """`item(i)` for each i from 0 for which `has(i)`."""

    item: Callable[[Any], Any]
    has: Callable[[Any], Any]
    bounds: tuple[Any, Any, Any] | None = None  # of a range

    def __iter__(self) -> Iterator[Any]:
        _refuse()

    def __len__(self) -> int:
        _refuse()


def indexable(items: jax.Array | np.ndarray | range) -> TracedSequence:
    """An array or a range of known length, made to take a traced index."""
    if isinstance(items, range):
        return _counting(items.start, items.stop, items.step)
    array = jnp.asarray(items)
    return TracedSequence(lambda index: array[index], lambda index: index < len(array))


def range_(*args: Any) -> Any:
    if not any(isinstance(arg, jax.core.Tracer) for arg in args):
        return range(*args)
    if not all(python_type(arg) in (int, bool) for arg in args):
        raise refusal("range needs integers. Convert its argument with int(...).")
    bounds = [to_number(arg, int) if isinstance(arg, jax.core.Tracer) else arg for arg in args]
    return _counting(0, *bounds) if len(args) == 1 else _counting(*bounds)


def reversed_(items: Any) -> Any:
    if not isinstance(items, TracedSequence):
        return reversed(items)
    start, stop, step = items.bounds or _refuse()
    length = jnp.maximum(-((start - stop) // step), 0)
    return _counting(start + (length - 1) * step, start - step, -step)


def enumerate_(iterable: Any, start: Any = 0) -> Any:
    if not isinstance(iterable, TracedSequence):
        return enumerate(iterable, start)
    return TracedSequence(
        lambda index: (operate("add", start, to_number(index)), iterable.item(index)), iterable.has
    )


def zip_(*parts: Any, strict: bool = False) -> Any:
    if not any(isinstance(part, TracedSequence) for part in parts):
        return zip(*parts, strict=strict)
    kinds = (TracedSequence, jax.Array, np.ndarray, range)
    if strict or not all(isinstance(part, kinds) for part in parts):
        _refuse()
    traced = [part if isinstance(part, TracedSequence) else indexable(part) for part in parts]
    return TracedSequence(
        lambda index: tuple(part.item(index) for part in traced),
        lambda index: functools.reduce(operator.and_, (part.has(index) for part in traced)),
    )


def _counting(start: Any, stop: Any, step: Any = 1) -> TracedSequence:
    for bound in (start, stop, step):
        check_fits(bound)

    def has(index: Any) -> Any:
        # The item past the end may wrap, and is then on the wrong side of the one before it.
        item, before = start + index * step, start + (index - 1) * step
        wrapped = (index > 0) & ((item > before) != (step > 0))
        return jnp.where(step > 0, item < stop, item > stop) & jnp.logical_not(wrapped)

    return TracedSequence(lambda index: to_number(start + index * step), has, (start, stop, step))


def _refuse() -> NoReturn:
    raise refusal(
        "A range of traced length can only be looped over by a for statement: directly, reversed, "
        "enumerated, or zipped (not strictly) with arrays and ranges."
    )


Block = Callable[[], Any]

# Up to this many steps of known number are unrolled, which keeps their items Python values.
_UNROLLED = 32
_MOST_GUARDED_STEPS = 1000


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def truth(value: Any) -> Any:
    """`bool(value)`, or a traced boolean if that is not known yet."""
    if jax.export.is_symbolic_dim(value):
        return operate("ne", value, 0)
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
    return to_number(~condition) if _is_traced(condition) else not condition


def is_(a: Any, b: Any) -> Any:
    if may_be_same(a, b):
        raise refusal("Whether these are one object depends on a traced condition. Keep a flag.")
    are_bools = all(type(x) is bool or (is_traced_number(x) and x.dtype == bool) for x in (a, b))
    return operate("eq", a, b) if are_bools else a is b


def in_(item: Any, items: Any) -> Any:
    _numbers.check_text(item)
    if _is_traced(items) or (_is_traced(item) and isinstance(items, jax.Array)):
        return to_number((items == item).any())
    is_unknown = _is_traced(item) or has_free_size(item)
    if isinstance(items, range) and is_unknown and is_number(item):
        offset = operate("sub", item, items.start)
        steps, rest = callee(divmod)(to_number(offset), items.step)
        return to_number((rest == 0) & (steps >= 0) & (steps < len(items)))
    if isinstance(items, list | tuple) and not is_unknown:
        is_unknown = any(is_traced_number(other) or has_free_size(other) for other in items)
    if is_unknown and isinstance(items, list | tuple | set | frozenset | dict | KeysView):
        return callee(any)(item is other or operate("eq", item, other) for other in items)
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
    if isinstance(items, TracedSequence):
        _loop_over(items, body, stopped)
        return
    iterator, guarded = iter(in_order(items)), 0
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
    failure, unbound, errors = context.failure, dict(context.unbound), list(context.errors)
    try:
        _loop_over(indexable(items), body, stopped, count)
    except CaptureError:
        context.failure, context.unbound, context.errors = failure, unbound, errors
        return False
    return True


def _loop_over(items: TracedSequence, body: Any, stopped: Block, length: int | None = None) -> None:
    def step(index: jax.Array) -> Any:
        body(items.item(index))
        return items.has(index + 1) & not_(stopped())

    loop(items.has(0) & not_(stopped()), step, length)


def _extreme(builtin: Any, beats: str) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
        if options or not args:
            return builtin(*args, **options)
        values = list(args[0] if len(args) == 1 else args)
        if not any(map(_is_traced, values)):
            return builtin(values)
        return functools.reduce(better, values)

    def better(a: Any, b: Any) -> Any:
        if not _is_traced(wins := truth(operate(beats, b, a))):
            return b if wins else a
        best = jnp.where(wins, b, a)
        return to_number(best) if is_number(a) and is_number(b) else best

    return extreme


def _quantifier(combine: Any, start: bool) -> Callable[..., Any]:
    def quantifier(values: Any) -> Any:
        result: Any = start
        for value in values:
            result = combine(result, truth(value))
            if result is (not start):
                break
        return to_number(result) if _is_traced(result) else result

    return quantifier


def _iterating(function: Any) -> Callable[..., Any]:
    return lambda *args, **options: function(*map(in_order, args), **options)


def _get(get: Any, key: Any, *default: Any) -> Any:
    _numbers.check_text(key)
    if has_free_size(key) and in_(key, get.__self__) is not (key in get.__self__):
        raise refusal("This key is a free size. Compare it in an if statement instead.")
    return get(key, *default)


def _item(array: jax.Array, *index: Any) -> Any:
    """A Python number has no gradient."""
    return array.item(*index) if index else to_number(jax.lax.stop_gradient(array))


def _taking_a_function(transform: Any) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        return transform(*map(callee, args[:1]), *args[1:], **options)

    return call


def _accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    return itertools.accumulate(iterable, callee(func or operator.add), initial=initial)


_TRANSFORMS = (functools.reduce, jax.vmap, jax.grad, jax.value_and_grad, jax.jit, jax.checkpoint)
_OVERLOADS: dict[int, Any] = {
    id(range): range_,
    id(reversed): _iterating(reversed_),
    id(enumerate): _iterating(enumerate_),
    id(zip): _iterating(zip_),
    id(map): _iterating(_taking_a_function(map)),
    **{id(f): _iterating(f) for f in (list, tuple, dict, iter, filter, collections.OrderedDict)},
    id(itertools.accumulate): _iterating(_accumulate),
    id(max): _extreme(max, "gt"),
    id(min): _extreme(min, "lt"),
    id(any): _quantifier(operator.or_, False),
    id(all): _quantifier(operator.and_, True),
    **{id(function): overload for function, overload in _numbers.OVERLOADS.items()},
    **{
        id(f): _taking_a_function(f)
        for f in (*_TRANSFORMS, jax.lax.scan, jax.lax.map, jax.tree.map)
    },
}


def callee(function: Any) -> Any:
    """What to call in place of `function`."""
    owner: Any = function.__self__ if isinstance(function, MethodType | BuiltinMethodType) else None
    if _is_traced(owner) and function == owner.item:
        return functools.partial(_item, owner)
    if isinstance(owner, dict) and isinstance(function, BuiltinMethodType):
        if function.__name__ == "get":
            return functools.partial(_get, function)
        if function.__name__ in ("keys", "values", "items", "copy", "popitem"):
            in_order(owner)
    return _OVERLOADS.get(id(function)) or convert(function, sys.modules[__name__])
