"""Errors that cite the user's line."""

import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

import jax

from jaxfluid.errors import CaptureError, JaxfluidError
from jaxfluid.jit.flow import _source
from jaxfluid.jit.flow._context import Context
from jaxfluid.jit.flow._convert import lacks_source

CONCRETIZATION_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
)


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
    return f"{_cell(file, line) or f'{file}:{line}'}: {linecache.getline(file, line).strip()}"


def _cell(file: str, line: int) -> str | None:
    """A place in a notebook as its tracebacks name it, since a cell's file does not exist."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(file)
    return f"{' '.join(name)}, line {line}" if name else None
