"""Telling Paddle's optimizer state from the weights that it is saved among."""

import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

MASTER = "fp32_master"

_SLOT = re.compile(
    r"(.+?)_(velocity|moment[12]?|moment2_max|beta[12]_pow_acc|inf_norm|momentum|mean_square"
    rf"|mean_grad|_avg_squared_grad|_avg_squared_update|squared|linear|{MASTER})_(\d{{1,9}})"
)
_AUTOMATIC = re.compile(r".+_\d+\.[wb]_\d+(_deepcopy_\d+)*")
_BOOKKEEPING = re.compile(
    r"learning_rate_\d+|@LR_DECAY_COUNTER@|LR_Scheduler|global_step|master_weights"
    r"|StructuredToParameterName@@"
)


class Slot(NamedTuple):
    """One array of an optimizer, such as the "moment1" of the parameter `owner`.

    `serial` is 1 for a second optimizer on the same parameter.
    """

    owner: str
    kind: str
    serial: int


def as_slot(name: Any, weights: Container[str]) -> Slot | None:
    """The slot called `name`, if it is that of one of `weights` or of an automatic name."""
    found = _SLOT.fullmatch(name) if isinstance(name, str) else None
    if found is None:
        return None
    owner = found[1]
    # "_fp32_master_0" and an optimizer's own name come between the owner and the slot.
    while owner and (
        owner.endswith(f"_{MASTER}_0") or not (owner in weights or _AUTOMATIC.fullmatch(owner))
    ):
        owner = owner.rpartition("_")[0]
    return Slot(owner, found[2], int(found[3])) if owner else None


def weights_in(state: Mapping[str, Any], keep: Container[str] = ()) -> dict[str, Any]:
    """`state` without slots, learning rates and step counters, except for the names in `keep`."""
    return {
        name: value
        for name, value in state.items()
        if name in keep or not (as_slot(name, state) or _BOOKKEEPING.fullmatch(str(name)))
    }
