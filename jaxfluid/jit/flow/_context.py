"""What one capture keeps while it traces."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

from jax.extend.core import get_opaque_trace_state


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
