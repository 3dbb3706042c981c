"""Checkpoints of any pytree that survive crashes and never load wrong values."""

from jaxfluid.checkpoint._entries import CheckpointEntry
from jaxfluid.checkpoint._folders import is_checkpoint
from jaxfluid.checkpoint._load import load, read_metadata, read_shapes, verify
from jaxfluid.checkpoint._manager import CheckpointManager
from jaxfluid.checkpoint._save import save

__all__ = [
    "CheckpointEntry",
    "CheckpointManager",
    "is_checkpoint",
    "load",
    "read_metadata",
    "read_shapes",
    "save",
    "verify",
]
