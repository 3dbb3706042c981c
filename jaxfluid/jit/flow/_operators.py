"""What converted code calls, as `_jf`. Each is plain Python until it meets a traced condition.

Statements and boolean expressions come first, then the stand-ins that `callee` gives for built-in
functions.
"""

import collections
import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, KeysView
from types import BuiltinMethodType, MethodType
from typing import Any, NoReturn, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.errors import CaptureError
from jaxfluid.jit.flow._blocks import branch, loop
from jaxfluid.jit.flow._context import current, refusal
from jaxfluid.jit.flow._context import noting_errors as noting_errors
from jaxfluid.jit.flow._convert import convert
from jaxfluid.jit.flow._copies import check_writes as check_writes
from jaxfluid.jit.flow._copies import in_order, may_be_same
from jaxfluid.jit.flow._numbers import (
    OVERLOADS,
    check_fits,
    check_text,
    has_free_size,
    is_free_size,
    is_number,
    is_traced_number,
    operate,
    python_type,
    to_number,
)
from jaxfluid.jit.flow._rewrite import SKIP

_Block = Callable[[], Any]
# Up to this many steps of known number are unrolled, which keeps their items Python values.
_UNROLLED = 32
_MOST_GUARDED_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class _TracedSequence:
    """`item(i)` for each i from 0 for which `has(i)`."""

    item: Callable[[jax.Array], object]
    has: Callable[[jax.Array | int], jax.Array | bool]
    bounds: tuple[jax.Array | int, ...] | None = None  # of a range

    def __iter__(self) -> Iterator[object]:
        _refuse()

    def __len__(self) -> int:
        _refuse()


def _is_traced(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.core.Tracer)


def truth(value: object) -> jax.Array | bool:
    """`bool(value)`, or a traced boolean if that is not known yet."""
    if is_free_size(value):
        return operate("ne", value, 0)
    if not _is_traced(value):
        return bool(value)
    if value.size != 1:
        raise refusal(f"The condition has shape {value.shape}. Reduce it with .any() or .all().")
    return (value.reshape(()) if value.ndim else value).astype(bool)


def if_(condition: object, yes: _Block, no: _Block) -> None:
    if _is_traced(condition):
        branch(condition, yes, no)
    else:
        (yes if condition else no)()


def unless(jumped: object, flag: str, rest: _Block) -> None:
    if _is_traced(jumped):
        branch(~jumped, rest, lambda: None, flag)
    elif not jumped:
        rest()


def choose(condition: object, yes: _Block, no: _Block) -> object:
    if not _is_traced(condition):
        return yes() if condition else no()
    _jf_result: object  # this name makes a mismatch an error at once

    def evaluate(block: _Block) -> None:
        nonlocal _jf_result
        _jf_result = block()

    branch(condition, lambda: evaluate(yes), lambda: evaluate(no))
    return _jf_result


def and_(left: object, right: _Block) -> object:
    return choose(truth(left), right, lambda: left)


def or_(left: object, right: _Block) -> object:
    return choose(truth(left), lambda: left, right)


def not_(condition: object) -> jax.Array | bool:
    return to_number(~condition) if _is_traced(condition) else not condition


def is_(a: object, b: object) -> object:
    if may_be_same(a, b):
        raise refusal("Whether these are one object depends on a traced condition. Keep a flag.")
    are_bools = all(type(x) is bool or (is_traced_number(x) and x.dtype == bool) for x in (a, b))
    return operate("eq", a, b) if are_bools else a is b


def in_(item: Any, items: Any) -> object:
    check_text(item)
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


def while_(test: _Block, body: _Block, stopped: _Block) -> None:
    def goes_on() -> Any:
        return and_(not_(stopped()), test)

    def step(_: jax.Array) -> object:
        body()
        return goes_on()

    while not _is_traced(active := goes_on()):
        if not active:
            return
        body()
    loop(active, step)


def for_(items: Any, body: Callable[[object], None], stopped: _Block) -> None:
    if isinstance(items, _TracedSequence):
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


def _try_rolling(items: jax.Array | range, body: Callable[[object], None], stopped: _Block) -> bool:
    """Run the rest of a long loop as one traced loop, unless its body needs Python values."""
    context, count = current(), len(items)
    failure, unbound, errors = context.failure, dict(context.unbound), list(context.errors)
    try:
        _loop_over(_indexable(items), body, stopped, count)
    except CaptureError:
        context.failure, context.unbound, context.errors = failure, unbound, errors
        return False
    return True


def _loop_over(
    items: _TracedSequence,
    body: Callable[[object], None],
    stopped: _Block,
    length: int | None = None,
) -> None:
    def step(index: jax.Array) -> object:
        body(items.item(index))
        return items.has(index + 1) & not_(stopped())

    loop(items.has(0) & not_(stopped()), step, length)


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


def _indexable(items: jax.Array | np.ndarray | range) -> _TracedSequence:
    """An array or a range of known length, made to take a traced index."""
    if isinstance(items, range):
        return _counting(items.start, items.stop, items.step)
    array = jnp.asarray(items)
    return _TracedSequence(lambda index: array[index], lambda index: index < len(array))


def _range(*args: Any) -> range | _TracedSequence:
    if not any(_is_traced(arg) for arg in args):
        return range(*args)
    if not all(python_type(arg) in (int, bool) for arg in args):
        raise refusal("range needs integers. Convert its argument with int(...).")
    bounds = [to_number(arg, int) if _is_traced(arg) else arg for arg in args]
    return _counting(0, *bounds) if len(args) == 1 else _counting(*bounds)


def _reversed(items: Any) -> object:
    if not isinstance(items, _TracedSequence):
        return reversed(items)
    start, stop, step = items.bounds or _refuse()
    length = jnp.maximum(-((start - stop) // step), 0)
    return _counting(start + (length - 1) * step, start - step, -step)


def _enumerate(iterable: Any, start: int = 0) -> object:
    if not isinstance(iterable, _TracedSequence):
        return enumerate(iterable, start)
    return _TracedSequence(
        lambda index: (operate("add", start, to_number(index)), iterable.item(index)), iterable.has
    )


def _zip(*parts: Any, strict: bool = False) -> object:
    if not any(isinstance(part, _TracedSequence) for part in parts):
        return zip(*parts, strict=strict)
    kinds = (_TracedSequence, jax.Array, np.ndarray, range)
    if strict or not all(isinstance(part, kinds) for part in parts):
        _refuse()
    traced = [part if isinstance(part, _TracedSequence) else _indexable(part) for part in parts]
    return _TracedSequence(
        lambda index: tuple(part.item(index) for part in traced),
        lambda index: functools.reduce(operator.and_, (part.has(index) for part in traced)),
    )


def _counting(
    start: jax.Array | int, stop: jax.Array | int, step: jax.Array | int = 1
) -> _TracedSequence:
    for bound in (start, stop, step):
        check_fits(bound)

    def has(index: jax.Array | int) -> jax.Array:
        # The item past the end may wrap, and is then on the wrong side of the one before it.
        item, before = start + index * step, start + (index - 1) * step
        wrapped = (index > 0) & ((item > before) != (step > 0))
        return jnp.where(step > 0, item < stop, item > stop) & jnp.logical_not(wrapped)

    return _TracedSequence(lambda index: to_number(start + index * step), has, (start, stop, step))


def _refuse() -> NoReturn:
    raise refusal(
        "A range of traced length can only be looped over by a for statement: directly, reversed, "
        "enumerated, or zipped (not strictly) with arrays and ranges."
    )


def _extreme(builtin: Callable[..., object], beats: str) -> Callable[..., object]:
    def extreme(*args: Any, **options: object) -> object:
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


def _quantifier(combine: Callable[..., object], start: bool) -> Callable[..., object]:
    def quantifier(values: Iterable[object]) -> object:
        result: object = start
        for value in values:
            result = combine(result, truth(value))
            if result is (not start):
                break
        return to_number(result) if _is_traced(result) else result

    return quantifier


def _iterating(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **options: function(*map(in_order, args), **options)


def _get(get: Any, key: object, *default: object) -> object:
    check_text(key)
    if has_free_size(key) and in_(key, get.__self__) is not (key in get.__self__):
        raise refusal("This key is a free size. Compare it in an if statement instead.")
    return get(key, *default)


def _item(array: jax.Array, *index: int) -> object:
    """A Python number has no gradient."""
    return array.item(*index) if index else to_number(jax.lax.stop_gradient(array))


def _taking_a_function(transform: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **options: object) -> object:
        return transform(*map(callee, args[:1]), *args[1:], **options)

    return call


def _accumulate(
    iterable: Iterable[object], func: object = None, *, initial: object = None
) -> Iterator[object]:
    return itertools.accumulate(iterable, callee(func or operator.add), initial=initial)


_TRANSFORMS = (functools.reduce, jax.vmap, jax.grad, jax.value_and_grad, jax.jit, jax.checkpoint)
_OVERLOADS: dict[int, Callable[..., object]] = {
    id(range): _range,
    id(reversed): _iterating(_reversed),
    id(enumerate): _iterating(_enumerate),
    id(zip): _iterating(_zip),
    id(map): _iterating(_taking_a_function(map)),
    **{id(f): _iterating(f) for f in (list, tuple, dict, iter, filter, collections.OrderedDict)},
    id(itertools.accumulate): _iterating(_accumulate),
    id(max): _extreme(max, "gt"),
    id(min): _extreme(min, "lt"),
    id(any): _quantifier(operator.or_, False),
    id(all): _quantifier(operator.and_, True),
    **{id(function): overload for function, overload in OVERLOADS.items()},
    **{
        id(f): _taking_a_function(f)
        for f in (*_TRANSFORMS, jax.lax.scan, jax.lax.map, jax.tree.map)
    },
}
