"""The fixtures that `models/generate.py` wrote, and programs of a few ops for the rest."""

import functools
import json
from pathlib import Path

import jax
import numpy as np

import jaxfluid as jf
from tests.conftest import OPTIMISED

MODELS = Path(__file__).with_name("models")


@functools.cache
def quick_options():
    """XLA's older code generator, where it is still there, compiles these three times as fast."""
    options = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
    try:
        jax.jit(abs, compiler_options=options)(1.0)
    except jax.errors.JaxRuntimeError:
        return None
    return options


def quick_jit(function):
    return jax.jit(function, compiler_options=None if OPTIMISED else quick_options())


def expected(model, prefix):
    """The arrays that Paddle saw or computed, by the rest of their keys."""
    with np.load(MODELS / model / "expected.npz") as saved:
        return {key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)}


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_close(ours, paddles, message=""):
    """To 1e-4 of the range of Paddle's values."""
    assert ours.shape == paddles.shape, message
    tolerance = 1e-4 * (np.ptp(paddles) or np.abs(paddles).max())
    np.testing.assert_allclose(ours, paddles, rtol=0, atol=tolerance, err_msg=message)


def edited(model, folder, edit):
    """A copy of a PIR fixture in `folder`, after `edit` has changed its list of ops."""
    root = json.loads((MODELS / model / "model.json").read_text())
    edit(root["program"]["regions"][0]["blocks"][0]["ops"])
    (folder / "model.json").write_text(json.dumps(root))
    jf.paddle.save(jf.load(MODELS / model), folder / "model.pdiparams")
    return folder


def first(ops, name):
    return next(op for op in ops if op["#"] == name)


def set_attribute(op, name, tag, value):
    others = [item for item in op["A"] if item["N"] != name]
    op["A"] = [*others, {"N": name, "AT": {"#": tag, "D": value}}]
