"""Refusing a `loss_fn` that is not a function `(net, *batch)`."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as linen

from jaxfluid.errors import ArgumentTypeError, JaxfluidError

_FORM = "loss_fn must be a function (net, *batch) that calls the model"
_EXAMPLE = "Write one such as: lambda net, x, y: F.mse_loss(net(x), y)"
# Nothing in these takes a model.
_ARRAY_LIBRARIES = ("jaxfluid.functional.", "jaxfluid.nn.", "optax.losses.")


def check_loss_fn(loss_fn: Any) -> None:
    """Refuses what cannot be called, and a library's loss of a prediction and a label."""
    if not callable(loss_fn):
        raise ArgumentTypeError(f"{_FORM}, not {type(loss_fn).__name__}. {_EXAMPLE}")
    while isinstance(loss_fn, functools.partial):
        loss_fn = loss_fn.func
    code = type(loss_fn).__call__ if isinstance(loss_fn, linen.Module) else loss_fn
    if _is_the_librarys_own(code):
        name = getattr(loss_fn, "__name__", type(loss_fn).__name__)
        raise ArgumentTypeError(f"{_FORM}, but {name} takes only arrays. {_EXAMPLE}")


def _is_the_librarys_own(code: Any) -> bool:
    module, name = str(getattr(code, "__module__", "")), getattr(code, "__qualname__", "")
    if not module.startswith(_ARRAY_LIBRARIES):
        return False
    # functools.wraps gives a user's adapter the names of what it wraps.
    named = sys.modules.get(module)
    for part in name.split("."):
        named = getattr(named, part, None)
    return named is code


@contextlib.contextmanager
def explaining_arguments(
    loss_fn: Callable[..., Any], batch: Sequence[Any], named: Mapping[str, Any]
) -> Iterator[None]:
    """Explains the `TypeError` from a `loss_fn` that cannot take the model and this batch."""
    try:
        yield
    except TypeError as error:
        if isinstance(error, JaxfluidError) or not (misfit := _misfit(loss_fn, batch, named)):
            raise
        raise ArgumentTypeError(f"{_FORM}, but {misfit}. {_EXAMPLE}") from error


def _misfit(loss_fn: Any, batch: Sequence[Any], named: Mapping[str, Any]) -> str | None:
    try:
        # A decorator may supply arguments, so only the outermost signature is sure.
        signature = inspect.signature(loss_fn, follow_wrapped=isinstance(loss_fn, linen.Module))
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(None, *batch, **named)
    except TypeError as error:
        given = ", ".join(["net", *(f"batch[{i}]" for i in range(len(batch))), *named])
        return f"it takes ({', '.join(signature.parameters)}) and is given ({given}): {error}"
    return None
