"""The learning-rate schedule as part of an optimizer's state.

The state holds the schedule as a spec: plain data, which a checkpoint can hold and jit can hash.
A spec is `(kind, ((argument, value), ...))`. A nested schedule is `("schedule", spec)`, and a
Python function is `("function", token)`.
"""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeGuard

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from optax import OptState

from jaxfluid._repr import brief, is_readable
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidError
from jaxfluid.optimizer._checks import check_arguments
from jaxfluid.optimizer._schedule import (
    KINDS,
    Constant,
    LearningRate,
    PerEpoch,
    Plateau,
    Schedule,
    StepFunction,
    as_schedule,
)

Spec = tuple[str, tuple[tuple[str, object], ...]]

# Functions that came through `with_schedule`, which no optimizer holds, by their tokens.
_functions: dict[str, StepFunction] = {}


class PlateauState(NamedTuple):
    """The scalars that a plateau schedule remembers; `total` and `seen` are for `per_epoch`."""

    best: jax.Array
    bad_count: jax.Array
    cooldown: jax.Array
    total: jax.Array
    seen: jax.Array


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
    def create(
        cls, learning_rate: LearningRate, position: int = 0, *, own: bool = False
    ) -> "ScheduleState":
        """The state of a rate or schedule after `position` steps.

        `own` says that the optimizer holds this schedule, and so any function in it.
        """
        check_arguments("with_schedule", {"position": position})
        schedule = as_schedule(learning_rate)
        schedule._check_counts_steps()
        count = jnp.asarray(position, jnp.int32)
        spec = None if isinstance(schedule, Constant) else to_spec(schedule, remember=not own)
        if plateau := _plateau_of(schedule)[0]:
            return cls(
                count, Constant(plateau.learning_rate)(0), _start_plateau(plateau.mode), spec
            )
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


def _number(leaf: jax.Array) -> str:
    """A scalar's value if it can be read, and otherwise what the leaf is."""
    if is_readable(leaf) and leaf.shape == ():
        return f"{leaf.item():.6g}" if leaf.dtype.kind == "f" else str(leaf.item())
    return brief(leaf)


def report_metric(opt_state: OptState, value: ArrayLike) -> OptState:
    """Show a plateau schedule a scalar metric, such as a validation loss, between steps.

    It is Paddle's `scheduler.step(metric)`. Other schedules are left as they are.
    """
    return map_schedules(lambda state: _observe(state, value, whole_period=True), opt_state)


def next_rate(state: ScheduleState, own: Schedule) -> jax.Array:
    """The rate of this step. A function is asked again, since it may not be the one that was."""
    if state.spec is None or not has_function(state.spec):
        return state.rate
    return from_spec(state.spec, own)._rate_now(state.count, state.rate).astype(state.rate.dtype)


def advance(state: ScheduleState, own: Schedule, value: ArrayLike | None) -> ScheduleState:
    """The state one step later. `own` is the optimizer's schedule, `value` a plateau's metric."""
    state = state.replace(count=state.count + 1)
    if state.plateau is not None:
        return state if value is None else _observe(state, value, whole_period=False)
    if state.spec is None:
        return state
    rate = from_spec(state.spec, own)._rate_after(state.count, state.rate)
    return state.replace(rate=rate.astype(state.rate.dtype))


def is_schedule(node: object) -> TypeGuard[ScheduleState]:
    return isinstance(node, ScheduleState)


def schedules_in(tree: OptState) -> list[ScheduleState]:
    """Every `ScheduleState` in a state, which may chain several optimizers."""
    return list(filter(is_schedule, jax.tree.leaves(tree, is_leaf=is_schedule)))


def only_schedule(opt_state: OptState) -> ScheduleState:
    found = schedules_in(opt_state)
    if len(found) != 1:
        advice = "Pass one of them." if found else "A stock optax state does not hold its schedule."
        raise ArgumentError(
            f"Expected the state of one optimizer of jf.optimizer, but this "
            f"{type(opt_state).__name__} holds {len(found)}. {advice}"
        )
    return found[0]


def map_schedules(function: Callable[[ScheduleState], ScheduleState], tree: OptState) -> OptState:
    return jax.tree.map(
        lambda node: function(node) if is_schedule(node) else node, tree, is_leaf=is_schedule
    )


def _plateau_of(schedule: Schedule) -> tuple[Any, int]:
    """The plateau schedule that `schedule` is, or None, and how many metrics it averages."""
    period = 1
    if isinstance(schedule, PerEpoch):
        period, schedule = schedule.steps, schedule.schedule
    return (schedule if isinstance(schedule, Plateau) else None), period


def _start_plateau(mode: str) -> PlateauState:
    best = jnp.asarray(jnp.inf if mode == "min" else -jnp.inf, jnp.result_type(float))
    bad_count, cooldown, seen = (jnp.zeros((), jnp.int32) for _ in range(3))
    return PlateauState(best, bad_count, cooldown, jnp.zeros_like(best), seen)


def _observe(state: ScheduleState, value: ArrayLike, whole_period: bool) -> ScheduleState:
    """`state` after one more metric, if it follows one. The mean of each period is judged."""
    if (memory := state.plateau) is None:
        return state
    plateau, period = _plateau_of(state.schedule)
    total = memory.total + jnp.asarray(value, memory.total.dtype).reshape(())
    seen = memory.seen + 1
    waiting = state.rate, memory._replace(total=total, seen=seen)
    judged = _judge(plateau, state.rate, memory, total / seen)
    waits = seen < (1 if whole_period else period)
    rate, memory = jax.tree.map(lambda a, b: jnp.where(waits, a, b), waiting, judged)
    return state.replace(rate=rate, plateau=memory)


def _judge(
    plateau: Any, rate: jax.Array, state: PlateauState, value: jax.Array
) -> tuple[jax.Array, PlateauState]:
    factor, smallest_change = plateau._cut()
    sign = 1 if plateau.mode == "min" else -1
    margin = plateau.threshold * (jnp.abs(state.best) if plateau.threshold_mode == "rel" else 1)
    improved = jnp.where(
        jnp.isinf(state.best), jnp.isfinite(value), sign * value < sign * state.best - margin
    )
    cooling = state.cooldown > 0  # during which metrics are ignored entirely
    bad_count = jnp.where(cooling, state.bad_count, jnp.where(improved, 0, state.bad_count + 1))
    exhausted = bad_count > plateau.patience
    lower = jnp.maximum(rate * factor, plateau.min_lr)
    return jnp.where(exhausted & (rate - lower > smallest_change), lower, rate), PlateauState(
        jnp.where(improved & ~cooling, value, state.best),
        jnp.where(exhausted, 0, bad_count),
        jnp.where(exhausted, int(plateau.cooldown), jnp.maximum(state.cooldown - 1, 0)),
        jnp.zeros_like(state.total),
        jnp.zeros_like(state.seen),
    )


def to_spec(schedule: Schedule, *, remember: bool = False) -> Spec:
    """With `remember`, this process can find the schedule's functions from the spec alone."""

    def encode(value: object) -> object:
        if isinstance(value, Schedule) and value.kind:
            return "schedule", to_spec(value, remember=remember)
        return ("function", _token(value) if remember else None) if callable(value) else value

    return schedule.kind, tuple((name, encode(v)) for name, v in schedule.arguments().items())


def _token(function: StepFunction) -> str:
    token = next((t for t, known in _functions.items() if known is function), uuid.uuid4().hex)
    _functions[token] = function
    return token


def from_spec(spec: Spec, own: object = None, *, stand_in: object = None) -> Schedule:
    """The schedule of `spec`. Its functions come from `own`, the optimizer's, if that is alike.

    A function that cannot be found is an error, unless there is a `stand_in` for it.
    """
    kind, arguments = spec
    if kind not in KINDS:
        raise FormatError(f"The state has the unknown schedule {kind!r}. Upgrade jaxfluid.")

    def decode(name: str, value: Any) -> object:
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


def has_function(spec: object) -> bool:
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

    def __call__(self, step: ArrayLike) -> NoReturn:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "<function>"
