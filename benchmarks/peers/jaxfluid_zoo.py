"""jaxfluid's side of benchmarks/zoo.py: `jaxfluid_zoo.py FOLDER...`, to import from those."""

import sys
import time

import jax
from worker import serve

import jaxfluid as jf

sys.path += sys.argv[1:]
running = {}


def advance():
    running["state"], loss = running["step"](running["state"], *running["batch"])
    jax.block_until_ready(running["state"])
    return float(loss)


def start(model):
    """Return the seconds from the Paddle layer to the end of the first step, and two losses."""
    from zoo_models import build

    layer, paddles_optimizer, batch = build(model)
    began = time.perf_counter()
    program, params, buffers = jf.paddle.from_layer(layer, *batch)
    optimizer, _ = jf.paddle.from_optimizer(paddles_optimizer, layer)
    running.update(
        step=jf.minimize(program.train(), lambda net, *batch: net(*batch), optimizer),
        state=jf.TrainState.create(params, buffers, optimizer, jax.random.key(0)),
        batch=jax.device_put(batch),
    )
    first = advance()
    return time.perf_counter() - began, [first, advance()]


def train():
    began = time.perf_counter()
    advance()
    return time.perf_counter() - began


serve(start, train)
