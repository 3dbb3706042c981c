"""How far a run has got: everything but the `TrainState` that a resume needs."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from jaxfluid.trainer._metrics import Meter

Record = dict[str, Any]
KEYS = ("kind", "epoch", "step")  # what each record begins with


@dataclass
class Position:
    """The next batch to train on, the running metrics, and the history so far."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    meter: Meter = field(default_factory=Meter)
    history: list[Record] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each record was made

    def stamp(self) -> None:
        """Gives the present time to the records that have none."""
        self.times += [time.time()] * (len(self.history) - len(self.times))

    def next_epoch(self) -> None:
        self.epoch, self.batch, self.meter = self.epoch + 1, 0, Meter()

    def to_json(self) -> dict[str, Any]:
        # As strings: the history may hold NaN, and listing checkpoints need not parse it.
        texts = {"history": json.dumps(self.history), "times": json.dumps(self.times)}
        return {**vars(self), "meter": self.meter.to_json(), **texts}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Position":
        meter, history = Meter(saved["meter"]), json.loads(saved["history"])
        times = json.loads(saved.get("times", "[]"))
        return cls(saved["step"], saved["epoch"], saved["batch"], meter, history, times)
