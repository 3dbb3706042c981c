"""The learning-rate schedules of Paddle 2 and later.

Optimizer step k, from 0, uses the formula at `n = last_epoch + 1 + k`. Where Paddle code calls
`scheduler.step()` once an epoch, use `.per_epoch(steps)`. `verbose` changes nothing.
"""

import dataclasses
from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.optimizer._checks import check_choice
from jaxfluid.optimizer._schedule import (
    Piecewise,
    Plateau,
    Schedule,
    StepFunction,
    Warmup,
    call_at,
    cosine,
    ignored_field,
    line,
    noam,
    passed,
    piecewise,
    polynomial,
    power,
)

__all__ = [
    "CosineAnnealingDecay",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LambdaDecay",
    "LinearLR",
    "LinearWarmup",
    "MultiStepDecay",
    "MultiplicativeDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "OneCycleLR",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceOnPlateau",
    "StepDecay",
]


class _Scheduler(Schedule):
    last_epoch: int = dataclasses.field(default=-1, kw_only=True)
    verbose: bool = ignored_field(default=False, kw_only=True)

    def _counter(self, step: jax.Array) -> jax.Array:
        return step + (self.last_epoch + 1)


class PiecewiseDecay(Piecewise, _Scheduler):
    """`values[i]`, where i counts the `boundaries` that n has reached."""


class PolynomialDecay(_Scheduler):
    """`end_lr + (learning_rate - end_lr) * (1 - n / decay_steps) ** power`, then `end_lr`.

    With `cycle`, `decay_steps` grows to its next multiple whenever n passes it.
    """

    learning_rate: float
    decay_steps: int
    end_lr: float = 1e-4
    power: float = 1.0
    cycle: bool = False

    def rate(self, n: jax.Array) -> ArrayLike:
        return polynomial(
            n, self.learning_rate, self.end_lr, self.decay_steps, self.power, self.cycle
        )


class NoamDecay(_Scheduler):
    """`learning_rate * min(n ** -0.5, n * warmup_steps ** -1.5) / sqrt(d_model)`; 0 at first."""

    d_model: int
    warmup_steps: int
    learning_rate: float = 1.0

    def rate(self, n: jax.Array) -> ArrayLike:
        return noam(n, self.d_model, self.warmup_steps, self.learning_rate)


class _GammaDecay(_Scheduler):
    learning_rate: float
    gamma: float


class NaturalExpDecay(_GammaDecay):
    """`learning_rate * exp(-gamma * n)`."""

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate * jnp.exp(-self.gamma * n)


class ExponentialDecay(_GammaDecay):
    """`learning_rate * gamma ** n`."""

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate * power(self.gamma, n)


class InverseTimeDecay(_GammaDecay):
    """`learning_rate / (1 + gamma * n)`."""

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate / (1 + self.gamma * n)


class StepDecay(_Scheduler):
    """`learning_rate * gamma ** (n // step_size)`."""

    learning_rate: float
    step_size: int
    gamma: float = 0.1

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate * power(self.gamma, n // self.step_size)


class MultiStepDecay(_Scheduler):
    """`learning_rate * gamma ** i`, where i counts the `milestones` that n has reached."""

    learning_rate: float
    milestones: Sequence[int]
    gamma: float = 0.1

    def rate(self, n: jax.Array) -> ArrayLike:
        cuts = passed(n, self.milestones)
        return self.learning_rate * power(self.gamma, cuts)


class LambdaDecay(_Scheduler):
    """`learning_rate * lr_lambda(n)`.

    A checkpoint cannot hold the function: to resume, give the optimizer this schedule again.
    """

    learning_rate: float
    lr_lambda: StepFunction

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate * call_at(self.lr_lambda, n)


class MultiplicativeDecay(_Scheduler):
    """`learning_rate * lr_lambda(1) * ... * lr_lambda(n)`.

    A checkpoint cannot hold the function: to resume, give the optimizer this schedule again.
    """

    learning_rate: float
    lr_lambda: StepFunction

    def rate(self, n: jax.Array) -> ArrayLike:
        first = jnp.asarray(self.learning_rate, jnp.result_type(float))
        return jnp.vectorize(lambda last: jax.lax.fori_loop(1, last + 1, self._times, first))(n)

    def _rate_after(self, step: jax.Array, previous: jax.Array) -> jax.Array:
        return self._times(self._counter(step), previous)

    def _rate_now(self, step: jax.Array, stored: jax.Array) -> jax.Array:
        return stored  # the product of all the factors so far

    def _times(self, n: jax.Array, rate: jax.Array) -> jax.Array:
        return rate * call_at(self.lr_lambda, n)


class LinearWarmup(Warmup, _Scheduler):
    """`start_lr + (end_lr - start_lr) * n / warmup_steps` in the warm-up, then `learning_rate`.

    That may be a schedule, which starts when the warm-up ends.
    """

    def _later_step(self, n: jax.Array) -> jax.Array:
        return jnp.maximum(n - self.warmup_steps, 0)


class CosineAnnealingDecay(_Scheduler):
    """`eta_min + (learning_rate - eta_min) * (1 + cos(pi * n / T_max)) / 2`; it rises again."""

    learning_rate: float
    T_max: int
    eta_min: float = 0

    def rate(self, n: jax.Array) -> ArrayLike:
        return cosine(n % (2 * self.T_max) / self.T_max, self.learning_rate, self.eta_min)


class CosineAnnealingWarmRestarts(_Scheduler):
    """`eta_min + (learning_rate - eta_min) * (1 + cos(pi * t / T)) / 2`, t steps into a period.

    The periods T are `T_0`, `T_0 * T_mult`, and so on.
    """

    learning_rate: float
    T_0: int
    T_mult: int = 1
    eta_min: float = 0

    def rate(self, n: jax.Array) -> ArrayLike:
        if self.T_mult == 1:
            return cosine(n % self.T_0 / self.T_0, self.learning_rate, self.eta_min)
        starts, periods = [0], [float(self.T_0)]
        while (start := starts[-1] + int(periods[-1])) < 2**31:
            starts.append(start)
            periods.append(periods[-1] * self.T_mult)
        elapsed = n - piecewise(n, starts[1:], starts)
        fraction = elapsed / piecewise(n, starts[1:], periods)
        return cosine(fraction, self.learning_rate, self.eta_min)


class LinearLR(_Scheduler):
    """`learning_rate * (start_factor + (end_factor - start_factor) * min(n / total_steps, 1))`."""

    learning_rate: float
    total_steps: int
    start_factor: float = 1 / 3
    end_factor: float = 1.0

    def rate(self, n: jax.Array) -> ArrayLike:
        fraction = jnp.where(n < self.total_steps, n / self.total_steps, 1)
        return self.learning_rate * line(fraction, self.start_factor, self.end_factor)


class OneCycleLR(_Scheduler):
    """Up to `max_learning_rate` in `phase_pct` of `total_steps`, then down to `end_learning_rate`.

    It starts at `max_learning_rate / divide_factor`, to which `three_phase` first returns. Past
    `total_steps` it stays at the end.
    """

    max_learning_rate: float
    total_steps: int
    divide_factor: float = 25.0
    end_learning_rate: float = 1e-4
    phase_pct: float = 0.3
    anneal_strategy: str = "cos"
    three_phase: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "anneal_strategy", "cos", "linear")
        if self.three_phase and self.phase_pct >= 0.5:
            raise ArgumentError("OneCycleLR: with three_phase, phase_pct must be below 0.5.")

    def rate(self, n: jax.Array) -> ArrayLike:
        low = self.max_learning_rate / self.divide_factor
        peak = self.phase_pct * self.total_steps - 1
        corners = [(0.0, low), (peak, self.max_learning_rate)]
        corners += [(2 * peak, low)] if self.three_phase else []
        corners += [(self.total_steps - 1, self.end_learning_rate)]
        curve = cosine if self.anneal_strategy == "cos" else line
        rate: ArrayLike = self.end_learning_rate
        for (begin, start), (finish, end) in reversed(list(pairwise(corners))):
            if finish > begin:
                rate = jnp.where(
                    n <= finish, curve((n - begin) / (finish - begin), start, end), rate
                )
        return rate


class CyclicLR(_Scheduler):
    """Triangles between the two rates, whose height `mode` or `scale_fn` scales.

    `"triangular2"` halves it each cycle, and `"exp_range"` scales it by `exp_gamma ** n`.
    `scale_fn` gets the cycle's number, from 1, or n if `scale_mode` is `"iterations"`; a checkpoint
    cannot hold it, so to resume give the optimizer this schedule again.
    """

    base_learning_rate: float
    max_learning_rate: float
    step_size_up: int
    step_size_down: int | None = None
    mode: str = "triangular"
    exp_gamma: float = 1.0
    scale_fn: StepFunction | None = None
    scale_mode: str = "cycle"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "mode", "triangular", "triangular2", "exp_range")
        check_choice(self, "scale_mode", "cycle", "iterations")

    def _unchecked(self) -> tuple[str, ...]:
        return ("step_size_down",) if self.step_size_down is None else ()

    def rate(self, n: jax.Array) -> ArrayLike:
        up, down = self.step_size_up, self.step_size_down or self.step_size_up
        cycles, elapsed = jnp.divmod(n, up + down)
        height = jnp.where(elapsed <= up, elapsed / up, (up + down - elapsed) / down)
        if self.scale_fn is not None:
            height *= call_at(self.scale_fn, cycles + 1 if self.scale_mode == "cycle" else n)
        elif self.mode == "triangular2":
            height *= power(0.5, cycles)
        elif self.mode == "exp_range":
            height *= power(self.exp_gamma, n)
        return self.base_learning_rate + (self.max_learning_rate - self.base_learning_rate) * height


class ReduceOnPlateau(Plateau):
    """Times `factor` once the metric has failed to improve more than `patience` times."""

    learning_rate: float
    mode: str = "min"
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    threshold_mode: str = "rel"
    cooldown: int = 0
    min_lr: float = 0
    epsilon: float = 1e-8
    verbose: bool = ignored_field(default=False, kw_only=True)

    def _cut(self) -> tuple[float, float]:
        return self.factor, self.epsilon
