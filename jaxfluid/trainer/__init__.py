"""The staged `Trainer`, the data that it reads and the metrics that it reports."""

from ._dataset import Dataset
from ._fields import Field, Fields
from ._metrics import AucCounts, auc
from ._trainer import Context, Trainer

__all__ = ["AucCounts", "Context", "Dataset", "Field", "Fields", "Trainer", "auc"]
