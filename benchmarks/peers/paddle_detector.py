"""Paddle's side of benchmarks/detector.py, on Paddle 2 or 3."""

import numpy as np
from measures import median_seconds
from paddle import inference
from worker import serve

calls = {}


def prepare(prefix, onednn, threads):
    """Makes the predictor, and returns its detections."""
    config = inference.Config(f"{prefix}.pdmodel", f"{prefix}.pdiparams")
    config.disable_gpu()
    if onednn:
        config.enable_mkldnn()
    else:
        config.disable_mkldnn()
    config.set_cpu_math_library_num_threads(threads)
    predictor = inference.create_predictor(config)
    feeds = [(predictor.get_input_handle(name), x) for name, x in np.load(f"{prefix}.npz").items()]
    outputs = predictor.get_output_names()

    def call():
        for handle, x in feeds:
            handle.copy_from_cpu(x)
        predictor.run()
        return [predictor.get_output_handle(name).copy_to_cpu() for name in outputs]

    calls[onednn, threads] = call
    return call()[0].tolist()


def detect(onednn, threads):
    return median_seconds(calls[onednn, threads], 3)


serve(prepare, detect)
