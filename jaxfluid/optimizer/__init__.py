"""Paddle's optimizers as optax transforms whose state holds the learning-rate schedule."""

from jaxfluid.optimizer import decay, lr  # importing them registers their schedules
from jaxfluid.optimizer._algorithms import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    DecayedAdagrad,
    Ftrl,
    FtrlState,
    Lamb,
    Momentum,
    RMSProp,
)
from jaxfluid.optimizer._average import averaged, averaged_params, has_average
from jaxfluid.optimizer._lazy import SparseTransformation, lazy
from jaxfluid.optimizer._moments import MasterState
from jaxfluid.optimizer._optimizer import Optimizer
from jaxfluid.optimizer._options import (
    ClipGradByGlobalNorm,
    ClipGradByNorm,
    ClipGradByValue,
    L1Decay,
    L2Decay,
)
from jaxfluid.optimizer._schedule import PerEpoch, Schedule
from jaxfluid.optimizer._schedule_state import (
    PlateauState,
    ScheduleState,
    is_schedule,
    map_schedules,
    report_metric,
    schedules_in,
)
from jaxfluid.optimizer._state import OptimizerState, Origin, adopt_state, current_lr, with_schedule
from jaxfluid.optimizer._wrappers import (
    AverageState,
    unwrapped,
    with_injections_of,
    without_average,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "DecayedAdagrad",
    "Ftrl",
    "L1Decay",
    "L2Decay",
    "Lamb",
    "Momentum",
    "Optimizer",
    "OptimizerState",
    "RMSProp",
    "Schedule",
    "adopt_state",
    "averaged",
    "averaged_params",
    "current_lr",
    "decay",
    "lazy",
    "lr",
    "report_metric",
    "with_schedule",
]
