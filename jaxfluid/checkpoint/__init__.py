"""Checkpoints of any pytree that survive crashes and never load wrong values."""

from jaxfluid.checkpoint._entries import CheckpointEntry
from jaxfluid.checkpoint._load import (
    can_load,
    holds_checkpoints,
    is_checkpoint,
    load,
    load_with_attachment,
    read_metadata,
    read_shapes,
    verify,
)
from jaxfluid.checkpoint._manager import CheckpointManager
from jaxfluid.checkpoint._save import check_replaceable, save

__all__ = [
    "CheckpointEntry",
    "CheckpointManager",
    "can_load",
    "check_replaceable",
    "holds_checkpoints",
    "is_checkpoint",
    "load",
    "load_with_attachment",
    "read_metadata",
    "read_shapes",
    "save",
    "verify",
]
