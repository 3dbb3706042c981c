"""What the two plateau schedules share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.optimizer._checks import check_choice
from jaxfluid.optimizer._schedule import PerEpoch, Schedule


class PlateauState(NamedTuple):
    """The scalars that a plateau schedule remembers; `total` and `seen` are for `per_epoch`."""

    best: jax.Array
    bad_count: jax.Array
    cooldown: jax.Array
    total: jax.Array
    seen: jax.Array


class Plateau(Schedule):
    """A rate that depends on a metric, not on the step. Subclasses declare the fields."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "mode", "min", "max")
        check_choice(self, "threshold_mode", "rel", "abs")
        if (factor := self._cut()[0]) >= 1:
            raise ArgumentError(f"{self.kind} must cut by a factor below 1, got {factor}.")

    def rate(self, n: jax.Array) -> ArrayLike:
        raise ArgumentError(
            f"{self.kind} follows a metric, not the step. Give it directly to an optimizer of "
            "jf.optimizer; with stock optax use optax.contrib.reduce_on_plateau."
        )

    def _cut(self) -> tuple[float, float]:
        """The factor of a cut, and the smallest change worth making."""
        raise NotImplementedError


def plateau_of(schedule: Schedule) -> tuple[Any, int]:
    """The plateau schedule that `schedule` is, or None, and how many metrics it averages."""
    inner, steps = (
        (schedule.schedule, schedule.steps) if isinstance(schedule, PerEpoch) else (schedule, 1)
    )
    return (inner if isinstance(inner, Plateau) else None), steps


def start(plateau: Any) -> PlateauState:
    real = jnp.result_type(float)
    return PlateauState(
        jnp.asarray(jnp.inf if plateau.mode == "min" else -jnp.inf, real),
        jnp.zeros((), jnp.int32),
        jnp.zeros((), jnp.int32),
        jnp.zeros((), real),
        jnp.zeros((), jnp.int32),
    )


def observe(
    plateau: Any, rate: jax.Array, state: PlateauState, value: ArrayLike, period: int
) -> tuple[jax.Array, PlateauState]:
    """The rate and state after one more metric; the mean of every `period` of them is judged."""
    total = state.total + jnp.asarray(value, state.total.dtype).reshape(())
    waiting = rate, state._replace(total=total, seen=state.seen + 1)
    judged = _judge(plateau, rate, state, total / (state.seen + 1))
    return jax.tree.map(lambda a, b: jnp.where(state.seen + 1 < period, a, b), waiting, judged)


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
