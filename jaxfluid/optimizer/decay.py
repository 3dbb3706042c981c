"""Fluid's (Paddle 1.x) learning-rate decays.

Optimizer step k, from 0, uses the formula at `n = begin + k * step`. `q` is `n / decay_steps`,
rounded down if `staircase`. A decay that counts epochs must be told their length before an
optimizer takes it. Fluid's `dtype` argument is accepted and changes nothing.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.optimizer._schedule import (
    Piecewise,
    Plateau,
    Schedule,
    StepFunction,
    Warmup,
    call_at,
    cosine,
    ignored_field,
    noam,
    passed,
    polynomial,
    power,
)

__all__ = [
    "CosineDecay",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LambdaDecay",
    "LinearLrWarmup",
    "MultiStepDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceLROnPlateau",
    "StepDecay",
]


class _Counted(Schedule):
    dtype: str = ignored_field(default="float32", kw_only=True)

    def _counter(self: Any, step: jax.Array) -> jax.Array:
        return self.begin + step * self.step


class PiecewiseDecay(Piecewise, _Counted):
    """`values[i]`, where i counts the `boundaries` that n has reached."""

    begin: int = 0
    step: int = 1


class _RateDecay(_Counted):
    learning_rate: float
    decay_steps: int
    decay_rate: float
    staircase: bool = False
    begin: int = 0
    step: int = 1

    def _q(self, n: jax.Array) -> jax.Array:
        return n // self.decay_steps if self.staircase else n / self.decay_steps


class NaturalExpDecay(_RateDecay):
    """`learning_rate * exp(-decay_rate * q)`."""

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate * jnp.exp(-self.decay_rate * self._q(n))


class ExponentialDecay(_RateDecay):
    """`learning_rate * decay_rate ** q`."""

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate * power(self.decay_rate, self._q(n))


class InverseTimeDecay(_RateDecay):
    """`learning_rate / (1 + decay_rate * q)`."""

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate / (1 + self.decay_rate * self._q(n))


class PolynomialDecay(_Counted):
    """`end + (learning_rate - end) * (1 - n / decay_steps) ** power`, then `end`.

    `end` is `end_learning_rate`. With `cycle`, `decay_steps` grows to its next multiple whenever n
    passes it.
    """

    learning_rate: float
    decay_steps: int
    end_learning_rate: float = 1e-4
    power: float = 1.0
    cycle: bool = False
    begin: int = 0
    step: int = 1

    def rate(self, n: jax.Array) -> ArrayLike:
        return polynomial(
            n, self.learning_rate, self.end_learning_rate, self.decay_steps, self.power, self.cycle
        )


class CosineDecay(_Counted):
    """`learning_rate * (1 + cos(pi * (n // step_each_epoch) / epochs)) / 2`; it rises again."""

    learning_rate: float
    step_each_epoch: int
    epochs: int
    begin: int = 0
    step: int = 1

    def rate(self, n: jax.Array) -> ArrayLike:
        return cosine(n // self.step_each_epoch / self.epochs, self.learning_rate, 0)


class NoamDecay(Schedule):
    """`learning_rate * min(n ** -0.5, n * warmup_steps ** -1.5) / sqrt(d_model)`."""

    d_model: int
    warmup_steps: int
    begin: int = 1
    step: int = 1
    dtype: str = ignored_field(default="float32", kw_only=False)
    learning_rate: float = 1.0

    _counter = _Counted._counter

    def rate(self, n: jax.Array) -> ArrayLike:
        return noam(n, self.d_model, self.warmup_steps, self.learning_rate)


class LinearLrWarmup(Warmup, _Counted):
    """`start_lr + (end_lr - start_lr) * n / warmup_steps` in the warm-up, then `learning_rate`.

    That may be a schedule, which advances during the warm-up too.
    """

    begin: int = 1
    step: int = 1

    def _later_step(self, n: jax.Array) -> jax.Array:
        return (n - self.begin) // self.step


class _EpochDecay(Schedule):
    counts_epochs: ClassVar[bool] = True
    learning_rate: float


class StepDecay(_EpochDecay):
    """`learning_rate * decay_rate ** (epoch // step_size)`. Give it `.per_epoch(steps)`."""

    step_size: int
    decay_rate: float = 0.1

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate * power(self.decay_rate, n // self.step_size)


class MultiStepDecay(_EpochDecay):
    """`learning_rate * decay_rate ** i`, after i of `milestones`. Give it `.per_epoch(steps)`."""

    milestones: Sequence[int]
    decay_rate: float = 0.1

    def rate(self, n: jax.Array) -> ArrayLike:
        cuts = passed(n, self.milestones)
        return self.learning_rate * power(self.decay_rate, cuts)


class LambdaDecay(_EpochDecay):
    """`learning_rate * lr_lambda(epoch)`. Give it `.per_epoch(steps)`.

    A checkpoint cannot hold the function: to resume, give the optimizer this schedule again.
    """

    lr_lambda: StepFunction

    def rate(self, n: jax.Array) -> ArrayLike:
        return self.learning_rate * call_at(self.lr_lambda, n)


class ReduceLROnPlateau(Plateau):
    """Times `decay_rate` once the metric has failed to improve more than `patience` times."""

    learning_rate: float
    mode: str = "min"
    decay_rate: float = 0.1
    patience: int = 10
    verbose: bool = ignored_field(default=False, kw_only=False)
    threshold: float = 1e-4
    threshold_mode: str = "rel"
    cooldown: int = 0
    min_lr: float = 0
    eps: float = 1e-8
    dtype: str = ignored_field(default="float32", kw_only=True)

    def _cut(self) -> tuple[float, float]:
        return self.decay_rate, self.eps
