"""What several kinds of entry share."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid.paddle._values import is_symbolic
from jaxfluid.paddle.ops._table import Function, op

Tensor = Any  # a JAX array or, in an entry that takes `xp`, a host value
Ints = list[int]
DType = np.dtype | None

selecting = functools.partial(op, selects=True)


def unary(name: str, pir: str | None = None, **options: Any) -> Any:
    """`op` for the commonest form, one tensor in and one out; `pir` is the name there if other."""

    def register(function: Function) -> Function:
        return op(f"{name}(X) -> Out", pir=f"{pir or name}(x)", **options)(function)

    return register


def layout(data_format: str) -> str:
    """One of the two layouts, for which old files also write "AnyLayout"."""
    return "NHWC" if data_format.endswith("C") else "NCHW"


def channels_first(x: Tensor, data_format: str) -> Tensor:
    return jnp.moveaxis(x, -1, 1) if layout(data_format) == "NHWC" else x


def channels_back(y: Tensor, data_format: str) -> Tensor:
    return jnp.moveaxis(y, 1, -1) if layout(data_format) == "NHWC" else y


def is_integer(x: Tensor) -> bool:
    """Whether `x` holds whole numbers, as symbolic sizes are."""
    return x.dtype.kind in "iuO"


def truncated(x: Tensor, y: Tensor) -> Tensor:
    """The quotient of integers, rounded towards zero as in C."""
    if is_symbolic(x) or is_symbolic(y):  # sizes, which are not negative
        return x // y
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0)))
