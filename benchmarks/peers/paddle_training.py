"""Paddle 3's side of benchmarks/training.py: `paddle_training.py FOLDER`."""

import sys
import time
from pathlib import Path

import numpy as np
import paddle
from measures import mean_seconds
from training_models import LAYERS, LEARNING_RATE, logits
from worker import serve

folder, steps = Path(sys.argv[1]), {}


class Model(paddle.nn.Layer):
    def __init__(self, name):
        super().__init__()
        self.layers = paddle.nn.LayerList(LAYERS[name](paddle.nn))

    def forward(self, x, labels):
        return paddle.nn.functional.cross_entropy(logits(self.layers, x), labels)


def start(model, mode):
    """Build the step from jaxfluid's weights; return the seconds of the first, and three losses."""
    net = Model(model)
    state = net.state_dict()
    for key, array in np.load(folder / f"{model}-weights.npz").items():
        state[key].set_value(array)
    batch = [paddle.to_tensor(array) for array in np.load(folder / f"{model}.npz").values()]
    optimizer = paddle.optimizer.Adam(LEARNING_RATE, parameters=net.parameters())
    forward = paddle.jit.to_static(net, full_graph=True) if mode == "to_static" else net

    def step():
        loss = forward(*batch)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    steps[mode] = step
    began = time.perf_counter()
    first = float(step())
    return time.perf_counter() - began, [first, float(step()), float(step())]


def train(mode, count, threads):
    paddle.base.core.set_num_threads(threads)
    steps[mode]()
    return mean_seconds(steps[mode], count)


serve(start, train)
