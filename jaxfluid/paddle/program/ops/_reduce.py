"""Reductions, running sums, and orders."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.paddle.program._table import op
from jaxfluid.paddle.program._values import astype
from jaxfluid.paddle.program.ops._common import DType, Ints, Tensor, unary

_RENAME = {"axis": "dim", "keepdim": "keep_dim", "dtype": "out_dtype"}


def _axes(x: Tensor, dim: Ints | None, reduce_all: bool) -> tuple[int, ...] | None:
    return None if reduce_all or not dim or not x.ndim else tuple(dim)


def _reduction(name: str) -> Callable[..., Tensor]:
    def entry(
        x: Tensor,
        *,
        xp: Any,
        dim: Ints | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        out_dtype: DType = None,
    ) -> Tensor:
        x = x if out_dtype is None else astype(x, out_dtype)
        return getattr(xp, name)(x, _axes(x, dim, reduce_all), keepdims=keep_dim)

    return entry


for _name in ("sum", "mean", "max", "min", "prod", "amax", "amin", "all", "any"):
    # PIR gives the last four their axes as an attribute.
    _pir = f"{_name}(x)" if _name.startswith("a") else f"{_name}(x, dim)"
    op(f"reduce_{_name}(X) -> Out", pir=_pir, rename=_RENAME, ignore="in_dtype")(_reduction(_name))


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
    return _root((abs(x) ** porder).sum(axes, keepdims=keepdim), porder)


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def entry(
        x: Tensor,
        *,
        axis: int = -1,
        keepdims: bool = False,
        flatten: bool = False,
        dtype: DType = None,
    ) -> Tensor:
        return astype(find(x, None if flatten else axis, keepdims=keepdims), dtype or np.int64)

    return entry


op("arg_max(X) -> Out", pir="argmax(x, axis)")(_position(jnp.argmax))
op("arg_min(X) -> Out", pir="argmin(x, axis)")(_position(jnp.argmin))


@op("argsort(X) -> Out, Indices", pir="argsort(x)", ignore="stable")
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    order = jnp.argsort(x, axis, descending=descending)
    return jnp.take_along_axis(x, order, axis), order


@op("top_k|top_k_v2(X, k=K) -> Out, Indices", pir="topk(x, k)", ignore="sorted")
def top_k(x: Tensor, *, k: int = 1, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    ranked = x if largest else -x if jnp.issubdtype(x.dtype, jnp.floating) else ~x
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
