"""Reshaping, joining, splitting and repeating."""

import math
from typing import Any

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Ints, Tensor, bind_move, selecting, unary
from jaxfluid.paddle.ops._table import op

_AXES, _DIMS = {"axes": "axis"}, {"dims": "axis"}

bind_move(F.reshape, "reshape2(X, shape=ShapeTensor|Shape) -> Out", "reshape(x, shape)")
bind_move(F.squeeze, "squeeze2(X) -> Out", "squeeze(x, axis)", rename=_AXES)
bind_move(
    F.unsqueeze,
    "unsqueeze2(X, axis=AxesTensorList|AxesTensor) -> Out",
    "unsqueeze(x, axis)",
    rename=_AXES,
)
bind_move(
    F.flatten, "flatten_contiguous_range", "flatten", defaults={"start_axis": 1, "stop_axis": 1}
)
bind_move(F.expand, "expand_v2(X, shape=Shape|expand_shapes_tensor) -> Out", "expand(x, shape)")
bind_move(F.unbind, "unbind(X) -> Out*", "unbind(input)")
bind_move(F.unbind, "unstack(X) -> Y*", "unstack(input)", ignore="num")


@selecting("flatten2(X) -> Out")
def as_matrix(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@unary("transpose2", "transpose", rename={"perm": "axis"}, ignore="data_format", selects=True)
def transpose(x: Tensor, *, xp: Any, axis: Ints) -> Tensor:
    return x.transpose(axis)


@selecting("concat(X*, axis=AxisTensor) -> Out", pir="concat(xs, axis)")
def concat(xs: list[Tensor], *, xp: Any, axis: int = 0) -> Tensor:
    return F.concat([xp.atleast_1d(x) for x in xs], axis)


@selecting("stack(X*) -> Y", pir="stack(xs)")
def stack(xs: list[Tensor], *, xp: Any, axis: int = 0) -> Tensor:
    return xp.stack(xs, axis)


@selecting(
    "split(X, axis=AxisTensor, sections=SectionsTensorList) -> Out*",
    pir=["split(x, sections, axis)", "split_with_num(x, axis)"],
)
def split(
    x: Tensor, *, xp: Any, axis: int = 0, num: int = 0, sections: Ints | None = None
) -> list[Tensor]:
    return F.split(x, sections or num, axis)


@selecting("expand_as_v2(X, Y) -> Out", pir="expand_as(x, y)")
def expand_as(x: Tensor, y: Tensor = None, *, target_shape: Ints | None = None) -> Tensor:
    return jnp.broadcast_to(x, target_shape if y is None else y.shape)


@selecting(
    "expand(X, repeat_times=ExpandTimes|expand_times_tensor) -> Out",
    rename={"expand_times": "repeat_times"},
)
@selecting(
    "tile(X, repeat_times=RepeatTimes|repeat_times_tensor) -> Out", pir="tile(x, repeat_times)"
)
def tile(x: Tensor, *, xp: Any, repeat_times: Ints) -> Tensor:
    return xp.tile(x, repeat_times)


@selecting("expand_as(X, target_tensor) -> Out")
def tile_as(x: Tensor, y: Tensor) -> Tensor:
    return jnp.tile(x, [wanted // n for wanted, n in zip(y.shape, x.shape, strict=True)])


@selecting(pir="repeat_interleave(x)", ignore="output_size")
def repeat_interleave(x: Tensor, *, repeats: int, axis: int = 0) -> Tensor:
    return jnp.repeat(x, repeats, axis)


@selecting("meshgrid(X*) -> Out*", pir="meshgrid(xs)")
def meshgrid(xs: list[Tensor], *, xp: Any) -> list[Tensor]:
    return list(xp.meshgrid(*map(xp.ravel, xs), indexing="ij"))


@unary("flip|reverse", "flip", rename=_DIMS, selects=True)
def flip(x: Tensor, *, xp: Any, axis: Ints) -> Tensor:
    return xp.flip(x, tuple({F.axis_of(x, a) for a in axis})) if x.ndim else x


@op("roll(X, shifts=ShiftsTensor) -> Out", pir="roll(x, shifts)", rename=_DIMS, traced="shifts")
def roll(x: Tensor, *, shifts: Ints, axis: Ints) -> Tensor:
    return jnp.roll(x, tuple(shifts), tuple(axis)) if axis else jnp.roll(x, shifts[0])


@selecting(pir="triu(x)", defaults={"lower": False})
@unary("tril_triu", "tril", selects=True)
def triangle(x: Tensor, *, diagonal: int = 0, lower: bool = True) -> Tensor:
    return (jnp.tril if lower else jnp.triu)(x, diagonal)


@selecting("broadcast_tensors(X*) -> Out*", pir="broadcast_tensors(xs)")
def broadcast_tensors(xs: list[Tensor], *, xp: Any) -> list[Tensor]:
    return list(xp.broadcast_arrays(*xs))


@unary("diag_v2", "diag", selects=True)
def diag(x: Tensor, *, offset: int = 0, padding_value: float = 0.0) -> Tensor:
    y = jnp.diag(jnp.atleast_1d(x), offset)
    if x.ndim == 2 or not padding_value:
        return y
    return jnp.where(jnp.eye(y.shape[0], k=offset, dtype=bool), y, F.cast(padding_value, x.dtype))


@selecting("diagonal(Input) -> Out", pir="diagonal(x)")
def diagonal(x: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return jnp.diagonal(x, offset, axis1, axis2)
