"""Paddle's side of benchmarks/lac.py, on Paddle 1, 2 or 3: MODEL THREADS ONEDNN."""

import sys

import numpy as np
import paddle
from measures import median_seconds
from worker import serve

model, threads, onednn = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
IS_FLUID = paddle.__version__.startswith("1.")
job = {}

config = (paddle.fluid.core.AnalysisConfig if IS_FLUID else paddle.inference.Config)(model)
config.disable_gpu()
config.set_cpu_math_library_num_threads(threads)
if onednn:
    config.enable_mkldnn()
elif hasattr(config, "disable_mkldnn"):
    config.disable_mkldnn()
if IS_FLUID:
    config.switch_use_feed_fetch_ops(False)
    predictor = paddle.fluid.core.create_paddle_predictor(config)
    feed, fetch, run = (
        predictor.get_input_tensor,
        predictor.get_output_tensor,
        predictor.zero_copy_run,
    )
else:
    predictor = paddle.inference.create_predictor(config)
    feed, fetch, run = predictor.get_input_handle, predictor.get_output_handle, predictor.run


def prepare(feeds):
    """Returns the tags. Each feed is a list of sentences, as lists of ids."""
    handles = [feed(name) for name in predictor.get_input_names()]
    arrays = [np.concatenate(sentences).astype("int64")[:, None] for sentences in feeds]
    offsets = [np.cumsum([0, *map(len, feeds[0])]).tolist()]
    output = fetch(predictor.get_output_names()[0])

    def call():
        for index, handle in enumerate(handles):
            handle.copy_from_cpu(arrays[index])
            handle.set_lod(offsets)
        run()
        return output.copy_to_cpu()

    job["infer"] = call
    return call().ravel().tolist()


def infer(calls):
    return median_seconds(job["infer"], calls)


serve(prepare, infer)
