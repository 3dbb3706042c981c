"""Reductions, running sums, and orders."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import functional as F
from jaxfluid.paddle._values import astype
from jaxfluid.paddle.ops._common import DType, Ints, Tensor, bind, selecting, unary
from jaxfluid.paddle.ops._table import OpContext, op

_RENAME = {"dim": "axis", "keep_dim": "keepdim", "dtype": "out_dtype"}


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _whole_gradient(extreme: Tensor, x: Tensor, axes: tuple[int, ...] | None) -> Tensor:
    return extreme


@_whole_gradient.defjvp
def _whole_gradient_jvp(axes: tuple[int, ...] | None, primals: Any, tangents: Any) -> Any:
    extreme, x = primals
    kept = extreme if axes is None or extreme.ndim == x.ndim else jnp.expand_dims(extreme, axes)
    slope = jnp.where(x == kept, tangents[1], 0).sum(axes).reshape(extreme.shape)
    return _whole_gradient(extreme, x, axes), slope


def _reduction(function: Callable[..., Tensor], *, of_ties: bool = False) -> Callable[..., Tensor]:
    """With `of_ties`, each tie gets the whole gradient in the files from before 3.1."""

    def entry(
        x: Tensor,
        *,
        ctx: OpContext,
        xp: Any,
        axis: Ints | None = None,
        keepdim: bool = False,
        reduce_all: bool = False,
        out_dtype: DType = None,
    ) -> Tensor:
        x = x if out_dtype is None else astype(x, out_dtype)
        x = F.settled(x) if of_ties and ctx.release < (3, 1) else x
        y = function(x, axes := F.reduced_axes(x, None if reduce_all else axis), keepdim=keepdim)
        if of_ties and ctx.release < (3, 1) and xp is jnp and F.is_float(x):
            return _whole_gradient(jax.lax.stop_gradient(y), x, axes)
        dtype = ctx.outputs[0].dtype
        is_widened = dtype is not None and dtype.kind in "biu" and dtype.itemsize < 4
        return astype(y, dtype) if is_widened else y

    return entry


_REDUCTIONS = {
    "sum": _reduction(F.sum),
    "mean": _reduction(F.mean),
    "prod": _reduction(F.prod),
    "max": _reduction(F.max, of_ties=True),
    "min": _reduction(F.min, of_ties=True),
    "amax": _reduction(F.max),
    "amin": _reduction(F.min),
    "all": _reduction(lambda x, axis, keepdim: astype(x, bool).all(axis, keepdims=keepdim)),
    "any": _reduction(lambda x, axis, keepdim: astype(x, bool).any(axis, keepdims=keepdim)),
}
for _name, _entry in _REDUCTIONS.items():
    # PIR gives the last four their axes as an attribute.
    _pir = f"{_name}(x)" if _name.startswith("a") else f"{_name}(x, axis)"
    _op = selecting if _name[-3:] in ("max", "min") else op
    _form = f"reduce_{_name}(X, axis=AxisTensor|AxisTensorList) -> Out"
    _op(_form, pir=_pir, rename=_RENAME, ignore="in_dtype")(_entry)
op("mean(X) -> Out")(lambda x: x.mean())
bind(
    F.topk, "top_k|top_k_v2(X, k=K) -> Out, Indices", "topk(x, k)", defaults={"k": 1}, selects=True
)
bind(F.cumsum, "cumsum(X) -> Out", "cumsum(x, axis)", all_axes="flatten", defaults={"axis": -1})
bind(F.logsumexp, "logsumexp", all_axes="reduce_all", rename=_RENAME)
bind(
    F.norm,
    "frobenius_norm(X) -> Out",
    "frobenius_norm(x, axis)",
    all_axes="reduce_all",
    rename=_RENAME,
    defaults={"p": "fro"},
    ignore="in_dtype",
    only={"out_dtype": [None]},
)
bind(
    F.norm,
    "p_norm",
    all_axes="asvector",
    rename={"porder": "p"},
    defaults={"axis": -1},
    ignore="epsilon",  # which only guards Paddle's gradient against a division by zero
)


@op(pir="nansum(x, axis)")
def nansum(x: Tensor, *, axis: Ints, keepdim: bool, dtype: DType = None) -> Tensor:
    return F.sum(jnp.where(jnp.isnan(x), 0, x), axis, dtype, keepdim)


@op(pir="var|std(x)", ignore="unbiased")  # `correction` says the same
def variance(x: Tensor, *, ctx: OpContext, axis: Ints, keepdim: bool, correction: float) -> Tensor:
    y = F.corrected_var(x, axis, correction, keepdim)
    # Where all values are equal, the gradient is zero and not NaN.
    return y if ctx.type == "var" else jnp.where(y == 0, 0, jnp.sqrt(jnp.where(y == 0, 1, y)))


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def entry(
        x: Tensor,
        *,
        axis: int = -1,
        keepdims: bool = False,
        flatten: bool = False,
        dtype: DType = None,
    ) -> Tensor:
        return find(x, None if flatten else axis, keepdims, dtype or np.int64)

    return entry


selecting("arg_max(X) -> Out", pir="argmax(x, axis)")(_position(F.argmax))
selecting("arg_min(X) -> Out", pir="argmin(x, axis)")(_position(F.argmin))


@selecting("argsort(X) -> Out, Indices", pir="argsort(x)", ignore="stable")
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, jnp.zeros((), np.int32)
    order = jnp.argsort(x, axis, descending=descending)
    return jnp.take_along_axis(x, order, axis), order


@unary("cumprod")
def cumprod(x: Tensor, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return F.accumulated(jnp.cumulative_prod, x, dim, exclusive, reverse)
