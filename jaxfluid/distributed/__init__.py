"""Several processes on `jax.distributed`: joining them, starting them, and ending them together."""

from jaxfluid.distributed._agree import barrier, gather, together
from jaxfluid.distributed._join import initialize, is_first, process_count
from jaxfluid.distributed._launch import launch

__all__ = [
    "barrier",
    "gather",
    "initialize",
    "is_first",
    "launch",
    "process_count",
    "together",
]
