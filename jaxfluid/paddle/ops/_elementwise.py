"""Arithmetic, comparison and logic, which also run on the host for the sake of shapes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import functional as F
from jaxfluid.paddle._values import astype, is_symbolic
from jaxfluid.paddle.ops._common import Tensor, bind, selecting, unary
from jaxfluid.paddle.ops._table import OpContext, op

# Each word is `name`, `name:NumPy's name`, or `protobuf's name:PIR's name:NumPy's name`.
_UNARY = """
    ceil floor trunc sign square sqrt reciprocal exp expm1 log log2 log10 log1p sin cos tan sinh
    cosh tanh asin:arcsin acos:arccos atan:arctan asinh:arcsinh acosh:arccosh atanh:arctanh
    isnan_v2:isnan:isnan isinf_v2:isinf:isinf isfinite_v2:isfinite:isfinite logical_not bitwise_not
"""
_BINARY = """
    elementwise_add:add:add elementwise_sub:subtract:subtract elementwise_mul:multiply:multiply
    equal not_equal less_than:less less_equal greater_than:greater greater_equal logical_and
    logical_or logical_xor bitwise_and bitwise_or bitwise_xor
"""
_FOR_ONEDNN = "x_data_format y_data_format Scale_x Scale_y Scale_out"
_NO_BOUND = 2**30  # no size is as large
_Binary = str | Callable[[Tensor, Tensor], Tensor]  # a string names a function of NumPy


def _names(word: str) -> tuple[str, str, str]:
    names = word.split(":")
    return names[0], names[1] if len(names) == 3 else names[0], names[-1]


def _aligned(x: Tensor, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The operands, the smaller one reshaped so that it starts at `axis` of the other."""
    if axis == -1 or x.shape == y.shape or (axis == 0 and x.ndim == y.ndim):
        return x, y
    if x.ndim < y.ndim or (x.ndim == y.ndim and y.shape[-1] != 1 and x.shape[-1] == 1):
        return _aligned(y, x, axis)[::-1]
    return x, y.reshape((*y.shape, *[1] * x.ndim)[: x.ndim - axis % x.ndim])


def _apply(xp: Any, name: str, *xs: Tensor) -> Tensor:
    """NumPy's function `name`, which must not ask a symbolic size if it equals something."""
    if not any(map(is_symbolic, xs)):
        return getattr(xp, name)(*xs)
    if name in ("maximum", "minimum"):
        return np.frompyfunc(getattr(jax.core, f"{name[:3]}_dim"), 2, 1)(*xs)
    if name.startswith("logical"):
        xs = tuple(_apply(xp, "not_equal", x, np.array(0)) for x in xs)
    elif name in ("equal", "not_equal", "sign"):
        pairs = np.broadcast(*xs, 0)
        if any(F.is_undecided(pair[0], pair[1]) for pair in pairs):
            raise ValueError("only a run can tell")  # so it runs again, on the device
    return getattr(xp, name)(*xs)


def _unary(name: str) -> Callable[..., Tensor]:
    def entry(x: Tensor, *, xp: Any) -> Tensor:
        return _apply(xp, name, x)

    return entry


def _binary(
    protobuf: str, pir: str, function: _Binary, before: tuple[int, int] = (0, 0), old: _Binary = ""
) -> None:
    """Registers `function`, and `old` in its place for the files from `before` that release."""

    @op(f"{protobuf}(X, Y) -> Out", pir=f"{pir}(x, y)", ignore=_FOR_ONEDNN)
    def entry(x: Tensor, y: Tensor, *, ctx: OpContext, xp: Any, axis: int = -1) -> Tensor:
        chosen = old if ctx.release < before else function
        x, y = _aligned(x, y, axis)
        return chosen(x, y) if callable(chosen) else _apply(xp, chosen, x, y)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return F.truncated_divide(x, y) if F.is_integer(x) and F.is_integer(y) else x / y


def _c_quotient(x: Tensor, y: Tensor) -> Tensor:
    return (F.truncated_divide if F.is_integer(x) else F.floor_divide)(x, y)


def _c_remainder(x: Tensor, y: Tensor) -> Tensor:
    return x - y * F.truncated_divide(x, y) if F.is_integer(x) else F.remainder(x, y)


def _extreme(name: str, beats: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    """The maximum or minimum in which `y` wins a tie, and against a NaN."""
    xp = jnp if isinstance(x, jax.Array) else np
    return _apply(xp, name, x, y) if F.is_integer(x) else xp.where(beats(x, y), x, y)


for _protobuf, _pir, _name in map(_names, _UNARY.split()):
    unary(_protobuf, _pir)(_unary(_name))
for _protobuf, _pir, _name in map(_names, _BINARY.split()):
    _binary(_protobuf, _pir, _name)
for _name, _beats in (("maximum", operator.gt), ("minimum", operator.lt)):
    _old = functools.partial(_extreme, _name, _beats)
    _binary(f"elementwise_{_name[:3]}", _name, _name, before=(3, 1), old=_old)
_binary("elementwise_div", "divide", _divide)
_binary("elementwise_floordiv", "floor_divide", F.floor_divide, before=(2, 6), old=_c_quotient)
_binary("elementwise_mod", "remainder", F.remainder, before=(2, 0), old=_c_remainder)
_binary("elementwise_pow", "elementwise_pow", F.pow)
_binary("elementwise_fmax", "fmax", F.fmax)
_binary("elementwise_fmin", "fmin", F.fmin)
bind(F.abs, "abs", host=True)
unary("rsqrt")(lambda x: jax.lax.rsqrt(x))
unary("erf")(lambda x: jax.lax.erf(x))
bind(F.round, "round", host=True, by_release=lambda release: {"half_to_even": release >= (3, 1)})
op("atan2(X1, X2) -> Out", pir="atan2(x, y)")(lambda x, y: jnp.arctan2(x, y))
bind(F.scale, "scale(X, scale=ScaleTensor) -> Out", "scale(x, scale)", traced="scale", host=True)
bind(F.lerp, "lerp(X, Y, Weight) -> Out", "lerp(x, y, weight)")
op(pir="masked_fill(x, mask, value)")(F.masked_fill)


@op("pow(X, factor=FactorTensor) -> Out", pir="pow(x)", rename={"y": "factor"}, traced="factor")
def power(x: Tensor, *, xp: Any, factor: float = 1.0) -> Tensor:
    y = F.pow(x, F.whole(factor, x) if F.is_integer(x) else factor)
    return y if is_symbolic(x) else F.cast(y, x.dtype)


@op("clip(X, min=Min, max=Max) -> Out", pir="clip(x, min, max)", traced="min max")
def clip(x: Tensor, *, ctx: OpContext, xp: Any, min: float, max: float) -> Tensor:
    if is_symbolic(x):
        x = x if min <= -_NO_BOUND else _apply(xp, "maximum", x, np.array(int(min)))
        return x if max >= _NO_BOUND else _apply(xp, "minimum", np.array(x), np.array(int(max)))
    if F.is_integer(x) and isinstance(min, float | int) and isinstance(max, float | int):
        limits = jnp.iinfo(x.dtype)  # a missing bound is written as a number beyond these
        min = limits.min if min <= limits.min else int(min)
        max = limits.max if max >= limits.max else int(max)
    return F.clip(x, min, max, closed=ctx.release >= (3, 1)).astype(x.dtype)


@op("increment(X) -> Out", pir="increment(x)", rename={"value": "step"})
def increment(x: Tensor, *, xp: Any, step: float = 1.0) -> Tensor:
    return x + (int(step) if F.is_integer(x) else step)


@op("sum(X*) -> Out", pir="add_n(xs)")
def add_n(xs: list[Tensor], *, xp: Any) -> Tensor:
    return functools.reduce(operator.add, xs)


@selecting("where(Condition, X, Y) -> Out", pir="where(condition, x, y)")
def where(condition: Tensor, x: Tensor, y: Tensor, *, xp: Any) -> Tensor:
    return xp.where(condition, x, y)


@unary("cast", rename={"dtype": "out_dtype"}, ignore="in_dtype")
def cast(x: Tensor, *, xp: Any, out_dtype: np.dtype) -> Tensor:
    return (astype if is_symbolic(x) else F.cast)(x, out_dtype)
