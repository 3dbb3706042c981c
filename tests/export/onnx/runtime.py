"""Running an ONNX file, and comparing it with a program."""

import jax
import numpy as np
import onnxruntime

import jaxfluid as jf
from tests.paddle.program.whole_models import quick_jit


def opened(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def run(session, *inputs):
    names = [feed.name for feed in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def assert_matches(path, model, params, buffers, *calls):
    """To 1e-4, for each of `calls`, which are lists of inputs."""
    session, program = opened(path), quick_jit(jf.to_static(model).eval().__call__)
    for inputs in calls:
        expected = jax.tree.leaves(program(params, buffers, *inputs)[0])
        for result, wanted in zip(run(session, *inputs), expected, strict=True):
            assert result.shape == wanted.shape
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4)
