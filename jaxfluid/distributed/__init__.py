"""Several processes on `jax.distributed`: joining them, starting them, and ending them together."""

from jaxfluid.distributed._agree import Vote, barrier, gather, together
from jaxfluid.distributed._join import initialize, is_first, process_count
from jaxfluid.distributed._launch import launch
from jaxfluid.distributed._signals import deferred_signals, pass_on

__all__ = [
    "initialize",
    "is_first",
    "launch",
]
