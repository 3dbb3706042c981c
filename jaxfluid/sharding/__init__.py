"""Where arrays live when there are several devices: the setting `mesh=`, and sharded tables."""

from jaxfluid.sharding._layout import Layout, MeshLike, as_layout, join_batch, place_batch
from jaxfluid.sharding._rows import (
    AXIS,
    RowSharded,
    block_on_cpu_devices,
    by_row,
    constrain_sharding,
    is_row_sharded,
    mesh_of,
    pad_like,
    pad_rows,
    padded_height,
    shard_rows,
    share_batch,
    unpad,
)

__all__ = ["Layout", "RowSharded"]
