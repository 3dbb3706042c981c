"""Arithmetic, comparison and logic, which also run on the host for the sake of shapes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid.paddle.program._table import op
from jaxfluid.paddle.program._values import astype
from jaxfluid.paddle.program.ops._common import DType, Tensor, is_integer, unary

# Each word is `name`, `name:NumPy's name`, or `protobuf's name:PIR's name:NumPy's name`.
_UNARY = """
    abs ceil floor trunc sign square sqrt reciprocal exp expm1 log log2 log10 log1p sin cos tan sinh
    cosh tanh asin:arcsin acos:arccos atan:arctan asinh:arcsinh acosh:arccosh atanh:arctanh
    isnan_v2:isnan:isnan isinf_v2:isinf:isinf isfinite_v2:isfinite:isfinite logical_not bitwise_not
"""
_BINARY = """
    elementwise_add:add:add elementwise_sub:subtract:subtract elementwise_mul:multiply:multiply
    elementwise_max:maximum:maximum elementwise_min:minimum:minimum elementwise_pow:power
    elementwise_fmax:fmax:fmax elementwise_fmin:fmin:fmin elementwise_mod:remainder:remainder
    elementwise_floordiv:floor_divide:floor_divide equal not_equal less_than:less less_equal
    greater_than:greater greater_equal logical_and logical_or logical_xor bitwise_and bitwise_or
    bitwise_xor
"""
_FOR_ONEDNN = "x_data_format y_data_format Scale_x Scale_y Scale_out"


def _names(word: str) -> tuple[str, str, str]:
    names = word.split(":")
    return names[0], names[1] if len(names) == 3 else names[0], names[-1]


def _aligned(x: Tensor, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The operands, the one of lower rank reshaped so that it starts at `axis` of the other."""
    if axis == -1 or x.ndim == y.ndim:
        return x, y
    if x.ndim < y.ndim:
        return _aligned(y, x, axis)[::-1]
    return x, y.reshape((*y.shape, *[1] * x.ndim)[: x.ndim - axis % x.ndim])


def _unary(name: str) -> Callable[..., Tensor]:
    def entry(x: Tensor, *, xp: Any) -> Tensor:
        return getattr(xp, name)(x)

    return entry


def _binary(name: str) -> Callable[..., Tensor]:
    def entry(x: Tensor, y: Tensor, *, xp: Any, axis: int = -1) -> Tensor:
        return getattr(xp, name)(*_aligned(x, y, axis))

    return entry


for _protobuf, _pir, _name in map(_names, _UNARY.split()):
    unary(_protobuf, _pir)(_unary(_name))
for _protobuf, _pir, _name in map(_names, _BINARY.split()):
    op(f"{_protobuf}(X, Y) -> Out", pir=f"{_pir}(x, y)", ignore=_FOR_ONEDNN)(_binary(_name))


@op("elementwise_div(X, Y) -> Out", pir="divide(x, y)", ignore=_FOR_ONEDNN)
def divide(x: Tensor, y: Tensor, *, xp: Any, axis: int = -1) -> Tensor:
    x, y = _aligned(x, y, axis)
    if is_integer(x) and is_integer(y):  # rounds towards zero
        return xp.sign(x) * xp.sign(y) * (abs(x) // abs(y))
    return x / y


@op("atan2(X1, X2) -> Out", pir="atan2(x, y)")
def atan2(x: Tensor, y: Tensor) -> Tensor:
    return jnp.arctan2(x, y)


@unary("rsqrt")
def rsqrt(x: Tensor) -> Tensor:
    return jax.lax.rsqrt(x)


@unary("erf")
def erf(x: Tensor) -> Tensor:
    return jax.lax.erf(x)


@op("round(X) -> Out")
def round_away_from_zero(x: Tensor, *, xp: Any) -> Tensor:
    return xp.where(abs(x - xp.trunc(x)) == 0.5, xp.trunc(x) + xp.sign(x), xp.round(x))


@op(pir="round(x)")
def round_to_even(x: Tensor, *, xp: Any, decimals: int = 0) -> Tensor:
    return xp.round(x, decimals)


@op("scale(X, scale=ScaleTensor) -> Out", pir="scale(x, scale)", traced="scale")
def scale(
    x: Tensor, *, xp: Any, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True
) -> Tensor:
    traced = isinstance(scale, jax.Array)
    if not traced and scale == 1 and bias == 0:
        return x
    if is_integer(x):
        scale, bias = astype(scale, x.dtype) if traced else int(scale), int(bias)
    return x * scale + bias if bias_after_scale else (x + bias) * scale


@op("pow(X, factor=FactorTensor) -> Out", pir="pow(x)", rename={"y": "factor"}, traced="factor")
def power(x: Tensor, *, xp: Any, factor: float = 1.0) -> Tensor:
    whole = isinstance(factor, float) and factor.is_integer() and factor >= 0
    return astype(x ** (int(factor) if whole else factor), x.dtype)


@op("clip(X, min=Min, max=Max) -> Out", pir="clip(x, min, max)", traced="min max")
def clip(x: Tensor, *, xp: Any, min: float, max: float) -> Tensor:
    if is_integer(x) and isinstance(min, float | int) and isinstance(max, float | int):
        limits = jnp.iinfo(x.dtype)  # a missing bound is written as a number beyond these
        min = limits.min if min <= limits.min else int(min)
        max = limits.max if max >= limits.max else int(max)
    return xp.where(x <= min, min, xp.where(x >= max, max, x)).astype(x.dtype)


@op("increment(X) -> Out", pir="increment(x)", rename={"value": "step"})
def increment(x: Tensor, *, xp: Any, step: float = 1.0) -> Tensor:
    return x + (int(step) if is_integer(x) else step)


@op("sum(X*) -> Out", pir="add_n(xs)")
def add_n(xs: list[Tensor], *, xp: Any) -> Tensor:
    return functools.reduce(operator.add, xs)


@op("where(Condition, X, Y) -> Out", pir="where(condition, x, y)")
def where(condition: Tensor, x: Tensor, y: Tensor, *, xp: Any) -> Tensor:
    return xp.where(condition, x, y)


@op(pir="masked_fill(x, mask, value)")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return jnp.where(mask, value.astype(x.dtype), x)


@op("lerp(X, Y, Weight) -> Out", pir="lerp(x, y, weight)")
def lerp(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return x + weight * (y - x)


@unary("cast", rename={"dtype": "out_dtype"}, ignore="in_dtype")
def cast(x: Tensor, *, xp: Any, out_dtype: DType) -> Tensor:
    return astype(x, out_dtype)
