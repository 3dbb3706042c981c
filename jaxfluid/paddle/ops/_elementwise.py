"""Arithmetic, comparison and logic, which also run on the host for the sake of shapes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults
from jaxfluid.paddle._values import astype
from jaxfluid.paddle.ops._common import (
    DType,
    Tensor,
    is_integer,
    selecting,
    truncated,
    unary,
)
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


def _binary(name: str) -> Callable[..., Tensor]:
    def entry(x: Tensor, y: Tensor, *, xp: Any, axis: int = -1) -> Tensor:
        return getattr(xp, name)(*_aligned(x, y, axis))

    return entry


for _protobuf, _pir, _name in map(_names, _UNARY.split()):
    unary(_protobuf, _pir)(_unary(_name))
for _protobuf, _pir, _name in map(_names, _BINARY.split()):
    op(f"{_protobuf}(X, Y) -> Out", pir=f"{_pir}(x, y)", ignore=_FOR_ONEDNN)(_binary(_name))


def _elementwise(protobuf: str, pir: str) -> Any:
    return op(f"elementwise_{protobuf}(X, Y) -> Out", pir=f"{pir}(x, y)", ignore=_FOR_ONEDNN)


def _divisible(x: Tensor, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    if is_integer(x) and is_integer(y):
        _faults.check(y == 0, "An integer is divided by zero.")
    return _aligned(x, y, axis)


@_elementwise("div", "divide")
def divide(x: Tensor, y: Tensor, *, xp: Any, axis: int = -1) -> Tensor:
    x, y = _divisible(x, y, axis)
    return truncated(x, y) if is_integer(x) and is_integer(y) else x / y


@_elementwise("floordiv", "floor_divide")
def floor_divide(x: Tensor, y: Tensor, *, ctx: OpContext, xp: Any, axis: int = -1) -> Tensor:
    x, y = _divisible(x, y, axis)
    return truncated(x, y) if is_integer(x) and ctx.release < (2, 6) else x // y


@_elementwise("mod", "remainder")
def remainder(x: Tensor, y: Tensor, *, ctx: OpContext, xp: Any, axis: int = -1) -> Tensor:
    x, y = _divisible(x, y, axis)
    return x - y * truncated(x, y) if is_integer(x) and ctx.release < (2, 0) else x % y


@_elementwise("pow", "elementwise_pow")
def elementwise_pow(x: Tensor, y: Tensor, *, xp: Any, axis: int = -1) -> Tensor:
    x, y = _aligned(x, y, axis)
    if is_integer(x) and is_integer(y):  # a fraction is rounded towards zero
        return xp.where((y < 0) & (abs(x) > 1), 0, x ** abs(y))
    return xp.where((x == 0) & (y == 0), 1, x) ** y  # or the gradient of 0 ** 0 is NaN


def _extreme(name: str, beats: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def entry(x: Tensor, y: Tensor, *, ctx: OpContext, xp: Any, axis: int = -1) -> Tensor:
        x, y = _aligned(x, y, axis)
        if is_integer(x):
            return getattr(xp, name)(x, y)
        if name.startswith("f"):  # a tie's gradient goes to x
            return xp.where(beats(y, x) | xp.isnan(x), y, x)
        # Before 3.1 it goes to y, which also wins against a NaN.
        return xp.where(beats(x, y), x, y) if ctx.release < (3, 1) else getattr(xp, name)(x, y)

    return entry


_elementwise("max", "maximum")(_extreme("maximum", operator.gt))
_elementwise("min", "minimum")(_extreme("minimum", operator.lt))
_elementwise("fmax", "fmax")(_extreme("fmax", operator.gt))
_elementwise("fmin", "fmin")(_extreme("fmin", operator.lt))


@unary("abs")
def absolute(x: Tensor, *, xp: Any) -> Tensor:
    return abs(x) if xp is np else jnp.where(x == 0, 0, abs(x))  # with no gradient at zero


@op("atan2(X1, X2) -> Out", pir="atan2(x, y)")
def atan2(x: Tensor, y: Tensor) -> Tensor:
    return jnp.arctan2(x, y)


@unary("rsqrt")
def rsqrt(x: Tensor) -> Tensor:
    return jax.lax.rsqrt(x)


@unary("erf")
def erf(x: Tensor) -> Tensor:
    return jax.lax.erf(x)


@unary("round")
def rounded(x: Tensor, *, ctx: OpContext, xp: Any, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour, and before 3.1 away from zero."""
    if is_integer(x):
        return x
    unit = 10.0 ** abs(decimals)
    x = x * unit if decimals >= 0 else x / unit
    y = xp.round(x)
    if ctx.release < (3, 1):
        y = xp.where(abs(x - xp.trunc(x)) == 0.5, xp.trunc(x) + xp.sign(x), y)
    return y / unit if decimals >= 0 else y * unit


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
    if is_integer(x):
        exponent = astype(factor, x.dtype) if isinstance(factor, jax.Array) else int(factor)
        return elementwise_pow(x, xp.asarray(exponent), xp=xp).astype(x.dtype)
    whole = isinstance(factor, float) and factor.is_integer() and factor >= 0
    return astype(x ** (int(factor) if whole else factor), x.dtype)


@op("clip(X, min=Min, max=Max) -> Out", pir="clip(x, min, max)", traced="min max")
def clip(x: Tensor, *, ctx: OpContext, xp: Any, min: float, max: float) -> Tensor:
    if is_integer(x) and isinstance(min, float | int) and isinstance(max, float | int):
        limits = jnp.iinfo(x.dtype)  # a missing bound is written as a number beyond these
        min = limits.min if min <= limits.min else int(min)
        max = limits.max if max >= limits.max else int(max)
    # From 3.1, a value on a bound has a gradient.
    below, above = (x <= min, x >= max) if ctx.release < (3, 1) else (x < min, x > max)
    return xp.where(below, min, xp.where(above, max, x)).astype(x.dtype)


@op("increment(X) -> Out", pir="increment(x)", rename={"value": "step"})
def increment(x: Tensor, *, xp: Any, step: float = 1.0) -> Tensor:
    return x + (int(step) if is_integer(x) else step)


@op("sum(X*) -> Out", pir="add_n(xs)")
def add_n(xs: list[Tensor], *, xp: Any) -> Tensor:
    return functools.reduce(operator.add, xs)


@selecting("where(Condition, X, Y) -> Out", pir="where(condition, x, y)")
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
    if (
        x.dtype.kind == "f"
        and out_dtype is not None
        and out_dtype.name in ("int8", "uint8", "int16")
    ):
        x = astype(x, np.int32)  # from which it wraps, where XLA would saturate
    return astype(x, out_dtype)
