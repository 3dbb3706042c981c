"""The staged `Trainer`, the data that it reads and the metrics that it reports."""

from jaxfluid.trainer._dataset import Dataset
from jaxfluid.trainer._exports import Inference
from jaxfluid.trainer._fields import Field, Fields
from jaxfluid.trainer._metrics import AucCounts, auc
from jaxfluid.trainer._stages import Context
from jaxfluid.trainer._trainer import Trainer

__all__ = ["AucCounts", "Context", "Dataset", "Field", "Fields", "Inference", "Trainer", "auc"]
