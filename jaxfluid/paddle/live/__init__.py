"""Live Paddle layers and optimizers. Only the calls that are handed one import Paddle.

`_layer` is the model, which has `_trace` make a graph for each kind of call. `_snapshot` leaves the
user's layer as it was, and `_paddle` has every private name of Paddle that is used.
`_optimizer` and `_scheduler` read an optimizer part-way through a run.
"""

from jaxfluid.paddle.live._layer import TracedLayer, from_layer
from jaxfluid.paddle.live._optimizer import from_optimizer
from jaxfluid.paddle.live._state import update_layer
