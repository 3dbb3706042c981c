"""The loss as a program, and one pass with it over the held-out data."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from jaxfluid.jit import PartialProgram, as_model, flow, to_static, trains_in_train_mode
from jaxfluid.trainer._metrics import Meter
from jaxfluid.trainer._shares import Feed
from jaxfluid.training import TrainState, running


def loss_program(model: Any, loss_fn: Callable[..., Any], bound: int | None) -> PartialProgram:
    """`loss_fn` of a model or a program, with the `net` and the mode of `jf.minimize`."""
    method = model.method if isinstance(model, PartialProgram) else None

    def loss(net: Any, *batch: Any) -> Any:
        return flow.capture_inline(
            lambda convert: convert(loss_fn)(running(net, method, convert), *batch), bound
        )

    program = to_static(as_model(model), method=loss if method else loss_fn, max_loop_steps=bound)
    return program if trains_in_train_mode(model) else program.eval()


def evaluate(loss: PartialProgram, state: TrainState, data: Feed, epoch: int) -> dict[str, float]:
    """The loss and the metrics over all of `data`, in all processes."""
    meter = Meter()
    with contextlib.closing(data.batches(epoch)) as batches:
        for i, (batch, rows) in enumerate(batches):
            out, _ = loss(state.params, state.buffers, *batch, key=jax.random.fold_in(state.key, i))
            value, metrics = out if isinstance(out, tuple | list) else (out, None)
            meter.add(value, metrics, rows)
    return meter.read(period=False)
