"""Compiled programs and training steps."""

from jaxfluid.jit._eager import enable_to_static
from jaxfluid.jit._input_spec import InputSpec
from jaxfluid.jit._minimize import TrainStep, minimize
from jaxfluid.jit._program import PartialProgram, declarative, to_static
from jaxfluid.jit._state import TrainState

__all__ = [
    "InputSpec",
    "PartialProgram",
    "TrainState",
    "TrainStep",
    "declarative",
    "enable_to_static",
    "minimize",
    "to_static",
]
