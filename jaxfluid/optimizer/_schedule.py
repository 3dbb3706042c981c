"""The base class of schedules, and those that wrap a number, a function or another schedule."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid._repr import brief, field_keywords
from jaxfluid.errors import ArgumentError
from jaxfluid.optimizer._checks import check_arguments, plain

# By the name under which a state stores them, such as "lr.NoamDecay".
KINDS: dict[str, type["Schedule"]] = {}


def compatibility(*, default: Any, kw_only: bool) -> Any:
    """A field that Paddle's signature has but that changes nothing here."""
    return dataclasses.field(default=default, kw_only=kw_only, repr=False, compare=False)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, compatibility))
class Schedule:
    """An immutable optax schedule: `schedule(n)` is the rate of optimizer step n, from 0.

    `n` is an integer, or an array of them, whose shape the rates have. A subclass declares its
    arguments as fields and defines `rate`.

    Attributes:
        kind: the name under which a state stores it, such as "lr.NoamDecay".
        counts_epochs: whether an optimizer needs it as `schedule.per_epoch(steps)`.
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

    def _following(self, step: jax.Array, previous: jax.Array) -> jax.Array:
        """`self(step)`, given the rate of the step before."""
        return self(step)

    def _again(self, step: jax.Array, stored: jax.Array) -> jax.Array:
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

    lr_lambda: Callable[[Any], Any]

    def rate(self, n: jax.Array) -> ArrayLike:
        return call_user_function(self.lr_lambda, n, as_float=False)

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


LearningRate = float | Schedule | Callable[[Any], Any]


def as_schedule(learning_rate: Any) -> Schedule:
    if isinstance(learning_rate, Schedule) and learning_rate.kind:
        return learning_rate
    if isinstance(learning_rate, type):
        raise ArgumentError(f"learning_rate is a class. Call it: {learning_rate.__name__}(...).")
    return Custom(learning_rate) if callable(learning_rate) else Constant(learning_rate)


def call_user_function(
    function: Callable[[Any], Any], n: jax.Array, as_float: bool = True
) -> jax.Array:
    """`function(n)`, traced if it can be, and otherwise run on the host with a Python int.

    Functions written for Paddle often use `if` or `math`. They are traced `as_float`, since
    `10 ** -n` is not a fraction in JAX's integers.
    """
    dtype = jnp.result_type(float)

    def on_host(step: Any) -> Any:
        return dtype.type(function(step.item()))

    def one(step: jax.Array) -> jax.Array:
        try:
            return jnp.asarray(function(step.astype(dtype) if as_float else step), dtype)
        except (TypeError, IndexError):
            result = jax.ShapeDtypeStruct((), dtype)
            return jax.pure_callback(on_host, result, step, vmap_method="sequential")

    return jnp.vectorize(one)(n)
