"""The staged `Trainer`, the data that it reads and the metrics that it reports."""

from jaxfluid.data import Dataset, Field, Fields
from jaxfluid.trainer._exports import Inference
from jaxfluid.trainer._folders import metadata_of, numbered_in
from jaxfluid.trainer._history import open_outputs
from jaxfluid.trainer._metrics import AucCounts, auc
from jaxfluid.trainer._reading import split_template
from jaxfluid.trainer._saves import began_afresh, save_order
from jaxfluid.trainer._shares import shared_layout
from jaxfluid.trainer._stages import Context
from jaxfluid.trainer._trainer import Trainer

__all__ = ["Context", "Dataset", "Field", "Fields", "Inference", "Trainer", "auc"]
