"""Several processes on `jax.distributed`: joining them, starting them, and ending them together."""

from jaxfluid.distributed._coordination import Vote, gather, is_first, process_count, together
from jaxfluid.distributed._join import initialize
from jaxfluid.distributed._launch import deferred_signals, launch, pass_on

__all__ = ["initialize", "is_first", "launch"]
