"""Python numbers and bools whose values are traced, and the free sizes of an export.

Such a number is a JAX scalar that is marked as Python's. Arithmetic among them follows Python's
rules rather than JAX's, and a result that its type cannot hold is a fault rather than wrapped.
"""

import functools
import math
import operator
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid import _compat, _faults
from jaxfluid.jit.flow._context import current, file_and_line, refusal
from jaxfluid.jit.flow._copies import update_in_place

_marked: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()
# Bools that are Python's on one path and arrays on another.
_ambiguous: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()
_TRACER_TEXT = re.compile(r"Tracer[(<]|Traced<")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITWISE = ("and_", "or_", "xor")
# Each operation that can leave the integers' range, as it is on floats.
_ESTIMATES: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "neg", "abs")},
    "floordiv": operator.truediv,
    "lshift": lambda a, b: jnp.where(a == 0, 0, a * 2**b),
}
_IN_PLACE = {
    f"i{name.rstrip('_')}": name
    for name in (*_ESTIMATES, *_BITWISE, "truediv", "mod", "rshift", "matmul")
}


# Whether a value is a size that an export leaves free, which JAX calls a symbolic dimension.
is_free_size: Callable[[Any], bool] = jax.export.is_symbolic_dim


def is_traced_number(value: object) -> TypeGuard[jax.Array]:
    return value is not None and _marked.get(id(value)) is value


def is_number(value: object) -> bool:
    """Whether `value` is a Python number or bool in eager execution."""
    is_plain = isinstance(value, int) or type(value) is float
    return is_plain or is_traced_number(value) or is_free_size(value)


def mark(scalar: jax.Array) -> Any:
    """Makes `scalar`, which nothing else holds, stand for a Python number."""
    if not isinstance(scalar, jax.core.Tracer):
        return scalar.item() if isinstance(scalar, jax.Array) else scalar
    _marked[id(scalar)] = scalar
    current().needs_conversion = True
    return scalar


def mark_ambiguous(flag: jax.Array) -> jax.Array:
    _ambiguous[id(flag)] = flag
    return flag


def is_ambiguous(value: object) -> bool:
    return id(value) in _ambiguous


def check_text(value: object) -> None:
    """Refuses to decide anything by a string that was made from a traced value."""
    if type(value) is str and _TRACER_TEXT.search(value):
        raise refusal(
            f"The string {value!r} was made from a traced value. Compare the value itself."
        )


def unmarked(array: jax.Array) -> jax.Array:
    """The same value as another object, if it is marked."""
    return _fresh(array) if is_traced_number(array) else array


def _fresh(array: jax.Array) -> jax.Array:
    return array | False if array.dtype == bool else array * 1


def to_number(array: ArrayLike, kind: type | None = None) -> Any:
    """`kind(array)` for `bool`, `int` or `float`; by default the one that `.item()` would give."""
    array = jnp.asarray(array).reshape(())
    if (kind := kind or python_type(array)) is bool:
        return mark(_fresh(array.astype(bool)))
    cast = array.astype(kind)
    if kind is int and jnp.issubdtype(array.dtype, jnp.floating):
        wide, limit = array.astype(float), 2.0 ** (_bits() - 1)
        cast = _checked(cast, ~((wide >= -limit) & (wide < limit)), _too_large())
    elif kind is int and not np.can_cast(array.dtype, cast.dtype):
        cast = _checked(cast, cast < 0, _too_large())
    return mark(_fresh(_compat.weaken(cast)))


def python_type(value: Any) -> type:
    if isinstance(value, int) or is_free_size(value):
        return bool if isinstance(value, bool) else int
    return type(np.zeros((), jnp.result_type(value)).item())


def check_fits(constant: object) -> None:
    """Refuses a Python int that is about to become traced, if that would change it."""
    if _is_too_large(constant):
        raise refusal(f"A Python int that meets a traced one {_too_large()}")


def operate(name: str, *operands: Any) -> Any:
    """The function `name` of the module `operator`."""
    if name in _COMPARISONS:
        for operand in operands:
            check_text(operand)
        if any(map(has_free_size, operands)):
            return _compare_sizes(name, *operands)
    may_count = (is_ambiguous(x) or (is_number(x) and python_type(x) is bool) for x in operands)
    if name in ("add", "iadd") and any(map(is_ambiguous, operands)) and all(may_count):
        raise refusal(
            "This adds what is a Python bool on one path, and counts, but an array on another, "
            "where + means or. Write int(a) + int(b), or a | b."
        )
    if any(map(is_traced_number, operands)) and all(map(is_number, operands)):
        return _calculate(_IN_PLACE.get(name, name), operands)
    if name in _IN_PLACE and isinstance(operands[0], jax.core.Tracer):
        return update_in_place(operands[0], getattr(operator, name)(*operands))
    return getattr(operator, name)(*operands)


def _calculate(name: str, operands: tuple[Any, ...]) -> ArrayLike:
    function = getattr(operator, name)
    kinds = {python_type(x) if is_traced_number(x) else type(x) for x in operands}
    is_fraction = name == "pow" and type(operands[1]) is int and operands[1] < 0
    if float in kinds or name == "truediv" or is_fraction:
        return _calculate_floats(name, operands)
    if kinds == {bool} and name in _BITWISE:
        return to_number(function(*operands))
    if name in _COMPARISONS and any(map(_is_too_large, operands)):
        return function(*(x if _is_too_large(x) else 0 for x in operands))
    for operand in operands:
        check_fits(operand)
    integers = [jnp.asarray(x).astype(int) for x in operands]
    result = function(*integers)
    if name in ("floordiv", "mod"):
        result = _checked(result, operands[1] == 0, "is divided by zero.")
    elif name in ("pow", "lshift", "rshift"):
        advice = "has a negative exponent or shift. Make the base a float."
        result = _checked(result, operands[1] < 0, advice)
    if name in _ESTIMATES:
        # A wrapped result is out by the whole range, which dwarfs the rounding of the estimate.
        error = _ESTIMATES[name](*(x.astype(float) for x in integers)) - result.astype(float)
        result = _checked(result, ~(abs(error) < 2.0 ** (_bits() - 2)), _too_large())
    return to_number(result)


def _calculate_floats(name: str, operands: tuple[Any, ...]) -> ArrayLike:
    floats = [float(x) if isinstance(x, int | float) else jnp.asarray(x, float) for x in operands]
    result = getattr(operator, name)(*floats)
    if name not in _COMPARISONS:
        finite = (math.isfinite(x) if isinstance(x, float) else jnp.isfinite(x) for x in floats)
        failed = functools.reduce(operator.and_, finite, ~jnp.isfinite(result))
        result = _checked(result, failed, f"is divided by zero, or does not fit {result.dtype}.")
    return to_number(result)


def _checked(result: jax.Array, failed: jax.Array | bool, problem: str) -> jax.Array:
    if failed is False:
        return result
    message = f"At {file_and_line()}, a Python number that depends on a traced value {problem}"
    # Tied to the result, so that a known failure is raised only if its branch is taken.
    return _faults.spoiled(result, _faults.check(jnp.zeros_like(result, bool) | failed, message))


def _bits() -> int:
    return jnp.iinfo(jnp.result_type(int)).bits


def _is_too_large(value: object) -> bool:
    return isinstance(value, int) and not -(2 ** (_bits() - 1)) <= value < 2 ** (_bits() - 1)


def _too_large() -> str:
    return f"does not fit a {_bits()}-bit integer. Use a float, or turn on jax_enable_x64."


def has_free_size(value: object) -> bool:
    """Whether `value` is a free size, or a shape that has one."""
    if isinstance(value, tuple | list):
        return any(map(is_free_size, value))
    return is_free_size(value)


def is_undecided(size: object, other: object) -> bool:
    """Whether `size == other` depends on the input. JAX calls that False."""
    if not (type(other) is int or is_free_size(other)):
        return isinstance(other, int | float | np.number | np.ndarray | jax.Array)
    return not (size == other or _known("lt", size, other) or _known("gt", size, other))


def _known(name: str, a: object, b: object) -> bool | None:
    try:
        return bool(getattr(operator, name)(a, b))
    except (jax.errors.InconclusiveDimensionOperation, ValueError):  # or of another export
        return None


def _compare_sizes(name: str, a: Any, b: Any) -> Any:
    if name == "ne":
        equal = _compare_sizes("eq", a, b)
        return operate("xor", equal, True)
    if isinstance(a, tuple | list) or isinstance(b, tuple | list):
        if name != "eq" or not any(isinstance(a, k) and isinstance(b, k) for k in (tuple, list)):
            return getattr(operator, name)(a, b)
        if len(a) != len(b):
            return False
        pairs = [operate("eq", *pair) for pair in zip(a, b, strict=True)]
        return False if any(same is False for same in pairs) else _fold("and_", pairs, True)
    if name == "eq" and not (is_undecided(a, b) if is_free_size(a) else is_undecided(b, a)):
        return a == b
    are_sizes = all(type(x) is int or is_free_size(x) for x in (a, b))
    if name != "eq" and are_sizes and (known := _known(name, a, b)) is not None:
        return known
    return operate(name, *(to_number(x) if is_free_size(x) else x for x in (a, b)))


def _fold(name: str, values: Iterable[object], start: object) -> object:
    return functools.reduce(functools.partial(operate, name), values, start)


def _folding(builtin: Callable[..., object], name: str, neutral: int) -> Callable[..., object]:
    def folding(values: Iterable[object], /, start: object = neutral) -> object:
        values = list(values)
        if any(map(is_traced_number, (*values, start))):
            return _fold(name, values, start)
        return builtin(values, start=start)

    return folding


def _cast(kind: type) -> Callable[..., object]:
    def cast(*args: object, **options: object) -> object:
        if len(args) == 1 and isinstance(args[0], jax.core.Tracer):
            return to_number(args[0], kind)
        if kind is bool and len(args) == 1 and is_free_size(args[0]):
            return operate("ne", args[0], 0)
        return kind(*args, **options)

    return cast


def _round(number: Any, ndigits: Any = None) -> Any:
    if not is_traced_number(number):
        return round(number, ndigits)
    if python_type(number) is not float and not ndigits:
        return to_number(number, int)
    return to_number(jnp.round(number, ndigits or 0), int if ndigits is None else None)


def _divmod(a: Any, b: Any) -> tuple[object, object]:
    if is_traced_number(a) or is_traced_number(b):
        return operate("floordiv", a, b), operate("mod", a, b)
    return divmod(a, b)


def _pow(base: Any, exp: Any, mod: Any = None) -> object:
    return operate("pow", base, exp) if mod is None else pow(base, exp, mod)


def _isinstance(value: object, kinds: type | tuple[type, ...]) -> bool:
    return isinstance(python_type(value)() if is_traced_number(value) else value, kinds)


def _making_an_array(make: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda *args, **options: unmarked(make(*args, **options))


# What converted code calls in place of each function.
OVERLOADS: dict[object, Callable[..., object]] = {
    **{kind: _cast(kind) for kind in (bool, int, float)},
    **{
        getattr(operator, name): functools.partial(operate, name)
        for name in (*_ESTIMATES, *_BITWISE, *_COMPARISONS, "truediv", "mod", "rshift", "invert")
    },
    **{make: _making_an_array(make) for make in (jnp.asarray, jnp.array, jnp.bool_)},
    abs: functools.partial(operate, "abs"),
    sum: _folding(sum, "add", 0),
    math.prod: _folding(math.prod, "mul", 1),
    round: _round,
    divmod: _divmod,
    pow: _pow,
    isinstance: _isinstance,
}
