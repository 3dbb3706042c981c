"""jaxfluid's side of benchmarks/programs.py, through the public API alone."""

import time

import jax
import numpy as np
from measures import median_seconds, sample
from worker import serve

import jaxfluid as jf

job = {}


def prepare(prefix, x):
    """Seconds to load, compile and run once, and a sample of the output."""
    start = time.perf_counter()
    program, params, buffers = jf.load_program(prefix)
    x = np.load(x)
    job.update(program=program, params=params, buffers=buffers, x=x)
    job["infer"] = lambda: np.asarray(program(params, buffers, x)[0])
    output = job["infer"]()
    return time.perf_counter() - start, sample(output)


def prepare_gradient():
    """The same for the gradient; the sample is of the first layer's."""
    program, key = job["program"].train(), jax.random.key(0)

    @jax.jit
    @jax.grad
    def gradient(params, buffers, x):
        return (program(params, buffers, x, key=key)[0] ** 2).mean()

    start = time.perf_counter()
    job["gradient"] = lambda: jax.block_until_ready(
        gradient(job["params"], job["buffers"], job["x"])
    )
    first = next(value for value in job["gradient"]().values() if value.shape[1:] == (3, 3, 3))
    return time.perf_counter() - start, sample(first)


def infer():
    return median_seconds(job["infer"])


def gradient():
    return median_seconds(job["gradient"], 1)


serve(prepare, prepare_gradient, infer, gradient)
