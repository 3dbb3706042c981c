"""A schedule as plain data, which a checkpoint can hold and jit can hash.

A spec is `(kind, ((argument, value), ...))`. A nested schedule is `("schedule", spec)`, and a
Python function is `("function", token)`.
"""

import uuid
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid._repr import brief, is_readable
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidError
from jaxfluid.optimizer import decay, lr  # noqa: F401 (they fill KINDS)
from jaxfluid.optimizer._checks import check_arguments
from jaxfluid.optimizer._schedule import (
    KINDS,
    Constant,
    PlateauState,
    Schedule,
    as_schedule,
    observe,
    plateau_of,
    start_plateau,
)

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


class ScheduleState(flax.struct.PyTreeNode):
    """A schedule and its position.

    Attributes:
        count: the steps taken, an int32 scalar.
        rate: the rate of the next step, a scalar.
        plateau: what a plateau schedule remembers, else None.
        spec: the kind and arguments; None for a constant, so that changing one compiles nothing.
    """

    count: jax.Array
    rate: jax.Array
    plateau: PlateauState | None
    spec: Spec | None = flax.struct.field(pytree_node=False)

    @classmethod
    def create(cls, learning_rate: Any, position: int = 0, *, own: bool = False) -> "ScheduleState":
        """The state of a rate or schedule after `position` steps.

        `own` says that the optimizer holds this schedule, and so any function in it.
        """
        check_arguments("with_schedule", {"position": position})
        schedule = as_schedule(learning_rate)
        schedule._check_counts_steps()
        count = jnp.asarray(position, jnp.int32)
        spec = None if isinstance(schedule, Constant) else to_spec(schedule, remember=not own)
        if plateau := plateau_of(schedule)[0]:
            return cls(count, Constant(plateau.learning_rate)(0), start_plateau(plateau), spec)
        return cls(count, schedule(count), None, spec)

    @property
    def schedule(self) -> Schedule:
        """The schedule, rebuilt from the state."""
        return Constant(float(self.rate)) if self.spec is None else from_spec(self.spec)

    def __repr__(self) -> str:
        numbers = {"count": self.count, "rate": self.rate}
        if isinstance(self.plateau, PlateauState):
            numbers |= {"best": self.plateau.best, "bad_count": self.plateau.bad_count}
        parts = ["constant" if self.spec is None else describe(self.spec)]
        parts += [f"{name}={_number(value)}" for name, value in numbers.items()]
        return f"ScheduleState({', '.join(parts)})"


def next_rate(state: ScheduleState, own: Schedule) -> jax.Array:
    """The rate of this step. A function is asked again, since it may not be the one that was."""
    if state.spec is None or not has_function(state.spec):
        return state.rate
    return from_spec(state.spec, own)._again(state.count, state.rate).astype(state.rate.dtype)


def advance(state: ScheduleState, own: Schedule, value: ArrayLike | None) -> ScheduleState:
    """The state one step later. `own` is the optimizer's schedule, `value` a plateau's metric."""
    state = state.replace(count=state.count + 1)
    if state.plateau is not None:
        return state if value is None else _observe(state, value, whole_period=False)
    if state.spec is None:
        return state
    rate = from_spec(state.spec, own)._following(state.count, state.rate)
    return state.replace(rate=rate.astype(state.rate.dtype))


def current_lr(opt_state: Any) -> jax.Array:
    """The rate of the next step, a scalar, from an optimizer's or a schedule's state alone."""
    return jnp.array(only_schedule(opt_state).rate)  # a copy, since a step donates the state


def report_metric(opt_state: Any, value: ArrayLike) -> Any:
    """Show a plateau schedule a scalar metric, such as a validation loss, between steps.

    It is Paddle's `scheduler.step(metric)`. Other schedules are left as they are.
    """
    return map_schedules(
        lambda state: state if state.plateau is None else _observe(state, value, whole_period=True),
        opt_state,
    )


def schedules_in(tree: Any) -> list[ScheduleState]:
    """Every `ScheduleState` in a state, which may chain several optimizers."""
    return list(filter(is_schedule, jax.tree.leaves(tree, is_leaf=is_schedule)))


def _observe(state: Any, value: ArrayLike, whole_period: bool) -> ScheduleState:
    plateau, period = plateau_of(state.schedule)
    period = 1 if whole_period else period
    rate, memory = observe(plateau, state.rate, state.plateau, value, period)
    return state.replace(rate=rate, plateau=memory)


def only_schedule(opt_state: Any) -> ScheduleState:
    found = schedules_in(opt_state)
    if len(found) != 1:
        advice = "Pass one of them." if found else "A stock optax state does not hold its schedule."
        raise ArgumentError(
            f"Expected the state of one optimizer of jf.optimizer, but this "
            f"{type(opt_state).__name__} holds {len(found)}. {advice}"
        )
    return found[0]


def map_schedules(function: Callable[[ScheduleState], ScheduleState], tree: Any) -> Any:
    return jax.tree.map(
        lambda node: function(node) if is_schedule(node) else node, tree, is_leaf=is_schedule
    )


def _number(leaf: Any) -> str:
    """A scalar's value if it can be read, and otherwise what the leaf is."""
    if is_readable(leaf) and leaf.shape == ():
        return f"{leaf.item():.6g}" if leaf.dtype.kind == "f" else str(leaf.item())
    return brief(leaf)


def is_schedule(node: Any) -> bool:
    return isinstance(node, ScheduleState)
