"""A recommender's settings, and their defaults for a log of a given size."""

import dataclasses
import math
from numbers import Real
from typing import Any

import numpy as np

from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.recommender._events import Histories

_SCORERS = ("dot", "tdm")
_LEAST = {"branching": 2, "beam_negatives": 0}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords of `Recommender.fit` that shape the model and its training."""

    scorer: str
    dim: int
    history: int
    dropout: float
    branching: int
    beam: int
    negatives: int
    beam_negatives: int
    batch_size: int
    learning_rate: float
    epochs: int

    def __post_init__(self) -> None:
        if self.scorer not in _SCORERS:
            raise ArgumentError(f"scorer is {self.scorer!r}. Use 'dot' or 'tdm'.")
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int:
                object.__setattr__(self, name, whole_number(name, value, _LEAST.get(name, 1)))
            elif field.type is float:
                is_number = isinstance(value, Real) and not isinstance(value, bool)
                if not (is_number and 0 <= value < 1) or (name == "learning_rate" and value == 0):
                    raise ArgumentError(f"{name} is {value!r}. Give a number between 0 and 1.")
                object.__setattr__(self, name, float(value))

    @property
    def targets_per_row(self) -> int:
        """How many events a row of the training data predicts."""
        return min(max(self.history, 16), self.batch_size)

    @classmethod
    def derived(cls, histories: Histories, n_items: int, **given: Any) -> "Settings":
        """The `given` values that are not None, and defaults that suit the log for the rest."""
        given = {name: value for name, value in given.items() if value is not None}
        events, is_dot = len(histories.items), given.get("scorer", "dot") == "dot"
        layers = max(1, math.ceil(math.log2(n_items) / 5))  # of at most 32 children a node
        batch_size = _power_of_two(events / 256, 32, 512 if events < 2**22 else 2048)
        defaults = {
            "scorer": "dot",
            "dim": _power_of_two(events**0.5 / 3, 16, 128 if n_items < 2**18 and is_dot else 64),
            "history": _power_of_two(np.percentile(histories.lengths, 90), 4, 32),
            # The fewer events an item has, the more its rows overfit.
            "dropout": float(np.clip(0.6 - 0.1 * math.log2(events / n_items / 16), 0.1, 0.6)),
            "branching": max(2, math.ceil(n_items ** (1 / layers))),
            "beam": 50,
            "negatives": 512 if is_dot else 64,  # the network costs far more for each
            # Uniform draws seldom hit a close rival once they are a tiny share of the items.
            "beam_negatives": 8 if n_items > 2**15 else 0,
            "batch_size": batch_size,
            "learning_rate": float(
                np.clip(0.004 * (256 * batch_size / events) ** 0.5, 0.002, 0.03)
            ),
            "epochs": int(np.clip(round(2e7 / events), 3, 40)),
        }
        return cls(**defaults | given)


def _power_of_two(value: float, least: int, most: int) -> int:
    return int(np.clip(2 ** round(math.log2(max(value, 1))), least, most))
