"""A schedule as plain data, which a checkpoint can hold and jit can hash.

A spec is `(kind, ((argument, value), ...))`. A nested schedule is `("schedule", spec)`, and a
Python function is `("function", token)`.
"""

import uuid
from collections.abc import Callable
from typing import Any

from jaxfluid.errors import ArgumentError, FormatError, JaxfluidError
from jaxfluid.optimizer import decay, lr  # noqa: F401 (they fill KINDS)
from jaxfluid.optimizer._schedule import KINDS, Schedule

Spec = tuple[str, tuple[tuple[str, Any], ...]]

# Functions that came through `with_schedule`, which no optimizer holds.
_functions: dict[str, Callable[..., Any]] = {}


def to_spec(schedule: Schedule, *, remember: bool = False) -> Spec:
    """With `remember`, this process can find the schedule's functions from the spec alone."""

    def encode(value: Any) -> Any:
        if isinstance(value, Schedule) and value.kind:
            return "schedule", to_spec(value, remember=remember)
        return ("function", _token(value) if remember else None) if callable(value) else value

    return schedule.kind, tuple((name, encode(v)) for name, v in schedule.arguments().items())


def from_spec(spec: Spec, own: Any = None, *, stand_in: Any = None) -> Schedule:
    """The schedule of `spec`. Its functions come from `own`, the optimizer's, if that is alike.

    A function that cannot be found is an error, unless there is a `stand_in` for it.
    """
    kind, arguments = spec
    if kind not in KINDS:
        raise FormatError(f"The state has the unknown schedule {kind!r}. Upgrade jaxfluid.")

    def decode(name: str, value: Any) -> Any:
        tag = value[0] if isinstance(value, tuple) and value else None
        counterpart = getattr(own, name) if getattr(own, "kind", None) == kind else stand_in
        if tag == "schedule":
            return from_spec(value[1], counterpart, stand_in=stand_in)
        if tag != "function":
            return value
        if not callable(function := _functions.get(value[1], counterpart)):
            what = "a function of the step" if kind == "Custom" else f"{kind} with a function"
            raise ArgumentError(
                f"This state's schedule is {what}, and only its position could be stored. Make "
                "the optimizer with that schedule again, or use jf.optimizer.with_schedule."
            )
        return function

    return KINDS[kind](**{name: decode(name, value) for name, value in arguments})


def has_function(spec: Any) -> bool:
    """Whether the schedule of `spec` calls a Python function."""
    return isinstance(spec, tuple) and (spec[:1] == ("function",) or any(map(has_function, spec)))


def describe(spec: Spec) -> str:
    """The call that makes the schedule of `spec`, or only its kind if this release cannot."""
    try:
        return repr(from_spec(spec, stand_in=_Unstored()))
    except (JaxfluidError, TypeError):
        return f"{spec[0]}(...)"


class _Unstored:
    """Stands for a function that a state does not hold."""

    def __call__(self, step: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "<function>"


def _token(function: Callable[..., Any]) -> str:
    token = next((token for token, known in _functions.items() if known is function), None)
    token = token or uuid.uuid4().hex
    _functions[token] = function
    return token
