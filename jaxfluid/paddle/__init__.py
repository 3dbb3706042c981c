"""Paddle's files, read and written without Paddle."""

from jaxfluid.paddle._decays import load_decays
from jaxfluid.paddle._folder import holds_weights, uncombined_weight_to_state_dict
from jaxfluid.paddle._load import Loaded, load, read
from jaxfluid.paddle._optimizer_state import load_optimizer
from jaxfluid.paddle._save import save, save_params

__all__ = [
    "Loaded",
    "holds_weights",
    "load",
    "load_decays",
    "load_optimizer",
    "read",
    "save",
    "save_params",
    "uncombined_weight_to_state_dict",
]
