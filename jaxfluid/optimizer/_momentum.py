"""Optimizers with one step size for all weights."""

import optax

from jaxfluid.optimizer._lazy import SparseTransformation
from jaxfluid.optimizer._optimizer import optimizer
from jaxfluid.optimizer._regularizer import WeightDecay
from jaxfluid.optimizer._schedule_state import LearningRate


def SGD(
    learning_rate: LearningRate = 0.001, *, weight_decay: WeightDecay = None
) -> SparseTransformation:
    """Plain gradient descent: `p -= lr * g`."""
    return optimizer(optax.sgd, learning_rate, weight_decay)
