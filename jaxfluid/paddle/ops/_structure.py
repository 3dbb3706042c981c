"""Ops that pass values around without computing: lists, tensor arrays and the ends of branches.

They get their inputs as they are, on the host or not. A tensor array is a list that is never
changed in place, so its length is known while tracing.
"""

from typing import Any

import jax.numpy as jnp

from jaxfluid.functional import checked_index
from jaxfluid.paddle._values import host_sizes, joined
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
def write_to_array(x: Any, array: list[Any], *, index: int) -> list[Any]:
    if index < 0 or index > len(array) + _LONGEST_GAP:
        raise IndexError(f"index {index} is outside a tensor array of {len(array)}")
    return [*array[:index], *[None] * (index - len(array)), x, *array[index + 1 :]]


@op("read_from_array(X, index=I) -> Out", pir="array_read(array, index)", traced="index")
def read_from_array(array: list[Any], *, index: int) -> Any:
    if isinstance(index, int):
        return array[index]
    index = checked_index(index, len(array))
    return joined(lambda parts: jnp.take(jnp.stack(parts), index, axis=0), array)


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
def array_length(array: list[Any]) -> Any:
    return host_sizes([len(array)])


@op("tensor_array_to_tensor(X) -> Out, OutIndex", pir="array_to_tensor(array)")
def array_to_tensor(array: list[Any], *, axis: int = 0, use_stack: bool = False) -> Any:
    join = jnp.stack if use_stack else jnp.concatenate
    sizes = [x.shape[axis] if -x.ndim <= axis < x.ndim else 1 for x in array]
    return joined(lambda parts: join(parts, axis), array), host_sizes(sizes, "int32")
