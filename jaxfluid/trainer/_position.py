"""How far a run has got: everything but the `TrainState` that a resume needs."""

from dataclasses import dataclass, field
from typing import Any

from ._metrics import Meter
from ._report import Record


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
        # Records go as pairs to keep their order, and with numbers as text because JSON has no NaN.
        history = [[[key, str(value)] for key, value in record.items()] for record in self.history]
        return {**vars(self), "meter": self.meter.to_json(), "history": history}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Position":
        types = {"kind": str, "epoch": int, "step": int}
        history = [
            {key: types.get(key, float)(value) for key, value in record}
            for record in saved["history"]
        ]
        return cls(saved["step"], saved["epoch"], saved["batch"], Meter(saved["meter"]), history)
