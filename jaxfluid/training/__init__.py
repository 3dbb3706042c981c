"""The training step, and the state that it changes."""

from jaxfluid.training._loss import Loss
from jaxfluid.training._minimize import TrainStep, minimize
from jaxfluid.training._state import TrainState

__all__ = ["TrainState", "TrainStep", "minimize"]
