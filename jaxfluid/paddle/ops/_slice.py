"""Reading and writing slices."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults
from jaxfluid.functional import checked_index, on_host
from jaxfluid.paddle._graph import Declared
from jaxfluid.paddle._values import on_device
from jaxfluid.paddle.ops._common import Ints, Tensor, selecting
from jaxfluid.paddle.ops._table import OpContext, op

_OPEN_END = 10**7  # the least that any release writes for "to the end"
_INT32_MAX = 2**31 - 1
_BOUNDS = "starts=StartsTensor|StartsTensorList, ends=EndsTensor|EndsTensorList"


def _range(ctx: OpContext, size: Any, start: Any, end: Any, step: int) -> slice:
    if step < 0 and end == -1 and not ctx.pir:  # how `[::-1]` is written there
        end = None
    if isinstance(size, int):
        return slice(start, end, step)
    return slice(None if _is_open(start) else start, None if _is_open(end) else end, step)


def _first(ctx: OpContext, size: Any, start: Any, end: Any, step: int, length: int) -> jax.Array:
    """Where a slice with traced bounds starts. It is a fault if it does not have `length`."""
    low = -1 if step < 0 else 0

    def position(bound: Any) -> jax.Array:
        bound = max(-_INT32_MAX, min(bound, _INT32_MAX)) if isinstance(bound, int) else bound
        bound = jnp.asarray(bound)
        return jnp.clip(jnp.where(bound < 0, bound + size, bound), low, size + low)

    first, last = position(start), position(end)
    if step < 0 and not ctx.pir:
        last = jnp.where(end == -1, -1, last)
    found = jnp.maximum(-((first - last) // step), 0)
    message = f"The slice has {{}} items, but the program declares {length}. Check its bounds."
    _faults.check(found != length, message, found)
    return first


def _is_open(bound: Any) -> bool:
    return isinstance(bound, int) and abs(bound) >= _OPEN_END


def _is_traced(*bounds: Any) -> bool:
    return any(isinstance(bound, jax.Array) for bound in bounds)


def _length(axis: int, dropped: Ints, output: Declared) -> int:
    """How much of `axis` a slice keeps, or -1 where the program does not declare that."""
    if axis in dropped:
        return 1
    kept = [*(output.shape or ())][axis - sum(a < axis for a in dropped) :]
    return kept[0] if kept else -1


def _have_fixed_length(known: Mapping[str, Any], output: Declared) -> list[bool]:
    dropped = known.get("decrease_axis", [])
    return [_length(axis, dropped, output) >= 0 for axis in known.get("axes", [])]


def _are_positions(known: Mapping[str, Any], _: Declared) -> list[bool]:
    return [axis in known.get("decrease_axes", []) for axis in known.get("axes", [])]


_slicing = functools.partial(
    selecting, ignore="infer_flags", traced="starts ends", traced_items=_have_fixed_length
)


@_slicing(f"slice(Input, {_BOUNDS}) -> Out", pir="slice(x, starts, ends)")
@_slicing(
    f"strided_slice(Input, {_BOUNDS}, strides=StridesTensor|StridesTensorList) -> Out",
    pir="strided_slice(x, starts, ends, strides)",
)
def read_slice(
    x: Tensor,
    *,
    ctx: OpContext,
    xp: Any,
    axes: Ints,
    starts: Ints,
    ends: Ints,
    strides: Ints | None = None,
    decrease_axis: Ints | None = None,
) -> Tensor:
    dropped, index = decrease_axis or [], [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, strides or [1] * len(axes), strict=True):
        is_free = any(map(jax.export.is_symbolic_dim, (x.shape[axis], start)))
        if _is_traced(start, end) or (is_free and axis in dropped):
            if (size := _length(axis, dropped, ctx.outputs[0])) < 0:
                raise ValueError(f"its length along axis {axis} is not known while it is traced")
            if axis in dropped:
                first = checked_index(jnp.asarray(start), x.shape[axis])
            else:
                first = _first(ctx, x.shape[axis], start, end, step, size)
            x = jnp.take(on_device(x), first + step * jnp.arange(size), axis, mode="fill")
        elif axis in dropped and start == -1:  # its end is written as 0
            index[axis] = slice(-1, None)
        else:
            index[axis] = _range(ctx, x.shape[axis], start, end, step)
    return x[(*index, ...)].squeeze(tuple(dropped))


@op(
    "set_value(Input, ValueTensor, starts=StartsTensorList, ends=EndsTensorList,"
    " steps=StepsTensorList) -> Out",
    pir=["set_value(x, starts, ends, steps)", "set_value_with_tensor(x, new, starts, ends, steps)"],
    ignore="dtype",
    traced="starts ends",
    traced_items=_are_positions,
)
def write_slice(
    x: Tensor,
    new: Tensor = None,
    *,
    ctx: OpContext,
    axes: Ints,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    decrease_axes: Ints | None = None,
    none_axes: Ints | None = None,
    shape: Ints | None = None,
    values: list[float] | None = None,
) -> Tensor:
    if new is None:
        new = on_device(np.reshape(np.array(values), shape or ()))
    dropped = decrease_axes or []
    index: list[Any] = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if axis in dropped:
            index[axis] = start
            if _is_traced(start):
                checked_index(start, x.shape[axis])
            elif not jax.export.is_symbolic_dim(start):
                with on_host():  # which leaves no check in the trace
                    checked_index(start, x.shape[axis])
        else:
            index[axis] = _range(ctx, x.shape[axis], start, end, step)
    region = jax.eval_shape(lambda: x[tuple(index)]).shape
    wanted = list(region)
    for axis in none_axes or []:
        wanted.insert(axis, 1)
    new = new.reshape(new.shape[max(new.ndim - len(wanted), 0) :]).astype(x.dtype)
    return x.at[tuple(index)].set(jnp.broadcast_to(_taken_for(new, wanted), wanted).reshape(region))


def _taken_for(x: jax.Array, shape: list[Any]) -> jax.Array:
    """`x` with the sizes of `shape` where either is symbolic, since no trace shows them equal."""
    edges = []
    for size, wanted in zip(x.shape, shape[len(shape) - x.ndim :], strict=True):
        is_open = size != 1 and any(map(jax.export.is_symbolic_dim, (size, wanted)))
        if is_open and size != wanted:
            message = "The value does not have the shape of the slice."
            _faults.check(jnp.asarray(size) != jnp.asarray(wanted), message)
        edges.append((0, wanted - size if is_open else 0, 0))
    return jax.lax.pad(x, jnp.zeros((), x.dtype), edges) if any(e[1] != 0 for e in edges) else x
