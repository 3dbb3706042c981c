"""Paddle's files, read and written without Paddle."""

from jaxfluid.paddle._decays import load_decays
from jaxfluid.paddle._folder import holds_weights, uncombined_weight_to_state_dict
from jaxfluid.paddle._inference import import_program
from jaxfluid.paddle._load import Loaded, load, read
from jaxfluid.paddle._optimizer_state import load_optimizer
from jaxfluid.paddle._save import save, save_params
from jaxfluid.paddle.program import ImportedLayer, OpContext, register_op, supported_ops

__all__ = [
    "ImportedLayer",
    "Loaded",
    "OpContext",
    "holds_weights",
    "import_program",
    "load",
    "load_decays",
    "load_optimizer",
    "read",
    "register_op",
    "save",
    "save_params",
    "supported_ops",
    "uncombined_weight_to_state_dict",
]
