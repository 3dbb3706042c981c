"""What several kinds of entry share."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid.paddle.ops._table import Function, OpContext, _parse_form, op

Tensor = Any  # a JAX array or, in an entry that takes `xp`, a host value
Ints = list[int]
DType = np.dtype | None

selecting = functools.partial(op, selects=True)


def unary(name: str, pir: str | None = None, **options: Any) -> Callable[[Function], Function]:
    """`op` for the commonest form, one tensor in and one out; `pir` is the name there if other."""
    return op(f"{name}(X) -> Out", pir=f"{pir or name}(x)", **options)


def bind(
    function: Callable[..., Tensor],
    form: str,
    *,
    host: bool = False,
    by_release: Callable[[tuple[int, int]], dict[str, object]] = lambda release: {},
    **options: Any,
) -> None:
    """Registers a function of `functional` for an op that has just its arguments.

    The op's tensors go to its first parameters, and the attributes to the others.

    Args:
        form: the protobuf form for `op`, or a name for `unary`. They also get the `options`.
        host: whether it can run on the host.
        by_release: gives more keywords, from the release of Paddle that wrote the file.
    """

    def entry(*, ctx: OpContext, xp: object = None, **arguments: Any) -> Tensor:
        if "data_format" in arguments:
            arguments["data_format"] = layout(arguments["data_format"])
        return function(**arguments | by_release(ctx.release))

    tensors = sum("=" not in slot for slot in _parse_form(form)[1]) if "(" in form else 1
    own, keyword = [*inspect.signature(function).parameters.values()], Parameter.KEYWORD_ONLY
    special = [Parameter(name, keyword) for name in (["ctx", "xp"] if host else ["ctx"])]
    parameters = [*own[:tensors], *(p.replace(kind=keyword) for p in own[tensors:]), *special]
    vars(entry)["__signature__"] = inspect.Signature(parameters)
    (op if "(" in form else unary)(form, **options)(entry)


def layout(data_format: str) -> str:
    """One of the two layouts, for which old files also write "AnyLayout"."""
    return "NHWC" if data_format.endswith("C") else "NCHW"


def channels_first(x: Tensor, data_format: str) -> Tensor:
    return jnp.moveaxis(x, -1, 1) if layout(data_format) == "NHWC" else x


def channels_back(y: Tensor, data_format: str) -> Tensor:
    return jnp.moveaxis(y, 1, -1) if layout(data_format) == "NHWC" else y
