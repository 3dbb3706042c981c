"""jaxfluid's side of benchmarks/lac.py, through the public API alone: MODEL."""

import sys
import time

import numpy as np
from measures import median_seconds
from worker import serve

import jaxfluid as jf

program, params, buffers = jf.load_program(sys.argv[1])
job = {}


def prepare(feeds):
    """Seconds to compile and run once, and the tags."""
    (sentences,) = feeds
    ids, lengths = np.concatenate(sentences)[:, None], np.array(list(map(len, sentences)))

    def call():
        return np.asarray(program(params, buffers, jf.paddle.LoDTensor(ids, lengths))[0].data)

    job["infer"], start = call, time.perf_counter()
    tags = call()
    return time.perf_counter() - start, tags.ravel().tolist()


def infer(calls):
    return median_seconds(job["infer"], calls)


serve(prepare, infer)
