"""Ops that pass values around without computing: lists, tensor arrays and the ends of branches.

They get their inputs as they are, on the host or not. A tensor array is a list that is never
changed in place, so its length is known while tracing. Only in a loop that the data ends does it
become one tensor, of the stacked items, whose first size is symbolic.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.functional import checked_index
from jaxfluid.paddle._values import host_sizes, is_host, joined
from jaxfluid.paddle.ops._table import OpContext, op

_LONGEST_GAP = 10_000


@op("builtin.combine|builtin.split(X*) -> Out*")
def regroup(xs: list[Any], *, ctx: OpContext) -> Any:
    return xs if ctx.type == "builtin.combine" else xs[0]


@op("builtin.slice(X) -> Out")
def item(xs: list[Any], *, index: int) -> Any:
    return xs[index]


@op("rnn_memory_helper(X) -> Out", ignore="dtype")
def memory(x: Any) -> Any:
    return x


@op("select_input(X*, mask=Mask) -> Out", traced="mask")
def select_input(xs: list[Any], *, mask: int) -> Any:
    return xs[mask]  # the run itself chooses by a traced mask


@op(pir="create_array()", ignore="dtype")
def create_array() -> list[Any]:
    return []


@op("write_to_array(X, Array, index=I) -> Out", pir="array_write(array, x, index)")
def write_to_array(x: Any, array: Any, *, index: int) -> Any:
    if not isinstance(array, list):
        room = jax.core.max_dim(index + 1 - array.shape[0], 0)
        return joined(functools.partial(_written, index, room), [array, x])
    if index < 0 or index > len(array) + _LONGEST_GAP:
        raise IndexError(f"index {index} is outside a tensor array of {len(array)}")
    return [*array[:index], *[None] * (index - len(array)), x, *array[index + 1 :]]


def _written(index: Any, room: Any, parts: list[jax.Array]) -> jax.Array:
    items, x = parts
    if x.shape != items.shape[1:]:
        raise ValueError("the items of a tensor array differ in shape")
    items = jax.lax.pad(items, jnp.zeros((), items.dtype), [(0, room, 0), *[(0, 0, 0)] * x.ndim])
    return items.at[jnp.asarray(index)].set(x)


@op("read_from_array(X, index=I) -> Out", pir="array_read(array, index)", traced="index")
def read_from_array(array: Any, *, index: int) -> Any:
    if not isinstance(array, list):
        place = checked_index(jnp.asarray(index), array.shape[0])
        return joined(lambda parts: jnp.take(parts[0], place, axis=0), [array])
    if isinstance(index, int):
        return array[index]
    place = checked_index(jnp.asarray(index), len(array))
    return joined(lambda parts: jnp.take(jnp.stack(parts), place, axis=0), array)


@op(
    "builtin.slice_array(Input, starts=StartsTensor|StartsTensorList,"
    " ends=EndsTensor|EndsTensorList) -> Out",
    pir=["slice_array(array, starts, ends)", "slice_array_dense(array, starts)"],
    ignore="axes decrease_axis infer_flags",
    traced="starts ends",
)
def slice_array(array: list[Any], *, ctx: OpContext, starts: list[int], ends: Any = None) -> Any:
    if ctx.outputs[0].kind == "array":
        return array[starts[0] : ends[0]]
    return read_from_array(array, index=starts[0])


@op("lod_array_length(X) -> Out", pir="array_length(array)")
def array_length(array: Any) -> Any:
    return host_sizes([len(array) if isinstance(array, list) else array.shape[0]])


@op("tensor_array_to_tensor(X) -> Out, OutIndex", pir="array_to_tensor(array)")
def array_to_tensor(array: Any, *, axis: int = 0, use_stack: bool = False) -> Any:
    if not isinstance(array, list):
        count, *item = array.shape
        axis %= len(item) + use_stack
        whole = joined(lambda parts: jnp.moveaxis(parts[0], 0, axis), [array])
        if not use_stack:
            whole = whole.reshape(*item[:axis], count * item[axis], *item[axis + 1 :])
        return whole, jnp.full(count, [*item, 1][axis], "int32")
    join = jnp.stack if use_stack else jnp.concatenate
    sizes = [x.shape[axis] if -x.ndim <= axis < x.ndim else 1 for x in array]
    if all(map(is_host, array)):  # such as the number of boxes in each image
        return (np.stack if use_stack else np.concatenate)(array, axis), host_sizes(sizes, "int32")
    return joined(lambda parts: join(parts, axis), array), host_sizes(sizes, "int32")
