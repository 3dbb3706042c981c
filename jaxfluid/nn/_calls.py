"""What a loss function can ask of the running call: random keys, and a model's state."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxfluid import _compat
from jaxfluid.errors import ArgumentError

_STREAM = 2**31 - 1  # apart from the keys that a model folds out of the call's


@dataclasses.dataclass
class Call:
    """One run of a model. Its `Model` may set `state`, and `adapt` to bind its net's methods."""

    key: jax.Array | None
    trace: object
    draws: int = 0
    state: Any = None
    is_state_out: bool = False  # taken with `get_state`, and not yet given back
    adapt: Callable[[object, Callable[..., Any]], Callable[..., Any]] = lambda _, method: method


_running = contextvars.ContextVar[Call | None]("running", default=None)


@contextlib.contextmanager
def calling(key: jax.Array | None) -> Iterator[None]:
    token = _running.set(Call(key, _compat.current_trace()))
    try:
        yield
    finally:
        _running.reset(token)


def running_call() -> Call:
    return _running.get() or Call(None, None)


def _own_level(what: str) -> Call:
    if (call := _running.get()) is None:
        raise ArgumentError(f"{what} works only in a loss function or a method of a running model.")
    if call.trace is not _compat.current_trace():
        raise ArgumentError(
            f"{what} was called under vmap, a compiled loop or the like. Call it outside that."
        )
    return call


def next_key() -> jax.Array:
    """A fresh random key from that of the running step or call, for a module that takes `key=`.

    Call it outside `jax.vmap`, and split it to give each sample its own.
    """
    if (call := _own_level("next_key")).key is None:
        raise ArgumentError("next_key needs a call with a key. Pass key=jax.random.key(0).")
    call.draws += 1
    return jax.random.fold_in(jax.random.fold_in(call.key, _STREAM), call.draws)


def get_state() -> Any:
    """The `eqx.nn.State` of the running Equinox model, which holds its buffers."""
    if (call := running_call()).state is None:
        raise ArgumentError("get_state works only while an Equinox module that has state runs.")
    call.is_state_out = True
    return call.state


def set_state(state: Any) -> None:
    """Makes the `eqx.nn.State` that the running model has returned its new buffers."""
    get_state()
    call = _own_level("set_state")
    call.state, call.is_state_out = state, False
