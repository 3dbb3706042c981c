"""Files of weights and optimizer state, read and written without Paddle, and fitted to a model.

`_load` and `_save` are the way in and out. Paddle's own formats are in `_tensor`, `_folder` and
`_pickle`, and `_registry` lists the others: a new format goes there. `_index` and `_distributed`
read weights that lie in several such files.
"""

from jaxfluid.paddle.formats._folder import holds_weights, uncombined_weight_to_state_dict
from jaxfluid.paddle.formats._load import (
    bare_program,
    find_program,
    load,
    read,
    read_for_program,
)
from jaxfluid.paddle.formats._loaded import Loaded
from jaxfluid.paddle.formats._optimizer_state import load_decays, load_optimizer, state_from_slots
from jaxfluid.paddle.formats._registry import FILE_FORMATS
from jaxfluid.paddle.formats._save import renamed, save, save_params
from jaxfluid.paddle.formats._state_dict import as_slot, from_state_dict, weights_in
from jaxfluid.paddle.formats._tensor import check_fit, read_info
