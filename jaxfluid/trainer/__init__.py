"""The staged `Trainer`, the data that it reads and the metrics that it reports."""

from jaxfluid.data import Dataset, Field, Fields
from jaxfluid.trainer._checkpoints import began_afresh, save_order
from jaxfluid.trainer._history import open_outputs
from jaxfluid.trainer._metrics import AucCounts, auc
from jaxfluid.trainer._outputs import Inference, metadata_of, numbered_in
from jaxfluid.trainer._scores import Metric, accuracy, f1, mean_iou
from jaxfluid.trainer._settings import shared_layout
from jaxfluid.trainer._start import split_template
from jaxfluid.trainer._trainer import Context, Trainer

__all__ = [
    "Context",
    "Dataset",
    "Field",
    "Fields",
    "Inference",
    "Metric",
    "Trainer",
    "accuracy",
    "auc",
    "f1",
    "mean_iou",
]
