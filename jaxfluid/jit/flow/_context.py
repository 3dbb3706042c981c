"""What one capture keeps while it traces, and errors that cite the user's line."""

import contextlib
import contextvars
import dataclasses
import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxfluid.errors import CaptureError, JaxfluidError
from jaxfluid.jit.flow import _source
from jaxfluid.jit.flow._convert import lacks_source

CONCRETIZATION_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
)


@dataclasses.dataclass
class Context:
    """The state of one capture.

    Attributes:
        trace: the JAX trace in which `flags` is valid.
        flags: "overflow" is whether a loop has hit its bound. A dict, so that it is a slot.
        unbound: why each variable that a branch or loop left without a value has none.
        failure: the first error from a traced block, in case the user's code swallows it.
        loops: for each traced loop around us, its step, and the layers that count their own keys.
    """

    max_loop_steps: int | None
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    flags: dict[str, Any] = dataclasses.field(default_factory=lambda: {"overflow": False})
    unbound: dict[str, str] = dataclasses.field(default_factory=dict)
    failure: Exception | None = None
    loops: list[tuple[Any, set[int]]] = dataclasses.field(default_factory=list)

    @property
    def is_reachable(self) -> bool:
        """False inside a user's own vmap, scan or jit, out of which a flag would leak."""
        return bool(self.trace == get_opaque_trace_state())


_current: contextvars.ContextVar[Context | None] = contextvars.ContextVar("capture", default=None)


def current() -> Context:
    # A converted closure can outlive its capture, as the rule of a custom_vjp say.
    return _current.get() or Context(None, trace=None)


@contextlib.contextmanager
def entered(context: Context) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def report_overflow(overflow: Any) -> None:
    """Tell the capture around us, if any, that a loop may have hit its bound."""
    if overflow is not False and (context := current()).is_reachable:
        context.flags["overflow"] |= overflow


def poison(tree: Any, overflow: Any) -> Any:
    """`tree`, but NaN in value and gradient if `overflow`. Signed integers become their minimum."""

    def spoil(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf * jnp.where(overflow, jnp.nan, 1.0)
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.signedinteger):
            return jnp.where(overflow, jnp.iinfo(leaf.dtype).min, leaf)
        return leaf

    return tree if overflow is False else jax.tree.map(spoil, tree)


def here() -> str:
    """The file and line of the user's code that is running."""
    return _place(_user_frame(traceback.walk_stack(sys._getframe())))


def refusal(problem: str) -> CaptureError:
    return CaptureError(f"{here()}\n{problem}")


def explained(error: Exception, context: Context, in_block: bool) -> Exception:
    """`error` as a `CaptureError` if conversion is its cause, else as it is."""
    frame = _user_frame(reversed(list(traceback.walk_tb(error.__traceback__))))
    name = re.search(r"'(\w+)'", str(error)) if isinstance(error, NameError) else None
    if isinstance(error, JaxfluidError):
        return error
    if name and name[1] in context.unbound:
        problem = f"{name[1]} has no value here, because of {context.unbound[name[1]]}"
    elif isinstance(error, CONCRETIZATION_ERRORS):
        problem = _needs_value(frame)
    elif in_block and isinstance(error, jax.errors.TracerArrayConversionError):
        problem = (
            "NumPy needs the value of a traced array here. Use jax.numpy, and pass a table through "
            "jnp.asarray before indexing it with a traced number."
        )
    elif in_block:
        problem = (
            f"{type(error).__name__}: {error}\nThis was raised under a traced condition. Such code "
            "is traced whatever the condition's value, so it must work on every path. In place of "
            "a raise or an assert, return a flag."
        )
    else:
        return error
    explanation = CaptureError(f"{_place(frame)}\n{problem}")
    explanation.__cause__ = error
    return explanation


def _needs_value(found: tuple[FrameType, int] | None) -> str:
    if found and lacks_source(found[0].f_code):
        return (
            f"{found[0].f_code.co_name} branches on a traced value, but its source cannot be read "
            "or has changed since it was imported. Define it in a file or a notebook cell."
        )
    return (
        "Python needs the value of a traced array here. if, while, for, and, or and not are "
        "converted; assert, match, a comprehension's filter, a list index and a shape are not. "
        "Use jnp.where, make the value a static argument, or put @jf.to_static on a callback."
    )


def _user_frame(frames: Iterable[tuple[FrameType, int]]) -> tuple[FrameType, int] | None:
    return next((f for f in frames if _source.is_user_module(f[0].f_globals.get("__name__"))), None)


def _place(found: tuple[FrameType, int] | None) -> str:
    if found is None:
        return "In the captured function:"
    file, line = found[0].f_code.co_filename, found[1]
    return f"{file}:{line}: {linecache.getline(file, line).strip()}"
