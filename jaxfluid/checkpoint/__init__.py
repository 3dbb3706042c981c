"""Checkpoints of any pytree that survive crashes and never load wrong values."""

from jaxfluid.checkpoint._entries import CheckpointEntry
from jaxfluid.checkpoint._folders import (
    can_load,
    check_replaceable,
    check_same_kind,
    holds_checkpoints,
    is_checkpoint,
)
from jaxfluid.checkpoint._load import (
    load,
    load_with_attachment,
    read_metadata,
    read_shapes,
    reading,
    verify,
)
from jaxfluid.checkpoint._manager import CheckpointManager
from jaxfluid.checkpoint._manifest import NAME as MANIFEST_NAME
from jaxfluid.checkpoint._manifest import read as read_manifest
from jaxfluid.checkpoint._save import save, save_with_attachment
from jaxfluid.checkpoint._team import ProcessGroup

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
