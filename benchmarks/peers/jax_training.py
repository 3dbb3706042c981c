"""jaxfluid's or stock flax's side of benchmarks/training.py: `jax_training.py FOLDER`."""

import sys
import time
from functools import partial
from pathlib import Path

import flax_models
import jax
import numpy as np
from measures import mean_seconds, sample
from training_models import LAYERS, LEARNING_RATE, logits
from worker import serve

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn

folder, running, calls = Path(sys.argv[1]), {}, {}


class Model(nn.Layer):
    kind: str

    def setup(self):
        self.layers = nn.LayerList(LAYERS[self.kind](nn))

    def __call__(self, x, labels):
        return F.cross_entropy(logits(self.layers, x), labels)


def ours(name, x, labels):
    model, key, optimizer = Model(name), jax.random.key(0), jf.optimizer.Adam(LEARNING_RATE)
    params, buffers = jf.init(model, key)
    np.savez(folder / f"{name}-weights.npz", **params)
    step = jf.minimize(model, lambda net, *batch: net(*batch), optimizer)
    return step, jf.TrainState.create(params, buffers, optimizer, key), (x, labels)


def flax(name, x, labels):
    module, params = flax_models.build(name, np.load(folder / f"{name}-weights.npz"))
    step, state = flax_models.adam_step(partial(flax_models.loss, module), params, LEARNING_RATE)
    return step, state, (flax_models.arranged(x), labels)


def advance(count):
    for _ in range(count):
        running["state"], loss = running["step"](running["state"], *running["batch"])
    jax.block_until_ready(running["state"])
    return float(loss)


def start(model, mode):
    """Build the step; return the seconds of the first, which compiles, and three losses."""
    build = {"jaxfluid": ours, "flax": flax}[mode]
    step, state, batch = build(model, *np.load(folder / f"{model}.npz").values())
    running.update(step=step, state=jax.block_until_ready(state), batch=jax.device_put(batch))
    began = time.perf_counter()
    first = advance(1)
    return time.perf_counter() - began, [first, advance(1), advance(1)]


def train(count):
    advance(1)
    began = time.perf_counter()
    advance(count)
    return (time.perf_counter() - began) / count


def prepare_calls():
    """Both outputs of a model with 60 arrays, so small that dispatch is all its cost."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(30)))
    arguments = *jf.init(model, jax.random.key(0)), jax.numpy.ones((1, 8))
    calls["program"] = partial(jf.to_static(model).eval(), *arguments)
    calls["jit"] = partial(jax.jit(partial(jf.apply, model)), *arguments)
    return [function()[0].tolist() for function in calls.values()]


def prepare_vocabulary(mode):
    """The bytes of the gradient's temporaries, and a sample of the weight's."""
    rng = np.random.default_rng(0)
    x, weight = (
        rng.standard_normal(shape, np.float32) / 4 for shape in [(2048, 128), (128, 50_000)]
    )
    arguments = jax.device_put((x, weight, np.zeros(50_000, "f"), rng.integers(0, 50_000, 2048)))

    def whole(x, weight, bias, labels):
        return F.cross_entropy(F.linear(x, weight, bias), labels)

    loss = whole if mode == "whole" else F.linear_cross_entropy
    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*arguments).compile()
    calls[mode] = partial(compiled, *arguments)
    return compiled.memory_analysis().temp_size_in_bytes, sample(calls[mode]()[1])


def call(mode, count):
    function = calls[mode]
    return mean_seconds(lambda: function()[0].block_until_ready(), count)


serve(start, train, prepare_calls, prepare_vocabulary, call)
