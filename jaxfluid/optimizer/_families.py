"""Schedules that Fluid and Paddle 2+ both have, short of how each counts its steps."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.optimizer import _formulas
from jaxfluid.optimizer._schedule import Schedule, as_schedule


class Piecewise(Schedule):
    """`values[i]`, where i counts the boundaries that n has reached."""

    boundaries: Sequence[int]
    values: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.values) <= len(self.boundaries):
            raise ArgumentError(
                f"PiecewiseDecay: {len(self.boundaries)} boundaries need "
                f"{len(self.boundaries) + 1} values, got {len(self.values)}."
            )

    def rate(self, n: jax.Array) -> ArrayLike:
        return _formulas.piecewise(n, self.boundaries, self.values)


class Warmup(Schedule):
    """A line from `start_lr` to `end_lr` over `warmup_steps`, then `learning_rate`."""

    learning_rate: float | Schedule
    warmup_steps: int
    start_lr: float
    end_lr: float

    def _unchecked(self) -> tuple[str, ...]:
        return ("learning_rate",) if callable(self.learning_rate) else ()

    def _later_step(self, n: jax.Array) -> jax.Array:
        """The step that a schedule given as `learning_rate` has reached."""
        raise NotImplementedError

    def rate(self, n: jax.Array) -> ArrayLike:
        warming = _formulas.line(n / self.warmup_steps, self.start_lr, self.end_lr)
        later = as_schedule(self.learning_rate)(self._later_step(n))
        return jnp.where(n < self.warmup_steps, warming, later)
