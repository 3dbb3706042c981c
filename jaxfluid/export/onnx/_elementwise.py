"""Rules for arithmetic, comparisons and casts, with XLA's answers where ONNX leaves them open."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfluid.export.onnx._graph import Graph, Unsupported, Value
from jaxfluid.export.onnx._lower import Out, rule


def _op(kind: str, *xs: Value) -> Value:
    return xs[0].graph.op(kind, *xs)


def _near_zero(x: Value, series: Value, otherwise: Value) -> Value:
    """`series`, of three terms, where `otherwise` would lose its digits."""
    return x.graph.where(abs(x) < float(np.finfo(x.dtype).eps) ** 0.25, series, otherwise)


def _erfc(x: Value) -> Value:
    """By Laplace's continued fraction where `1 - erf(x)` would lose its digits."""
    far = x.graph.maximum(x, x.graph.constant(np.asarray(1.5, x.dtype)))
    fraction = far
    for term in range(24, 0, -1):
        fraction = far + (term / 2) / fraction
    tail = _op("Exp", -far * far) / (fraction * math.sqrt(math.pi))
    return x.graph.where(x > 1.5, tail, 1 - _op("Erf", x))


def _sign(x: Value) -> Value:
    g = x.graph
    return g.where(x > 0, 1, g.where(x < 0, -1, x) if x.dtype.kind != "u" else x)


def _divide(x: Value, y: Value) -> Value:
    g = x.graph
    if x.is_float or (y.known is not None and (y.known > 0).all()):
        return x / y
    # Dividing by 0, or the lowest integer by -1, would stop the runtime's process.
    quotient = x / g.where(y.equals(0) | (y + 1).equals(0), 1, y)
    if x.dtype.kind == "u":
        return g.where(
            y.equals(0), ~y, g.where((y + 1).equals(0), x.equals(y).cast(x.dtype), quotient)
        )
    return g.where(y.equals(0), -1, g.where(y.equals(-1), -x, quotient))


def _remainder(x: Value, y: Value) -> Value:
    return x.graph.op("Mod", x, y, fmod=1) if x.is_float else x - _divide(x, y) * y


def _atan2(y: Value, x: Value) -> Value:
    g = x.graph
    # The quotient of two zeros or two infinities is NaN. A reciprocal shows the sign of a zero.
    x_sign, y_sign = (_sign(v + 1 / v) for v in (x, y))
    slope = g.where(y.equals(0) & x.equals(0), y, y / x)
    slope = g.where(abs(y).equals(abs(x)) & ~y.equals(0), x_sign * y_sign, slope)
    return _op("Atan", slope) + g.where(x_sign < 0, y_sign * math.pi, 0)


def _shift(direction: str, x: Value, count: Value) -> Value:
    """A logical shift, which gives 0 from the width of `x` on."""
    g, bits = x.graph, 8 * x.dtype.itemsize
    is_short = (count >= 0) & (count < bits)
    wide = (v.cast(f"uint{bits}").cast(np.uint64) for v in (x, g.where(is_short, count, 0)))
    return g.where(is_short, g.op("BitShift", *wide, direction=direction).cast(x.dtype), 0)


def _shift_with_sign(x: Value, count: Value) -> Value:
    is_negative = x.cast(f"int{8 * x.dtype.itemsize}") < 0
    return x.graph.where(is_negative, ~_shift("RIGHT", ~x, count), _shift("RIGHT", x, count))


_SAME = "Exp Log Sqrt Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Floor Ceil"
_FORMULAS: dict[str, Callable[..., Value]] = {
    **{kind.lower(): functools.partial(_op, kind) for kind in _SAME.split()},
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "add_any": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "xor": lambda x, y: _op("Xor" if x.dtype == bool else "BitwiseXor", x, y),
    "eq": lambda x, y: x.equals(y),
    "ne": lambda x, y: ~x.equals(y),
    # The order of a sort, in which NaN comes last.
    "lt_to": lambda x, y: (x < y) | (y.is_nan() & ~x.is_nan()) if x.is_float else x < y,
    "le_to": lambda x, y: (x <= y) | y.is_nan() if x.is_float else x <= y,
    "max": lambda x, y: x.graph.maximum(x, y),
    "min": lambda x, y: x.graph.minimum(x, y),
    "clamp": lambda low, x, high: x.graph.minimum(x.graph.maximum(x, low), high),
    "div": _divide,
    "rem": _remainder,
    "sign": _sign,
    "atan2": _atan2,
    "pow": lambda x, y: _op("Pow", x, y.cast(x.dtype)),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / _op("Sqrt", x),
    "cbrt": lambda x: _sign(x) * x.graph.math("Pow", abs(x), 1 / 3),
    "exp2": lambda x: x.graph.math("Pow", 2, x),
    "log2": lambda x: _op("Log", x) / math.log(2),
    "log1p": lambda x: _near_zero(x, x * (1 - x * (0.5 - x / 3)), _op("Log", 1 + x)),
    "expm1": lambda x: _near_zero(x, x * (1 + x * (0.5 + x / 6)), _op("Exp", x) - 1),
    # onnxruntime's Sigmoid has no correct digit below 1e-7, which a logarithm would show.
    "logistic": lambda x: 1 / (1 + _op("Exp", -x)),
    "erfc": _erfc,
    "is_finite": lambda x: abs(x) < math.inf,
    "shift_left": functools.partial(_shift, "LEFT"),
    "shift_right_logical": functools.partial(_shift, "RIGHT"),
    "shift_right_arithmetic": _shift_with_sign,
}


def _by_formula(formula: Callable[..., Value], g: Graph, out: Out, *xs: Value, **_: Any) -> Value:
    return formula(*xs)


for _name, _formula in _FORMULAS.items():
    rule(_name)(functools.partial(_by_formula, _formula))


@rule("mul")
def _mul(g: Graph, out: Out, x: Value, y: Value, **_: Any) -> Value:
    if out.dtype.itemsize > x.dtype.itemsize:
        x, y = x.cast(out.dtype), y.cast(out.dtype)
    return x * y


@rule("integer_pow")
def _integer_pow(g: Graph, out: Out, x: Value, *, y: int) -> Value:
    if y == 0:
        return g.op("Expand", g.constant(np.ones((), x.dtype)), g.vector(out.shape))
    power = x
    for bit in f"{abs(y):b}"[1:]:
        power = power * power * x if bit == "1" else power * power
    return power if y > 0 else 1 / power


@rule("round")
def _round(g: Graph, out: Out, x: Value, *, rounding_method: lax.RoundingMethod) -> Value:
    even = g.op("Round", x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    return g.where(abs(x - even).equals(0.5), x + 0.5 * _sign(x), even)


@rule("select_n")
def _select_n(g: Graph, out: Out, which: Value, first: Value, *others: Value) -> Value:
    for index, case in enumerate(others, 1):
        first = g.where(which if which.dtype == bool else which >= index, case, first)
    return first


@rule("convert_element_type")
def _convert(g: Graph, out: Out, x: Value, **_: Any) -> Value:
    if not (x.is_float and out.dtype.kind in "iu"):
        return x.cast(out.dtype)
    limits = np.iinfo(out.dtype)  # XLA saturates, and takes NaN to 0.
    is_low, is_high = x <= float(limits.min), x >= float(limits.max)
    y = g.where(is_low | is_high | x.is_nan(), 0, x).cast(out.dtype)
    return g.where(is_high, limits.max, g.where(is_low, limits.min, y))


@rule("bitcast_convert_type")
def _bitcast(g: Graph, out: Out, x: Value, **_: Any) -> Value:
    if x.dtype.kind not in "iu" or out.dtype.kind not in "iu" or x.shape != out.shape:
        raise Unsupported(f"from {x.dtype} to {out.dtype}")
    return x.cast(out.dtype)


@rule("reduce_precision")
def _reduce_precision(
    g: Graph, out: Out, x: Value, *, exponent_bits: int, mantissa_bits: int
) -> Value:
    for dtype in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64):
        if (exponent_bits, mantissa_bits) == (jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant):
            return x.cast(dtype)
    raise Unsupported(f"to {mantissa_bits} bits")
