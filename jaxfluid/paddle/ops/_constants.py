"""Constants, ranges and sizes, which are made on the host so that shapes can be built from them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.paddle._values import astype, host_sizes, is_symbolic, on_device
from jaxfluid.paddle.ops._common import DType, Ints, Tensor, selecting
from jaxfluid.paddle.ops._table import OpContext, op

_FLOAT = np.dtype("float32")


def _whole(size: Any) -> Any:
    """PIR writes some sizes as floats."""
    return int(size) if isinstance(size, float) and size.is_integer() else size


def filled(shape: Any, value: Any, dtype: Any) -> Tensor:
    """A host value if it can be one: if `value` is not traced and `shape` is not symbolic."""
    if not isinstance(value, jax.Array):
        value = host_sizes(value) if jax.export.is_symbolic_dim(value) else np.asarray(value)
    value = astype(value, dtype)
    if isinstance(value, jax.Array) or is_symbolic(host_sizes(shape)):
        return jnp.broadcast_to(on_device(value), shape)
    return np.broadcast_to(value, shape)


@op(
    "fill_constant|empty(shape=ShapeTensor|ShapeTensorList, given=ValueTensor) -> Out",
    pir=["full()", "empty(shape)", "full_with_tensor(given, shape)"],
    traced="given",
)
def full(
    *,
    xp: Any,
    shape: Ints,
    dtype: DType = _FLOAT,
    value: float = 0.0,
    str_value: str = "",
    given: float | None = None,
) -> Tensor:
    if str_value:  # exact, where `value` is rounded to float32
        value = int(str_value) if str_value.lstrip("-").isdigit() else float(str_value)
    return filled(shape, value if given is None else given, dtype)


@op("fill_constant_batch_size_like(Input) -> Out", pir="full_batch_size_like(x)")
def full_batch_size_like(
    x: Tensor,
    *,
    xp: Any,
    shape: Ints,
    dtype: DType = _FLOAT,
    value: float = 0.0,
    str_value: str = "",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Tensor:
    shape = [*shape[:output_dim_idx], x.shape[input_dim_idx], *shape[output_dim_idx + 1 :]]
    return full(xp=xp, shape=shape, dtype=dtype, value=value, str_value=str_value)


@op("fill_any_like|fill_zeros_like(X) -> Out", pir="full_like(x, value)", traced="value")
def full_like(x: Tensor, *, xp: Any, value: float = 0.0, dtype: DType = None) -> Tensor:
    return filled(x.shape, value, dtype or (np.int64 if is_symbolic(x) else x.dtype))


@op(pir="full_int_array()")
def full_int_array(*, xp: Any, value: Ints, dtype: DType) -> Tensor:
    return np.array(value, dtype)


@op("assign_value() -> Out", pir=["assign_value()", "assign_value_(_)"])
def assign_value(
    *, xp: Any, shape: Ints, dtype: DType, values: list[float] | None = None
) -> Tensor:
    return np.array(values or [], dtype).reshape(shape)


@selecting("assign(X) -> Out", pir=["assign(x)", "assign_out_(x, _)"])
def assign(x: Tensor, *, xp: Any) -> Tensor:
    return x


@selecting("share_data(X) -> Out", pir="share_data(x)")
def detach(x: Tensor, *, xp: Any) -> Tensor:
    return x if xp is np else jax.lax.stop_gradient(x)


@op("range(start=Start, end=End, step=Step) -> Out", pir="arange(start, end, step)")
def arange(
    *, ctx: OpContext, xp: Any, start: float, end: float, step: float, dtype: DType = None
) -> Tensor:
    """Paddle rounds the bounds to `dtype`, finds the length in it, and adds up the steps in it."""
    dtype = dtype or ctx.outputs[0].dtype or _FLOAT
    if not all(isinstance(value, int | float) for value in (start, end, step)):  # symbolic
        return astype(jnp.arange(_whole(start), _whole(end), _whole(step)), dtype)
    if step == 0:
        raise ValueError("its step is 0")
    if dtype.kind in "iu":
        return np.arange(int(start), int(end), int(step), dtype=dtype)
    first, last, stride = np.array([start, end, step], dtype if dtype.itemsize > 2 else _FLOAT)
    terms = np.full(max(math.ceil((last - first) / stride), 0), stride)
    terms[:1] = first
    return terms.cumsum().astype(dtype)


@op("linspace(Start, Stop, count=Num) -> Out", pir="linspace(start, stop, count)")
def linspace(start: Tensor, stop: Tensor, *, xp: Any, count: int, dtype: DType = _FLOAT) -> Tensor:
    return astype(xp.linspace(start.reshape(()), stop.reshape(()), count), dtype)


@op("eye() -> Out", pir="eye(num_rows, num_columns)")
def eye(*, num_rows: int, num_columns: int = -1, dtype: DType = _FLOAT) -> Tensor:
    rows, columns = _whole(num_rows), _whole(num_rows if num_columns == -1 else num_columns)
    return astype(jnp.eye(rows, columns), dtype)


@selecting("shape(Input) -> Out", pir="shape(x)")
def shape32(x: Tensor, *, xp: Any) -> Tensor:
    return host_sizes(x.shape, np.int32)


@selecting(pir="shape64(x)")
def shape64(x: Tensor, *, xp: Any) -> Tensor:
    return host_sizes(x.shape)


@selecting("size(Input) -> Out", pir="numel(x)")
def numel(x: Tensor, *, xp: Any) -> Tensor:
    return host_sizes(math.prod(x.shape))
