"""OpenVINO's side of benchmarks/programs.py. It reads Paddle's files itself."""

import time

import numpy as np
import openvino
from measures import median_seconds, sample
from worker import serve

job = {}


def prepare(prefix, x, threads, cache=""):
    """Seconds to load, compile for the input's shape and run once, and a sample of the output."""
    start, x, core = time.perf_counter(), np.load(x), openvino.Core()
    model = core.read_model(f"{prefix}.pdmodel")
    model.reshape(x.shape)
    # Without the hint it computes in bfloat16 where the processor has that.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(
        model, "CPU", options | {"CACHE_DIR": cache}
    ).create_infer_request()
    job[threads] = lambda: request.infer(x)[0]
    output = job[threads]()
    return time.perf_counter() - start, sample(output)


def infer(threads):
    return median_seconds(job[threads])


serve(prepare, infer)
