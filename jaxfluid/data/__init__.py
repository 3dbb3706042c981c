"""Datasets and batching. `tables` reads the files that people save or type."""

from jaxfluid.data._dataset import Dataset
from jaxfluid.data._digests import (
    abstract,
    combined,
    computation_digest,
    rows_digest,
    tracer_version,
    tree_digest,
    weights_digest,
)
from jaxfluid.data._fields import Field, Fields
