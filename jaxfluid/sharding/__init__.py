"""Where arrays live when there are several devices: the setting `mesh=`, and sharded tables."""

from jaxfluid.sharding._batch import join_batch, place_batch
from jaxfluid.sharding._layout import Layout, MeshLike
from jaxfluid.sharding._rows import RowSharded, is_row_sharded, unpad

__all__ = [
    "Layout",
    "MeshLike",
    "RowSharded",
    "is_row_sharded",
    "join_batch",
    "place_batch",
    "unpad",
]
