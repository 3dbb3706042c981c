"""Paddle's files, read and written without Paddle."""

from jaxfluid.paddle._folder import uncombined_weight_to_state_dict
from jaxfluid.paddle._load import load
from jaxfluid.paddle._optimizer_state import load_optimizer
from jaxfluid.paddle._save import save, save_params
from jaxfluid.paddle.program import (
    ImportedLayer,
    OpContext,
    ProgramSummary,
    register_op,
    supported_ops,
)

__all__ = [
    "ImportedLayer",
    "OpContext",
    "ProgramSummary",
    "load",
    "load_optimizer",
    "register_op",
    "save",
    "save_params",
    "supported_ops",
    "uncombined_weight_to_state_dict",
]
