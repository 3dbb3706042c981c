"""Fine-tuning a live layer, against what Paddle computes from it."""

import re

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.tuning import add_lora, merge_lora, tune

paddle = pytest.importorskip("paddle")
nn = paddle.nn
pytestmark = pytest.mark.usefixtures("compile_quickly")
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 3, 4)).astype("float32")


def assert_close(ours, paddles, tolerance=1e-4):
    np.testing.assert_allclose(ours, paddles.numpy(), rtol=tolerance, atol=tolerance)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc, self.bn, self.out = nn.Linear(4, 4), nn.BatchNorm1D(3), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.out(paddle.tanh(self.bn(self.fc(x)))) * (2 if self.training else 1)


def test_a_sublayer_in_eval_mode_and_recomputed_stages_give_paddles_step():
    layer = nn.Sequential(Block(), nn.Dropout(0.5), Block())
    program, params, buffers = jf.paddle.from_layer(layer, X)
    tuned = tune(program, keep_in_eval=["0", "1"], recompute="*").train()

    def loss(params):
        y, after = tuned(params, buffers, X)
        return (y**2).mean(), after

    compiled = jax.jit(jax.grad(loss, has_aux=True))
    grads, after = compiled(params)
    assert str(compiled.trace(params).jaxpr).count("differentiated=True") == 2
    assert all(part.training for part in layer.sublayers())
    layer[0].eval(), layer[1].eval(), layer[2].train()
    (layer(paddle.to_tensor(X)) ** 2).mean().backward()
    for key, tensor in layer.state_dict().items():
        assert_close(*((grads[key], tensor.grad) if key in grads else (after[key], tensor)))


class Mixed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.rnn, self.encoder = nn.GRU(4, 4), nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)

    def forward(self, x):
        return self.encoder(self.rnn(x)[0])


def test_products_have_16_bits_and_softmax_has_32():
    layer = Mixed()
    program, params, buffers = jf.paddle.from_layer(layer, X, check=False)
    half = tune(program, compute_dtype="bfloat16", recompute="*")
    assert_close(half(params, buffers, X)[0], layer(paddle.to_tensor(X)), 0.1)
    text = jax.jit(jax.grad(lambda p: half(p, buffers, X)[0].std())).lower(params).as_text()
    dtypes = lambda op: set(re.findall(rf"stablehlo\.{op} .*x(\w+)>", text))  # noqa: E731
    assert dtypes("dot_general") == {"bf16"} and dtypes("exponential") == {"f32"}


def test_merged_adapters_go_back_into_the_layer():
    layer = Block()
    program, params, buffers = add_lora(*jf.paddle.from_layer(layer, X), "fc", key=KEY, rank=2)
    params["fc.weight_lora_B"] += 0.5
    y, _ = program(params, buffers, X)
    _, params, buffers = merge_lora(program, params, buffers)
    jf.paddle.update_layer(layer, params | buffers)
    layer.eval()
    assert_close(y, layer(paddle.to_tensor(X)))
