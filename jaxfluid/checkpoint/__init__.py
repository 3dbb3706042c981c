"""Checkpoints of any pytree that survive crashes and never load wrong values."""

from jaxfluid.checkpoint._load import (
    can_load,
    holds_checkpoints,
    is_checkpoint,
    load,
    load_with_attachment,
    read_metadata,
    verify,
)
from jaxfluid.checkpoint._manager import CheckpointEntry, CheckpointManager
from jaxfluid.checkpoint._save import save

__all__ = [
    "CheckpointEntry",
    "CheckpointManager",
    "can_load",
    "holds_checkpoints",
    "is_checkpoint",
    "load",
    "load_with_attachment",
    "read_metadata",
    "save",
    "verify",
]
