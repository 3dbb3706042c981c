"""Paddle's files of weights and optimizer state, read and written without Paddle."""

from jaxfluid.paddle.formats._combined import check_fit, read_info
from jaxfluid.paddle.formats._decays import load_decays
from jaxfluid.paddle.formats._folder import (
    holds_weights,
    refuse_lfs_pointer,
    uncombined_weight_to_state_dict,
)
from jaxfluid.paddle.formats._load import Loaded, find_program, load, read, read_for_program
from jaxfluid.paddle.formats._matching import weights_in
from jaxfluid.paddle.formats._optimizer_state import load_optimizer
from jaxfluid.paddle.formats._safetensors import write
from jaxfluid.paddle.formats._save import renamed, save, save_params
from jaxfluid.paddle.formats._state_dict import from_state_dict
from jaxfluid.paddle.formats._values import host_arrays
