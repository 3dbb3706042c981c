"""One pass over the held-out data."""

import contextlib

import jax

from jaxfluid.jit import PartialProgram, TrainState
from jaxfluid.trainer._metrics import Meter
from jaxfluid.trainer._shares import Feed


def evaluate(loss: PartialProgram, state: TrainState, data: Feed, epoch: int) -> dict[str, float]:
    """The loss and the metrics over all of `data`, in all processes."""
    meter = Meter()
    with contextlib.closing(data.batches(epoch)) as batches:
        for i, (batch, rows) in enumerate(batches):
            out, _ = loss(state.params, state.buffers, *batch, key=jax.random.fold_in(state.key, i))
            value, metrics = out if isinstance(out, tuple | list) else (out, None)
            meter.add(value, metrics, rows)
    return meter.read(period=False)
