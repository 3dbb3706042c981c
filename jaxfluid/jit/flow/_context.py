"""What one capture keeps while it traces, and its errors, which cite the user's line.

Tracing raises errors that eager execution does not. Each is noted here, so that a handler in the
user's code cannot swallow one and send the program down another path.
"""

import contextlib
import contextvars
import dataclasses
import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import jax

from jaxfluid.errors import CaptureError, JaxfluidError
from jaxfluid.jit.flow._convert import is_user_frame, lacks_source

CONCRETIZATION_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.InconclusiveDimensionOperation,
)
# Code that names one of JAX's errors is written to be traced, and may handle it.
_TRACING_ERROR = re.compile(r"(Tracer|Concretization|NonConcrete|Inconclusive|JAX)\w+")
# How Python's and JAX's plain errors speak of a value that is not known yet.
_UNHASHABLE = re.compile(r"unhashable type: '\w+Tracer")
_UNKNOWN_VALUE = re.compile(
    f"{_UNHASHABLE.pattern}|concrete values|_DimExpr|Tracer.__format__"
    "|Slice entries must be static|must have static start"
)

_Line = tuple[FrameType, int]


class Copy(NamedTuple):
    """What is known of a container that was made where paths meet.

    Attributes:
        origins: by id, itself and each container that it may be in eager execution.
        unordered: for a dict whose order depends on the path, where that began.
    """

    origins: dict[int, object]
    unordered: str | None


@dataclasses.dataclass
class Context:
    """The state of one capture.

    Attributes:
        needs_conversion: whether something has happened that only converted code gets right.
        unbound: why each variable that a branch or loop left without a value has none.
        failure: the first error from a traced block, in case the user's code swallows it.
        errors: those that eager execution would not have raised, whoever has caught them.
        loops: for each traced loop around us, its step, and the layers that count their own keys.
        copies: the copied containers, by id.
        guarded: by id, each container whose changes must be noticed, and what it held.
    """

    max_loop_steps: int | None
    needs_conversion: bool = False
    unbound: dict[str, str] = dataclasses.field(default_factory=dict)
    failure: Exception | None = None
    errors: list[Exception] = dataclasses.field(default_factory=list)
    loops: list[tuple[jax.Array, set[int]]] = dataclasses.field(default_factory=list)
    copies: dict[int, Copy] = dataclasses.field(default_factory=dict)
    guarded: dict[int, tuple[object, list[object]]] = dataclasses.field(default_factory=dict)

    def must_convert(self) -> bool:
        """Whether unconverted code went wrong, or may have swallowed an error of tracing."""
        # JAX turns the one about integers into a plain TypeError, which cannot be followed.
        return self.needs_conversion or any(
            _is_hidden(error) or isinstance(error, jax.errors.TracerIntegerConversionError)
            for error in self.errors
        )

    def raise_hidden(self, start: int = 0) -> None:
        """Refuses the first of the errors from `start` on that the user's code has swallowed."""
        for error in filter(_is_hidden, self.errors[start:]):
            if not isinstance(explanation := self.explained(error, in_block=False), CaptureError):
                explanation = CaptureError(f"{_cite(_raiser(error))}\n{_needs_value(None)}")
            raise CaptureError(
                f"{explanation}\nThe code catches this error, which eager execution does not "
                "raise, so the program would take another path."
            ) from error

    def explained(self, error: Exception, *, in_block: bool) -> Exception:
        """`error` as a `CaptureError` if conversion is its cause, else as it is."""
        frame = _raiser(error)
        if isinstance(error, JaxfluidError):
            return error
        if name := self.unbound_name(error):
            problem = f"{name} has no value here, because of {self.unbound[name]}"
        elif isinstance(error, jax.errors.InconclusiveDimensionOperation):
            problem = str(error)
        elif isinstance(error, CONCRETIZATION_ERRORS) or _UNHASHABLE.match(str(error)):
            problem = _needs_value(frame)
        elif in_block and isinstance(error, jax.errors.TracerArrayConversionError):
            problem = (
                "NumPy needs the value of a traced array here. Use jax.numpy, and pass a table "
                "through jnp.asarray before indexing it with a traced number."
            )
        elif in_block:
            problem = (
                f"{type(error).__name__}: {error}\nThis was raised under a traced condition. "
                "Such code is traced whatever the condition's value, so it must work on every "
                "path. In place of a raise or an assert, return a flag."
            )
        else:
            return error
        explanation = CaptureError(f"{_cite(frame)}\n{problem}")
        explanation.__cause__ = error
        return explanation

    def unbound_name(self, error: Exception) -> str | None:
        name = re.search(r"'(\w+)'", str(error)) if isinstance(error, NameError) else None
        return name[1] if name and name[1] in self.unbound else None


active: contextvars.ContextVar[Context | None] = contextvars.ContextVar("capture", default=None)


def current() -> Context:
    # A converted closure can outlive its capture, as the rule of a custom_vjp say.
    return active.get() or Context(None)


def max_loop_steps() -> int | None:
    """The running capture's bound on each data-dependent loop."""
    return current().max_loop_steps


@contextlib.contextmanager
def attempting() -> Iterator[None]:
    """For a trace that may fail and be dropped, whose errors the capture must not remember."""
    token = active.set(Context(current().max_loop_steps))
    try:
        yield
    finally:
        active.reset(token)


def here() -> str:
    """The file and line of the user's code that is running."""
    return _cite(_user_frame(traceback.walk_stack(sys._getframe())))


def file_and_line() -> str:
    """`here`, without the folder and the source, for a message that an export may store."""
    if (found := _user_frame(traceback.walk_stack(sys._getframe()))) is None:
        return "an unknown line"
    file, line = found[0].f_code.co_filename, found[1]
    return _cell(file, line) or f"{Path(file).name}:{line}"


def refusal(problem: str) -> CaptureError:
    current().errors.append(error := CaptureError(f"{here()}\n{problem}"))
    return error


@contextlib.contextmanager
def noting_errors() -> Iterator[None]:
    """Goes inside the user's `try` or `with`, to see the plain errors that conversion causes."""
    try:
        yield
    except (NameError, TypeError, LookupError) as error:
        context = current()
        keys = jax.tree.leaves(error.args) if isinstance(error, KeyError) else []
        is_unknown = _UNKNOWN_VALUE.search(str(error)) or any(map(jax.export.is_symbolic_dim, keys))
        if is_unknown or context.unbound_name(error):
            context.errors.append(error)
        raise


def _is_hidden(error: Exception) -> bool:
    if error.__traceback__ is None:
        return False
    catcher = error.__traceback__.tb_frame
    is_meant = any(map(_TRACING_ERROR.fullmatch, catcher.f_code.co_names))
    return is_user_frame(catcher) and not is_meant


def _raiser(error: Exception) -> _Line | None:
    return _user_frame(reversed(list(traceback.walk_tb(error.__traceback__))))


def _needs_value(found: _Line | None) -> str:
    if found and lacks_source(found[0].f_code):
        return (
            f"{found[0].f_code.co_name} branches on a traced value, but its source cannot be read "
            "or has changed since it was imported. Define it in a file or a notebook cell."
        )
    return (
        "Python needs the value of a traced array here. if, while, for, and, or and not are "
        "converted; assert, match, a comprehension's filter, a list index, a dict key and a shape "
        "are not. Use jnp.where, make the value a static argument, or put @jf.to_static on a "
        "callback."
    )


def _user_frame(frames: Iterable[_Line]) -> _Line | None:
    return next((f for f in frames if is_user_frame(f[0])), None)


def _cite(found: _Line | None) -> str:
    if found is None:
        return "In the captured function:"
    file, line = found[0].f_code.co_filename, found[1]
    return f"{_cell(file, line) or f'{file}:{line}'}: {linecache.getline(file, line).strip()}"


def _cell(file: str, line: int) -> str | None:
    """A place in a notebook as its tracebacks name it, since a cell's file does not exist."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(file)
    return f"{' '.join(name)}, line {line}" if name else None
