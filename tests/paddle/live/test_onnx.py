"""A live layer as ONNX, against what Paddle computes from it."""

import numpy as np
import pytest

import jaxfluid as jf
from tests.export.onnx.runtime import opened, run

paddle = pytest.importorskip("paddle")
nn = paddle.nn
pytestmark = pytest.mark.usefixtures("compile_quickly")


def test_a_traced_layer_gives_paddles_outputs_at_two_batch_sizes(tmp_path):
    layer = nn.Sequential(nn.Embedding(12, 4), nn.BatchNorm1D(3), nn.GELU(), nn.Linear(4, 2))
    ids = np.arange(12).reshape(4, 3)
    program, params, buffers = jf.paddle.from_layer(layer, ids)
    spec = jf.InputSpec([None, 3], "int64", "ids")
    jf.save_program(program, params, buffers, tmp_path / "m.onnx", [spec])
    session = opened(tmp_path / "m.onnx")
    layer.eval()
    for batch in (ids[:1], ids[1:]):
        wanted = layer(paddle.to_tensor(batch)).numpy()
        np.testing.assert_allclose(run(session, batch)[0], wanted, rtol=1e-4, atol=1e-4)
