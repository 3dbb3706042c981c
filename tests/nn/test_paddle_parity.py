"""Keys, outputs, gradients and buffers against real Paddle's; see fixtures/generate.py."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn
from tests.nn import cases, spatial_cases

pytestmark = pytest.mark.usefixtures("compile_quickly")

TABLES = {"cases": cases.CASES, "spatial_cases": spatial_cases.CASES}


@functools.cache
def recorded(table, release):
    return json.loads((Path(__file__).parent / "fixtures" / f"{table}-{release}.json").read_text())


def assert_matches(actual, expected, what):
    # Fluid has no arrays without axes.
    assert list(actual.shape) == expected["shape"] or (actual.shape, expected["shape"]) == ((), [1])
    np.testing.assert_allclose(np.ravel(actual), expected["data"], 1e-4, 2e-5, err_msg=what)


@pytest.mark.parametrize(
    ("table", "case"),
    [pytest.param(table, case, id=case.name) for table, rows in TABLES.items() for case in rows],
)
def test_matches_paddle(table, case):
    expected = recorded(table, case.release)[case.name]
    layer = case.build(nn, F)
    model = layer if isinstance(layer, nn.Layer) else nn.Sequential()
    params, buffers = (
        {key: case.state(key, value.shape) for key, value in declared.items()}
        for declared in (nn.as_model(model).variables.params, nn.as_model(model).variables.buffers)
    )
    assert list(params) == list(expected["param_grads"])
    assert list(buffers) == list(expected["buffers"])

    def total(params, inputs):
        def call(net):
            return case.call(net if model is layer else layer, *inputs)

        outputs, updated = jf.apply(model, params, buffers, method=call, training=case.training)
        outputs = jax.tree.leaves(outputs)
        terms = [(y * case.cotangent(i, y.shape)).sum() for i, y in enumerate(outputs)]
        return sum(terms), (outputs, updated)

    run = jax.jit(jax.grad(total, (0, 1), has_aux=True, allow_int=True))
    (param_grads, input_grads), (outputs, updated) = run(params, case.inputs)
    input_grads = [grad for grad in input_grads if grad.dtype != jax.dtypes.float0]
    for part, arrays in (("outputs", outputs), ("input_grads", input_grads)):
        for position, pair in enumerate(zip(arrays, expected[part], strict=True)):
            assert_matches(*pair, f"{part}[{position}]")
    for part, arrays in (("param_grads", param_grads), ("buffers", updated)):
        for key, array in arrays.items():
            assert_matches(array, expected[part][key], f"{part}[{key}]")
