"""Paddle's side of benchmarks/programs.py, on Paddle 2 or 3."""

from pathlib import Path

import numpy as np
import paddle
from measures import median_seconds, sample
from paddle import inference
from worker import serve

job = {}


def build(name):
    model = getattr(paddle.vision.models, name)()
    for layer in model.sublayers():
        if isinstance(layer, paddle.nn.Dropout):
            layer.p = 0.0  # so that the gradients can be compared
    return model


def export(name, prefix):
    paddle.seed(0)
    model = build(name)
    with paddle.no_grad():  # Without real statistics the signal fades to nothing.
        for _ in range(30):
            model(paddle.uniform([2, 3, 64, 64]))
    model.eval()
    paddle.save(model.state_dict(), f"{prefix}.state")
    paddle.jit.save(model, prefix, [paddle.static.InputSpec([None, 3, 224, 224])])


def prepare(prefix, x, threads):
    """Makes the predictor, and returns a sample of its output."""
    config = inference.Config(f"{prefix}.pdmodel", f"{prefix}.pdiparams")
    config.disable_gpu()
    config.enable_mkldnn()
    config.set_cpu_math_library_num_threads(threads)
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        config.delete_pass("self_attention_fuse_pass")  # Its kernel would crash the process.
    predictor = inference.create_predictor(config)
    feed = predictor.get_input_handle(predictor.get_input_names()[0])
    job["x"] = x = np.load(x)

    def call():
        feed.copy_from_cpu(x)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    job[threads] = call
    return sample(call())


def prepare_gradient(name, prefix):
    """Returns a sample of the first layer's gradient."""
    model, x = build(name), paddle.to_tensor(job["x"])
    model.set_state_dict(paddle.load(f"{prefix}.state"))

    def call():
        model.clear_gradients()
        (model(x) ** 2).mean().backward()

    call()
    job["gradient"] = call
    return sample(model.parameters()[0].grad.numpy())


def infer(threads):
    return median_seconds(job[threads])


def gradient(threads):
    paddle.base.core.set_num_threads(threads)
    return median_seconds(job["gradient"], 1)


serve(export, prepare, prepare_gradient, infer, gradient)
