"""Schedules and optimizers as real Paddle ran them; fixtures/generate.py wrote the files."""

import json
from pathlib import Path

from jaxfluid import optimizer

FLUID, PADDLE = (
    json.loads((Path(__file__).parent / "fixtures" / f"paddle-{version}.json").read_text())
    for version in ("1.8.5", "3.3.1")
)
SCHEDULES = FLUID["schedules"] | PADDLE["schedules"]
OPTIMIZERS = PADDLE["optimizers"] | {
    line.replace("1e-8)", "1e-8, fluid_epsilon=True)"): params
    for line, params in FLUID["optimizers"].items()
}


def build(expression):
    made = eval(expression, dict(vars(optimizer)))
    return made.per_epoch(1) if getattr(made, "counts_epochs", False) else made
