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


def _names(word: str) -> tuple[str, str, str]:
    names = word.split(":")
    return names[0], names[1] if len(names) == 3 else names[0], names[-1]


def _aligned(x: Tensor, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The operands, the smaller one reshaped so that it starts at `axis` of the other."""
    if axis == -1 or x.shape == y.shape:
        return x, y
    if x.ndim < y.ndim or (x.ndim == y.ndim and y.shape[-1] != 1):
        return _aligned(y, x, axis)[::-1]
    return x, y.reshape((*y.shape, *[1] * x.ndim)[: x.ndim - axis % x.ndim])


def _unary(name: str) -> Callable[..., Tensor]:
    def entry(x: Tensor, *, xp: Any) -> Tensor:
        return getattr(xp, name)(x)

    return entry


def _binary(protobuf: str, pir: str, function: str | Callable[..., Tensor]) -> None:
    """Registers NumPy's function of that name, or `function(x, y)`."""

    @op(f"{protobuf}(X, Y) -> Out", pir=f"{pir}(x, y)", ignore=_FOR_ONEDNN)
    def entry(x: Tensor, y: Tensor, *, xp: Any, axis: int = -1) -> Tensor:
        return (function if callable(function) else getattr(xp, function))(*_aligned(x, y, axis))


for _protobuf, _pir, _name in map(_names, _UNARY.split()):
    unary(_protobuf, _pir)(_unary(_name))
for _protobuf, _pir, _name in map(_names, _BINARY.split()):
    _binary(_protobuf, _pir, _name)
_binary("elementwise_pow", "elementwise_pow", F.pow)
_binary("elementwise_fmax", "fmax", F.fmax)
_binary("elementwise_fmin", "fmin", F.fmin)
bind(F.abs, "abs", host=True)
unary("rsqrt")(lambda x: jax.lax.rsqrt(x))
unary("erf")(lambda x: jax.lax.erf(x))
bind(F.round, "round", host=True, by_release=lambda release: {"half_to_even": release >= (3, 1)})
op("atan2(X1, X2) -> Out", pir="atan2(x, y)")(lambda x, y: jnp.arctan2(x, y))
bind(
    F.scale, "scale(X, scale=ScaleTensor) -> Out", pir="scale(x, scale)", traced="scale", host=True
)
bind(
    F.clip,
    "clip(X, min=Min, max=Max) -> Out",
    pir="clip(x, min, max)",
    traced="min max",
    host=True,
    by_release=lambda release: {"closed": release >= (3, 1)},
)
bind(F.lerp, "lerp(X, Y, Weight) -> Out", pir="lerp(x, y, weight)")
op(pir="masked_fill(x, mask, value)")(F.masked_fill)


def _elementwise(protobuf: str, pir: str) -> Any:
    return op(f"elementwise_{protobuf}(X, Y) -> Out", pir=f"{pir}(x, y)", ignore=_FOR_ONEDNN)


@_elementwise("div", "divide")
def divide(x: Tensor, y: Tensor, *, xp: Any, axis: int = -1) -> Tensor:
    x, y = _aligned(x, y, axis)
    return F.truncated_divide(x, y) if F.is_integer(x) and F.is_integer(y) else x / y


@_elementwise("floordiv", "floor_divide")
def floor_divide(x: Tensor, y: Tensor, *, ctx: OpContext, xp: Any, axis: int = -1) -> Tensor:
    truncates = F.is_integer(x) and ctx.release < (2, 6)
    return (F.truncated_divide if truncates else F.floor_divide)(*_aligned(x, y, axis))


@_elementwise("mod", "remainder")
def remainder(x: Tensor, y: Tensor, *, ctx: OpContext, xp: Any, axis: int = -1) -> Tensor:
    x, y = _aligned(x, y, axis)
    truncates = F.is_integer(x) and ctx.release < (2, 0)
    return x - y * F.truncated_divide(x, y) if truncates else F.remainder(x, y)


def _extreme(name: str, beats: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def entry(x: Tensor, y: Tensor, *, ctx: OpContext, xp: Any, axis: int = -1) -> Tensor:
        x, y = _aligned(x, y, axis)
        if ctx.release < (3, 1) and not F.is_integer(x):  # y wins a tie, and against a NaN
            return xp.where(beats(x, y), x, y)
        return getattr(xp, name)(x, y)

    return entry


_elementwise("max", "maximum")(_extreme("maximum", operator.gt))
_elementwise("min", "minimum")(_extreme("minimum", operator.lt))


@op("pow(X, factor=FactorTensor) -> Out", pir="pow(x)", rename={"y": "factor"}, traced="factor")
def power(x: Tensor, *, xp: Any, factor: float = 1.0) -> Tensor:
    y = F.pow(x, F.whole(factor, x) if F.is_integer(x) else factor)
    return y if is_symbolic(x) else F.cast(y, x.dtype)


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
