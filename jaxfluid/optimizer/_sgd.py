"""Optimizers with one step size for all weights. See `Optimizer` for the shared keywords."""

from typing import Any, Unpack

import optax

from jaxfluid.optimizer._optimizer import Optimizer, Options, optimizer
from jaxfluid.optimizer._schedule import LearningRate


def SGD(learning_rate: LearningRate = 0.001, **options: Unpack[Options]) -> Optimizer:
    """`p -= lr * g`."""
    return optimizer(SGD, optax.sgd, learning_rate, {}, options)


def Momentum(
    learning_rate: LearningRate = 0.001,
    momentum: float = 0.9,
    *,
    use_nesterov: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """`u = momentum * u + g; p -= lr * u`, or `lr * (g + momentum * u)` with `use_nesterov`."""

    def rule(rate: Any) -> optax.GradientTransformation:
        return optax.sgd(rate, momentum, use_nesterov)

    arguments = {"momentum": momentum, "use_nesterov": use_nesterov}
    return optimizer(Momentum, rule, learning_rate, arguments, options)
