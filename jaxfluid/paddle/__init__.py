"""Paddle's files and programs, which need no Paddle, and its live layers and optimizers."""

from jaxfluid.paddle._inference import import_program
from jaxfluid.paddle._lod import LoDTensor
from jaxfluid.paddle._padded import Padded
from jaxfluid.paddle.formats import (
    from_state_dict,
    load,
    load_optimizer,
    save,
    save_params,
    uncombined_weight_to_state_dict,
)
from jaxfluid.paddle.live import TracedLayer, from_layer, from_optimizer, update_layer
from jaxfluid.paddle.ops import OpContext, register_op, supported_ops
from jaxfluid.paddle.program import ImportedLayer, ProgramSummary

__all__ = [
    "ImportedLayer",
    "LoDTensor",
    "OpContext",
    "Padded",
    "ProgramSummary",
    "TracedLayer",
    "from_layer",
    "from_optimizer",
    "load",
    "load_optimizer",
    "register_op",
    "save",
    "save_params",
    "supported_ops",
    "uncombined_weight_to_state_dict",
    "update_layer",
]
