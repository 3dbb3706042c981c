"""Reductions, running sums, and orders."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.paddle._values import astype
from jaxfluid.paddle.ops._common import (
    DType,
    Ints,
    Tensor,
    is_integer,
    selecting,
    truncated,
    unary,
)
from jaxfluid.paddle.ops._table import OpContext, op

_RENAME = {"axis": "dim", "keepdim": "keep_dim", "dtype": "out_dtype"}


def _axes(x: Tensor, dim: Ints | None, reduce_all: bool) -> tuple[int, ...] | None:
    return None if reduce_all or not dim or not x.ndim else tuple(dim)


def _is_float(x: Tensor) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _whole_gradient(extreme: Tensor, x: Tensor, axes: tuple[int, ...] | None) -> Tensor:
    return extreme


@_whole_gradient.defjvp
def _whole_gradient_jvp(axes: tuple[int, ...] | None, primals: Any, tangents: Any) -> Any:
    extreme, x = primals
    kept = extreme if axes is None or extreme.ndim == x.ndim else jnp.expand_dims(extreme, axes)
    slope = jnp.where(x == kept, tangents[1], 0).sum(axes).reshape(extreme.shape)
    return _whole_gradient(extreme, x, axes), slope


def _reduction(name: str) -> Callable[..., Tensor]:
    def entry(
        x: Tensor,
        *,
        ctx: OpContext,
        xp: Any,
        dim: Ints | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        out_dtype: DType = None,
    ) -> Tensor:
        x = x if out_dtype is None else astype(x, out_dtype)
        axes = _axes(x, dim, reduce_all)
        if name == "mean" and is_integer(x):
            count = math.prod(x.shape if axes is None else [x.shape[axis] for axis in axes])
            return truncated(x.sum(axes, keepdims=keep_dim), xp.asarray(count))
        y = getattr(xp, name)(x, axes, keepdims=keep_dim)
        if xp is np or name[-3:] not in ("max", "min") or not _is_float(x):
            return y
        if name in ("max", "min") and ctx.release < (3, 1):  # each tie gets the whole gradient
            y = _whole_gradient(jax.lax.stop_gradient(y), x, axes)
        return jnp.where(jnp.isnan(x).any(axes, keepdims=keep_dim), jnp.nan, y)  # XLA:CPU drops it

    return entry


for _name in ("sum", "mean", "max", "min", "prod", "amax", "amin", "all", "any"):
    # PIR gives the last four their axes as an attribute.
    _pir = f"{_name}(x)" if _name.startswith("a") else f"{_name}(x, dim)"
    _op = selecting if _name[-3:] in ("max", "min") else op
    _op(f"reduce_{_name}(X) -> Out", pir=_pir, rename=_RENAME, ignore="in_dtype")(_reduction(_name))


@op("mean(X) -> Out")
def mean_all(x: Tensor) -> Tensor:
    return x.mean()


@unary("logsumexp", rename=_RENAME)
def logsumexp(x: Tensor, *, dim: Ints, keep_dim: bool = False, reduce_all: bool = False) -> Tensor:
    return jax.nn.logsumexp(x, _axes(x, dim, reduce_all), keepdims=keep_dim)


def _root(total: Tensor, order: float) -> Tensor:
    """`total ** (1 / order)`, whose gradient at zero is zero and not NaN."""
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / order))


@op(
    "frobenius_norm(X) -> Out",
    pir="frobenius_norm(x, dim)",
    rename=_RENAME,
    ignore="in_dtype",
    only={"out_dtype": [None]},
)
def frobenius_norm(
    x: Tensor, *, dim: Ints, keep_dim: bool = False, reduce_all: bool = False
) -> Tensor:
    return _root(jnp.square(x).sum(_axes(x, dim, reduce_all), keepdims=keep_dim), 2)


# Its epsilon only guards Paddle's gradient against a division by zero.
@unary("p_norm", ignore="epsilon")
def p_norm(
    x: Tensor, *, porder: float = 2.0, axis: int = -1, keepdim: bool = False, asvector: bool = False
) -> Tensor:
    axes = None if asvector else axis
    if porder in (0, np.inf, -np.inf):
        return jnp.linalg.vector_norm(x, axis=axes, keepdims=keepdim, ord=cast(int, porder))
    return _root((jnp.where(x == 0, 0, abs(x)) ** porder).sum(axes, keepdims=keepdim), porder)


def _position(find: Callable[..., Tensor], worst: float) -> Callable[..., Tensor]:
    def entry(
        x: Tensor,
        *,
        axis: int = -1,
        keepdims: bool = False,
        flatten: bool = False,
        dtype: DType = None,
    ) -> Tensor:
        x = jnp.where(jnp.isnan(x), worst, x) if _is_float(x) else x  # Paddle passes over NaN
        return astype(find(x, None if flatten else axis, keepdims=keepdims), dtype or np.int64)

    return entry


selecting("arg_max(X) -> Out", pir="argmax(x, axis)")(_position(jnp.argmax, -np.inf))
selecting("arg_min(X) -> Out", pir="argmin(x, axis)")(_position(jnp.argmin, np.inf))


@selecting("argsort(X) -> Out, Indices", pir="argsort(x)", ignore="stable")
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    order = jnp.argsort(x, axis, descending=descending)
    return jnp.take_along_axis(x, order, axis), order


@selecting("top_k|top_k_v2(X, k=K) -> Out, Indices", pir="topk(x, k)", ignore="sorted")
def top_k(x: Tensor, *, k: int = 1, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    if _is_float(x):  # a NaN is the largest, where XLA would go by its sign
        ranked = jnp.where(jnp.isnan(x), jnp.nan, x)
        ranked = ranked if largest else -ranked
    else:
        ranked = x if largest else ~x
    order = jnp.moveaxis(jax.lax.top_k(jnp.moveaxis(ranked, axis, -1), k)[1], -1, axis)
    return jnp.take_along_axis(x, order, axis), order


@op("cumsum(X) -> Out", pir="cumsum(x, axis)")
def cumsum(
    x: Tensor,
    *,
    axis: int = -1,
    flatten: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    x, axis = (x.ravel(), 0) if flatten else (x, axis)
    x = jnp.flip(x, axis) if reverse else x
    sums = jnp.cumulative_sum(x, axis=axis, include_initial=exclusive)
    sums = jax.lax.slice_in_dim(sums, 0, x.shape[axis], axis=axis)
    return jnp.flip(sums, axis) if reverse else sums


@unary("cumprod", only={"exclusive": [False], "reverse": [False]})
def cumprod(x: Tensor, *, dim: int) -> Tensor:
    return jnp.cumprod(x, dim)
