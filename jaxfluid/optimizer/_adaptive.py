"""Optimizers that scale each weight's step by the history of its gradients."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxfluid.optimizer._lazy import SparseTransformation
from jaxfluid.optimizer._optimizer import optimizer
from jaxfluid.optimizer._regularizer import WeightDecay
from jaxfluid.optimizer._schedule_state import LearningRate


def Adagrad(
    learning_rate: LearningRate,
    epsilon: float = 1e-6,
    *,
    initial_accumulator_value: float = 0.0,
    weight_decay: WeightDecay = None,
) -> SparseTransformation:
    """`a += g^2; p -= lr * g / (sqrt(a) + epsilon)`."""

    def rule(rate: Any) -> optax.GradientTransformation:
        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            sums = jax.tree.map(lambda g, a: a + g * g, grads, state.sum_of_squares)
            updates = jax.tree.map(lambda g, a: -rate * g / (jnp.sqrt(a) + epsilon), grads, sums)
            return updates, optax.ScaleByRssState(sums)

        return optax.GradientTransformation(
            optax.scale_by_rss(initial_accumulator_value).init, update
        )

    return optimizer(rule, learning_rate, weight_decay)


def Adam(
    learning_rate: LearningRate = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    weight_decay: WeightDecay = None,
) -> SparseTransformation:
    """Adam, with bias correction by the global step."""
    return optimizer(
        lambda rate: optax.adam(rate, beta1, beta2, epsilon), learning_rate, weight_decay
    )
