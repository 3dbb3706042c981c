"""Compiled programs and training steps."""

from jaxfluid.jit._minimize import TrainStep, minimize
from jaxfluid.jit._program import PartialProgram, declarative, to_static
from jaxfluid.jit._state import TrainState

__all__ = ["PartialProgram", "TrainState", "TrainStep", "declarative", "minimize", "to_static"]
