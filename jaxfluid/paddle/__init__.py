"""Paddle's files, read and written without Paddle."""

from jaxfluid.paddle._decays import load_decays
from jaxfluid.paddle._folder import uncombined_weight_to_state_dict
from jaxfluid.paddle._load import Loaded, load, read

__all__ = ["Loaded", "load", "load_decays", "read", "uncombined_weight_to_state_dict"]
