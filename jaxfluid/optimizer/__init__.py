"""Paddle's optimizers as optax transforms whose state holds the learning-rate schedule."""

from jaxfluid.optimizer._adaptive import Adagrad, Adam
from jaxfluid.optimizer._lazy import SparseTransformation, lazy
from jaxfluid.optimizer._momentum import SGD
from jaxfluid.optimizer._optimizer import OptimizerState
from jaxfluid.optimizer._regularizer import L1Decay, L2Decay
from jaxfluid.optimizer._schedule_state import ScheduleState, current_lr

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "L1Decay",
    "L2Decay",
    "OptimizerState",
    "ScheduleState",
    "SparseTransformation",
    "current_lr",
    "lazy",
]
