"""What one capture keeps while it traces."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple


class Copy(NamedTuple):
    """What is known of a container that was made where paths meet.

    Attributes:
        origins: by id, itself and each container that it may be in eager execution.
        unordered: for a dict whose order depends on the path, where that began.
    """

    origins: dict[int, Any]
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
    loops: list[tuple[Any, set[int]]] = dataclasses.field(default_factory=list)
    copies: dict[int, Copy] = dataclasses.field(default_factory=dict)
    guarded: dict[int, tuple[Any, list[Any]]] = dataclasses.field(default_factory=dict)


_current: contextvars.ContextVar[Context | None] = contextvars.ContextVar("capture", default=None)


def current() -> Context:
    # A converted closure can outlive its capture, as the rule of a custom_vjp say.
    return _current.get() or Context(None)


def is_capturing() -> bool:
    return _current.get() is not None


@contextlib.contextmanager
def entered(context: Context) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
