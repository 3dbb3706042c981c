"""Reshaping, joining, splitting and repeating."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Ints, Tensor, selecting, unary
from jaxfluid.paddle.ops._table import op


@selecting("reshape2(X, shape=ShapeTensor|Shape) -> Out", pir="reshape(x, shape)")
def reshape(x: Tensor, *, xp: Any, shape: Ints) -> Tensor:
    return x.reshape([x.shape[a] if n == 0 and a < x.ndim else n for a, n in enumerate(shape)])


@selecting("squeeze2(X) -> Out", pir="squeeze(x, axes)")
def squeeze(x: Tensor, *, xp: Any, axes: Ints) -> Tensor:
    return x.reshape(
        [n for a, n in enumerate(x.shape) if n != 1 or (axes and not {a, a - x.ndim} & {*axes})]
    )


@selecting("unsqueeze2(X, axes=AxesTensorList|AxesTensor) -> Out", pir="unsqueeze(x, axes)")
def unsqueeze(x: Tensor, *, xp: Any, axes: Ints) -> Tensor:
    for axis in axes:  # each counts the axes added before it
        x = xp.expand_dims(x, axis)
    return x


@unary("flatten_contiguous_range", "flatten", selects=True)
def flatten(x: Tensor, *, xp: Any, start_axis: int = 1, stop_axis: int = 1) -> Tensor:
    shape = x.shape or (1,)
    start, stop = start_axis % len(shape), stop_axis % len(shape) + 1
    return x.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


@selecting("flatten2(X) -> Out")
def as_matrix(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@unary("transpose2", "transpose", rename={"perm": "axis"}, ignore="data_format", selects=True)
def transpose(x: Tensor, *, xp: Any, axis: Ints) -> Tensor:
    return x.transpose(axis)


@selecting("concat(X*, axis=AxisTensor) -> Out", pir="concat(xs, axis)")
def concat(xs: list[Tensor], *, xp: Any, axis: int = 0) -> Tensor:
    return (np.concatenate if xp is np else F.concat)([xp.atleast_1d(x) for x in xs], axis)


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
    if not sections:
        return xp.split(x, num, axis)
    sizes = [x.shape[axis] - sum(sections) - 1 if n == -1 else n for n in sections]
    return xp.split(x, list(itertools.accumulate(sizes[:-1])), axis)


@selecting("unstack(X) -> Y*", pir="unstack(x)", ignore="num")
@selecting("unbind(X) -> Out*", pir="unbind(x)")
def unstack(x: Tensor, *, xp: Any, axis: int = 0) -> list[Tensor]:
    return [part.squeeze(axis) for part in xp.split(x, x.shape[axis], axis)]


@selecting("expand_v2(X, shape=Shape|expand_shapes_tensor) -> Out", pir="expand(x, shape)")
def expand(x: Tensor, *, xp: Any, shape: Ints) -> Tensor:
    sizes = [x.shape[a] if n == -1 else n for a, n in enumerate(shape, -len(shape))]
    return xp.broadcast_to(x, sizes)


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


@unary(
    "repeat_interleave",
    rename={"Repeats": "repeats", "dim": "axis"},
    ignore="output_size",
    selects=True,
)
def repeat_interleave(x: Tensor, *, repeats: int, axis: int = 0) -> Tensor:
    return jnp.repeat(x, repeats, axis)


@selecting("meshgrid(X*) -> Out*", pir="meshgrid(xs)")
def meshgrid(xs: list[Tensor], *, xp: Any) -> list[Tensor]:
    return list(xp.meshgrid(*map(xp.ravel, xs), indexing="ij"))


@unary("flip|reverse", "flip", selects=True)
def flip(x: Tensor, *, xp: Any, axis: Ints) -> Tensor:
    return xp.flip(x, tuple(axis))


@op("roll(X, shifts=ShiftsTensor) -> Out", pir="roll(x, shifts)", traced="shifts")
def roll(x: Tensor, *, shifts: Ints, axis: Ints) -> Tensor:
    return jnp.roll(x, tuple(shifts), tuple(axis)) if axis else jnp.roll(x, shifts[0])


@selecting(pir="triu(x)", defaults={"lower": False})
@unary("tril_triu", "tril", selects=True)
def triangle(x: Tensor, *, diagonal: int = 0, lower: bool = True) -> Tensor:
    return (jnp.tril if lower else jnp.triu)(x, diagonal)


@selecting("broadcast_tensors(X*) -> Out*", pir="broadcast_tensors(xs)")
def broadcast_tensors(xs: list[Tensor], *, xp: Any) -> list[Tensor]:
    return list(xp.broadcast_arrays(*xs))


@unary("diag_v2", "diag", only={"padding_value": [0]}, selects=True)
def diag(x: Tensor, *, offset: int = 0) -> Tensor:
    return jnp.diag(x, offset)


@selecting("diagonal(Input) -> Out", pir="diagonal(x)")
def diagonal(x: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return jnp.diagonal(x, offset, axis1, axis2)
