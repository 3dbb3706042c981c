"""The training step, and the state that it changes."""

from jaxfluid.training._loss_fn import explaining_arguments
from jaxfluid.training._minimize import TrainStep, minimize, running
from jaxfluid.training._state import TrainState

__all__ = ["TrainState", "TrainStep", "minimize"]
