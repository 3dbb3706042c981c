"""Checkpoints of any pytree that survive crashes and never load wrong values."""

from jaxfluid.checkpoint._folders import check_replaceable, move
from jaxfluid.checkpoint._load import (
    can_load,
    holds_checkpoints,
    is_checkpoint,
    is_managed,
    load,
    load_deferred,
    load_with_attachment,
    read_checksums,
    read_metadata,
    read_shapes,
    verify,
)
from jaxfluid.checkpoint._manager import CheckpointEntry, CheckpointManager
from jaxfluid.checkpoint._process_group import ProcessGroup
from jaxfluid.checkpoint._save import check_same_kind, copy, save, save_with_attachment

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
