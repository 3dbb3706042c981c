"""What several kinds of entry share."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import numpy as np

from jaxfluid.paddle.ops._table import Function, OpContext, _parse_form, op

Tensor = Any  # a JAX array or, in an entry that takes `xp`, a host value
Ints = list[int]
DType = np.dtype | None

_TENSOR, _ATTRIBUTE = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY

selecting = functools.partial(op, selects=True)


def unary(name: str, pir: str | None = None, **options: Any) -> Callable[[Function], Function]:
    """`op` for the commonest form, one tensor in and one out; `pir` is the name there if other."""
    return op(f"{name}(X) -> Out", pir=f"{pir or name}(x)", **options)


def bind(
    function: Callable[..., Tensor],
    form: str,
    pir: str | None = None,
    *,
    host: bool = False,
    all_axes: str = "",
    by_release: Callable[[tuple[int, int]], dict[str, object]] = lambda release: {},
    **options: Any,
) -> None:
    """Registers a function of `functional` for an op that has just its arguments.

    Args:
        form, pir: the two forms for `op`, or the two names for `unary`. They also get the
            `options`. The op's tensors go to the parameters with which the PIR form starts, and
            its attributes to the others.
        host: whether it can run on the host.
        all_axes: the attribute that, if it is true, stands for `axis=None`.
        by_release: gives more keywords, from the release of Paddle that wrote the file.
    """
    if "(" not in form:
        form, pir = f"{form}(X) -> Out", f"{pir or form}(x)"
    assert pir is not None

    def entry(*, ctx: OpContext, xp: object = None, **arguments: Any) -> Tensor:
        if "data_format" in arguments:
            arguments["data_format"] = layout(arguments["data_format"])
        if arguments.pop(all_axes, False):
            arguments["axis"] = None
        return function(**arguments | by_release(ctx.release))

    count = sum("=" not in slot for slot in _parse_form(form)[1])
    own = dict(inspect.signature(function).parameters)
    tensors = [own.pop(name).replace(kind=_TENSOR) for name in _parse_form(pir)[1][:count]]
    attributes = [
        p.replace(kind=_ATTRIBUTE) for p in own.values() if p.name not in by_release((3, 3))
    ]
    extra = filter(None, ["ctx", "xp" if host else "", all_axes])
    attributes += [Parameter(name, _ATTRIBUTE, default=False) for name in extra]
    vars(entry)["__signature__"] = inspect.Signature([*tensors, *attributes])
    op(form, pir=pir, **options)(entry)


# For an op that only moves elements, on the host too, where they are sizes.
bind_move = functools.partial(bind, selects=True, host=True)


def layout(data_format: str) -> str:
    """One of the two layouts, for which old files also write "AnyLayout"."""
    return "NHWC" if data_format.endswith("C") else "NCHW"
