"""How far a run has got: everything but the `TrainState` that a resume needs."""

import json
from dataclasses import dataclass, field
from typing import Any

from jaxfluid.trainer._metrics import Meter
from jaxfluid.trainer._report import Record


@dataclass
class Position:
    """The next batch to train on, the running metrics, and the history so far."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    meter: Meter = field(default_factory=Meter)
    history: list[Record] = field(default_factory=list)

    def next_epoch(self) -> None:
        self.epoch, self.batch, self.meter = self.epoch + 1, 0, Meter()

    def to_json(self) -> dict[str, Any]:
        # As one string: the history may hold NaN, and listing checkpoints need not parse it.
        return {**vars(self), "meter": self.meter.to_json(), "history": json.dumps(self.history)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Position":
        meter, history = Meter(saved["meter"]), json.loads(saved["history"])
        return cls(saved["step"], saved["epoch"], saved["batch"], meter, history)
