"""Paddle's side of benchmarks/zoo.py: `paddle_zoo.py FOLDER...`, to import from those."""

import sys
import time

from worker import serve

sys.path += sys.argv[1:]
steps = {}


def start(model, mode, onednn):
    """Build the step; return the seconds of the first, and two losses. None if Paddle cannot."""
    import paddle
    from zoo_models import build

    layer, optimizer, arrays = build(model)
    batch = [paddle.to_tensor(array) for array in arrays]
    forward = paddle.jit.to_static(layer, full_graph=True) if mode == "to_static" else layer

    def step(threads=2):
        paddle.base.core.set_num_threads(threads)
        paddle.set_flags({"FLAGS_use_mkldnn": onednn, "FLAGS_use_onednn": onednn})
        loss = forward(*batch)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss.item()

    steps[mode, onednn] = step
    began = time.perf_counter()
    try:
        first = step()
    except NotImplementedError:  # oneDNN lacks some ops
        return None
    return time.perf_counter() - began, [first, step()]


def train(mode, onednn, threads):
    began = time.perf_counter()
    steps[mode, onednn](threads)
    return time.perf_counter() - began


serve(start, train)
