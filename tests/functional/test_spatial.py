"""What the parity table cannot show: the CPU lowerings, symbolic shapes, and refusals."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def block(x, weight, bias):
    y = F.conv2d(x, weight, bias, (2, 1), [1, 0, 2, 1], (1, 2))
    return F.max_pool2d(F.relu(y), (2, 3))


def plain_block(x, weight, bias):
    y = lax.conv_general_dilated(x, weight, (2, 1), [(1, 0), (2, 1)], rhs_dilation=(1, 2))
    y = jax.nn.relu(y + bias[None, :, None, None])
    return lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 3), (1, 1, 2, 3), "VALID")


BLOCK = normal(2, 2, 10, 7), normal(3, 2, 3, 2), normal(3)


def test_cpu_lowerings_match_lax_under_vmap_jvp_and_grad():
    def transformed(function):
        mapped = jax.vmap(function, (0, None, None))(jnp.stack([BLOCK[0], -BLOCK[0]]), *BLOCK[1:])
        gradients = jax.grad(lambda *args: (function(*args) ** 2).sum(), (0, 1, 2))(*BLOCK)
        return mapped, jax.jvp(function, BLOCK, BLOCK), gradients

    ours, plain = (jax.jit(partial(transformed, function))() for function in (block, plain_block))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), ours, plain)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_the_cpu_loses_the_native_operations(platform):
    text = jax.jit(block).trace(*BLOCK).lower(lowering_platforms=(platform,)).as_text()
    assert ("convolution" in text) == ("reduce_window" in text) == (platform != "cpu")


@pytest.mark.parametrize("shape", ["2, 2, 10, 7", "n, 2, 10, 7", "n, 2, h + 8, w + 6"])
def test_export_with_gradients(shape):
    def model(x):
        y = F.avg_pool2d(F.max_pool2d(F.conv2d(x, *BLOCK[1:]), 2), 2, 1, 1)
        y = F.interpolate(F.group_norm(y, 1), scale_factor=2, mode="bilinear")
        return (F.adaptive_avg_pool2d(y, (1, 2)) ** 2).sum()

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    function = jax.jit(jax.grad(model))
    exported = jax.export.export(function, platforms=["cpu", "cuda", "tpu"])(spec)
    np.testing.assert_allclose(exported.call(BLOCK[0]), function(BLOCK[0]), atol=1e-4)


def test_max_pool_keeps_nan_and_gives_the_lowest_number_for_padding():
    x = np.array([[[1, np.nan, -np.inf, -np.inf]]], np.float32)
    np.testing.assert_array_equal(F.max_pool1d(x, 2), [[[np.nan, -np.inf]]])
    assert F.max_pool1d(x, 2, padding=[0, 2])[0, 0, -1] == np.finfo(np.float32).min


def test_bfloat16_leaves_parameters_and_statistics_in_float32():
    layers = nn.Conv2D(2, 2, 3), nn.BatchNorm2D(2), nn.MaxPool2D(2), nn.AvgPool2D(2)
    model = nn.Sequential(*layers, nn.Conv2DTranspose(2, 1, 2), compute_dtype="bfloat16")

    def run(key):
        params, buffers = jf.init(model, key)

        def loss(params):
            y, updated = jf.apply(model, params, buffers, BLOCK[0], training=True)
            assert y.dtype == jnp.bfloat16
            return y.sum(), updated

        return jax.grad(loss, has_aux=True)(params)

    arrays = jax.tree.leaves(jax.eval_shape(run, jax.random.key(0)))
    assert {array.dtype.name for array in arrays} == {"float32"}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Conv2D(3, 4, 3), "takes 3 input channels, but got 2"),
        (nn.Conv1D(2, 4, 3), r"shape \[N, C, L\]"),
        (nn.Conv2D(2, 3, 3, groups=2), "groups must divide both"),
        (nn.Conv2D(2, 2, 9), "padded input is only"),
        (nn.Conv2D(2, 2, 3, stride=0), "stride must be a whole number from 1"),
        (nn.Conv2D(2, 2, 3, padding=[1, 2, 3]), "padding must be 'SAME'"),
        (nn.Conv2D(2, 2, 3, padding="SAME", dilation=2), "Paddle drops the dilation"),
        (nn.Conv2D(2, 2, 3, data_format="CHWN"), "Unknown data_format"),
        (nn.Conv2DTranspose(2, 2, 3, 2, output_padding=2), "less than the stride"),
        (nn.Pool2D(), "Without global_pooling, pool_size"),
        (nn.Pool2D(2, "mean"), "pool_type must be"),
        (nn.BatchNorm(3), "the input has 2 channels"),
        (nn.BatchNorm1D(2), "2 or 3 axes"),
        (nn.LayerNorm(3), "ends in that shape"),
        (nn.LayerNorm(7, False), "by keyword"),
        (nn.GroupNorm(2, 1), "The groups come first"),
        (nn.Upsample(), "exactly one"),
        (nn.Flatten(2, 1), "Cannot flatten"),
    ],
)
def test_refusals(layer, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        jax.eval_shape(
            lambda key: jf.apply(layer, *jf.init(layer, key), BLOCK[0]), jax.random.key(0)
        )
