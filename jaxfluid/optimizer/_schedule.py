"""The base class of schedules, and what those of `lr` and `decay` share.

A schedule is a pure function of the step. `_schedule_state` keeps its position in a state.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid._repr import brief, field_keywords
from jaxfluid.errors import ArgumentError
from jaxfluid.optimizer._checks import check_arguments, check_choice, plain

# By the name under which a state stores them, such as "lr.NoamDecay".
KINDS: dict[str, type["Schedule"]] = {}

# A user's function of the step. It gets a traced scalar or, if it cannot take one, an int.
StepFunction = Callable[[Any], ArrayLike]


def ignored_field(*, default: object, kw_only: bool) -> Any:
    """A field that Paddle's signature has but that changes nothing here."""
    return dataclasses.field(default=default, kw_only=kw_only, repr=False, compare=False)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, ignored_field))
class Schedule:
    """An immutable optax schedule: `schedule(n)` is the rate of optimizer step n, from 0.

    `n` is an integer, or an array of them, whose shape the rates have. The schedules of
    `jf.optimizer.lr` and `jf.optimizer.decay` are subclasses. One of your own declares its
    arguments as fields and defines `rate`.

    Attributes:
        kind: the name under which a state stores it, such as "lr.NoamDecay".
        counts_epochs: whether an optimizer needs it as `schedule.per_epoch(steps)`.

    Example:
        >>> class Halving(jf.optimizer.Schedule):
        ...     start: float
        ...     def rate(self, n):
        ...         return self.start * 0.5**n
        >>> Halving(1.0).per_epoch(2)(jnp.arange(5)).tolist()
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    kind: ClassVar[str] = ""
    counts_epochs: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, repr=False)(cls)
        package, _, module = cls.__module__.rpartition(".")
        cls.kind = ""  # a user's subclass is a Python function like any other
        if package == __package__:
            cls.kind = cls.__name__ if module.startswith("_") else f"{module}.{cls.__name__}"
            KINDS[cls.kind] = cls

    def __post_init__(self) -> None:
        for name, value in self.arguments().items():
            object.__setattr__(self, name, plain(value))
        own = {k: v for k, v in self.arguments().items() if k not in self._unchecked()}
        check_arguments(type(self).__name__, own)

    def __repr__(self) -> str:
        return f"{self.kind or type(self).__name__}({', '.join(field_keywords(self))})"

    def _unchecked(self) -> tuple[str, ...]:
        return ()

    def arguments(self) -> dict[str, Any]:
        """The arguments that determine the schedule."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields if field.compare}

    def __call__(self, step: ArrayLike) -> jax.Array:
        """The rates of the optimizer steps `step`, a scalar or an array, in the same shape."""
        step = jnp.asarray(step)
        rate = jnp.asarray(self.rate(self._counter(step)), jnp.result_type(float))
        return jnp.broadcast_to(rate, step.shape)

    def _counter(self, step: jax.Array) -> jax.Array:
        """The n of the formula at an optimizer step."""
        return step

    def rate(self, n: jax.Array) -> ArrayLike:
        """The formula, for an integer array `n` of any shape; the result broadcasts to that."""
        raise NotImplementedError

    def _rate_after(self, step: jax.Array, previous: jax.Array) -> jax.Array:
        """`self(step)`, given the rate of the step before."""
        return self(step)

    def _rate_now(self, step: jax.Array, stored: jax.Array) -> jax.Array:
        """`self(step)`, given the rate that was stored for that step."""
        return self(step)

    def per_epoch(self, steps: int) -> "PerEpoch":
        """This schedule advancing once every `steps` optimizer steps."""
        return PerEpoch(self, steps)

    def _check_counts_steps(self) -> None:
        """Refuse a schedule of epochs that has not been told how long an epoch is."""
        if self.counts_epochs:
            raise ArgumentError(
                f"{self.kind} counts epochs, but an optimizer counts steps. "
                f"Pass {self.kind}(...).per_epoch(steps_in_an_epoch)."
            )
        for inner in self.arguments().values():
            if isinstance(inner, Schedule):
                inner._check_counts_steps()


class Constant(Schedule):
    """A fixed rate."""

    learning_rate: float

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate

    def __repr__(self) -> str:
        return repr(self.learning_rate)


class Custom(Schedule):
    """Any function of the step, such as an optax schedule."""

    lr_lambda: StepFunction

    def rate(self, n: jax.Array) -> ArrayLike:
        return call_at(self.lr_lambda, n, as_float=False)

    def __repr__(self) -> str:
        return brief(self.lr_lambda)


class PerEpoch(Schedule):
    """`schedule(n // steps)`; made by `schedule.per_epoch(steps)`."""

    schedule: Schedule
    steps: int

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.schedule(n // self.steps)

    def __repr__(self) -> str:
        return f"{brief(self.schedule)}.per_epoch({self.steps})"

    def _check_counts_steps(self) -> None:
        pass


LearningRate = float | Schedule | StepFunction


def as_schedule(learning_rate: LearningRate) -> Schedule:
    if isinstance(learning_rate, Schedule) and learning_rate.kind:
        return learning_rate
    if isinstance(learning_rate, type):
        raise ArgumentError(f"learning_rate is a class. Call it: {learning_rate.__name__}(...).")
    return Custom(learning_rate) if callable(learning_rate) else Constant(learning_rate)


def call_at(function: StepFunction, n: jax.Array, as_float: bool = True) -> jax.Array:
    """`function(n)`, traced if it can be, and otherwise run on the host with a Python int.

    Functions written for Paddle often use `if` or `math`. They are traced `as_float`, since
    `10 ** -n` is not a fraction in JAX's integers.
    """
    dtype = jnp.result_type(float)

    def on_host(step: np.ndarray) -> np.generic:
        return dtype.type(function(step.item()))

    def one(step: jax.Array) -> jax.Array:
        try:
            return jnp.asarray(function(step.astype(dtype) if as_float else step), dtype)
        except (TypeError, IndexError):
            result = jax.ShapeDtypeStruct((), dtype)
            return jax.pure_callback(on_host, result, step, vmap_method="sequential")

    return jnp.vectorize(one)(n)


class Plateau(Schedule):
    """A rate that follows a metric, not the step. Subclasses declare the fields, in their order."""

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


class Piecewise(Schedule):
    """The base of both `PiecewiseDecay` classes, which count their steps differently."""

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
        return piecewise(n, self.boundaries, self.values)


class Warmup(Schedule):
    """The base of both linear warm-ups, which differ in when the later schedule starts."""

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
        warming = line(n / self.warmup_steps, self.start_lr, self.end_lr)
        later = as_schedule(self.learning_rate)(self._later_step(n))
        return jnp.where(n < self.warmup_steps, warming, later)


# The formulas, of an integer array `n` or of the fraction of the way that it has come.


def passed(n: jax.Array, boundaries: Sequence[float]) -> jax.Array:
    """How many of `boundaries` are at most n."""
    return sum((n >= boundary for boundary in boundaries), jnp.zeros(n.shape, jnp.int32))


def piecewise(n: jax.Array, boundaries: Sequence[float], values: Sequence[float]) -> jax.Array:
    return jnp.asarray(values)[passed(n, boundaries)]


def power(base: float, exponent: ArrayLike) -> jax.Array:
    # The logarithm is taken in float64: 0.99999 in float32 is 0.1% off after 100,000 steps.
    return jnp.exp(exponent * math.log(base)) if base else jnp.where(exponent == 0, 1.0, 0.0)


def polynomial(
    n: jax.Array, start: float, end: float, steps: float, exponent: float, cycle: bool
) -> jax.Array:
    span = steps * jnp.maximum(1, -(-n // steps)) if cycle else steps
    return end + (start - end) * (jnp.maximum(span - n, 0) / span) ** exponent


def noam(n: jax.Array, d_model: float, warmup_steps: float, scale: float) -> jax.Array:
    return scale * d_model**-0.5 * jnp.minimum(jnp.maximum(n, 1) ** -0.5, n * warmup_steps**-1.5)


def line(fraction: jax.Array, start: float, end: float) -> jax.Array:
    # Rounding can take a fraction past 1, and so a rate that should end at 0 below it.
    return jnp.clip(start * (1 - fraction) + end * fraction, min(start, end), max(start, end))


def cosine(fraction: jax.Array, start: float, end: float) -> jax.Array:
    # cos(x / 2)^2 is (1 + cos x) / 2, without the cancellation near the end.
    return end + (start - end) * jnp.cos(jnp.pi / 2 * fraction) ** 2
