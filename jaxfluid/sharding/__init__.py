"""Where arrays live when there are several devices: the setting `mesh=`, and sharded tables."""

from jaxfluid.sharding._batch import join_batch, place_batch
from jaxfluid.sharding._layout import Layout, MeshLike, as_layout
from jaxfluid.sharding._pace import block_on_cpu_devices
from jaxfluid.sharding._rows import (
    AXIS,
    RowSharded,
    by_row,
    is_row_sharded,
    pad_rows,
    padded_height,
    shard_rows,
    unpad,
)
from jaxfluid.sharding._traced import constrain_sharding, mesh_of, share_batch

__all__ = [
    "Layout",
    "RowSharded",
]
