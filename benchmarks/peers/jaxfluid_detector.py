"""jaxfluid's side of benchmarks/detector.py, through the public API alone."""

import time

import numpy as np
from measures import median_seconds
from worker import serve

import jaxfluid as jf

job = {}


def prepare(prefix):
    """Seconds to load, compile and run once, and the detections."""
    feeds = dict(np.load(f"{prefix}.npz"))
    start = time.perf_counter()
    program, params, buffers = jf.load_program(f"{prefix}.pdmodel")
    job["detect"] = lambda: [np.asarray(y) for y in program(params, buffers, **feeds)[0]]
    boxes, _ = job["detect"]()
    return time.perf_counter() - start, boxes.tolist()


def detect():
    return median_seconds(job["detect"], 3)


serve(prepare, detect)
