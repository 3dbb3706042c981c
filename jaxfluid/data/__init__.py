"""Datasets and batching. `tables` reads the files that people save or type."""

from jaxfluid.data._dataset import Dataset, list_files
from jaxfluid.data._digests import abstract, combined, stable_repr, tree_digest
from jaxfluid.data._fields import Field, Fields
from jaxfluid.data._kinds import as_batches_beside, make_loader
from jaxfluid.data._loader import Batch, Data, Loader, Position, Seen
