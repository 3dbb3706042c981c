"""Arguments of layers and functions that recorded values cannot check."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("layer", "shape", "spatial"),
    [
        (nn.Dropout2D(0.5), (6, 6, 2, 2), (2, 3)),
        (nn.Dropout3D(0.5, "NDHWC"), (6, 2, 2, 2, 6), (1, 2, 3)),
    ],
)
def test_channel_dropout_draws_for_each_channel_of_each_sample(layer, shape, spatial):
    y = np.asarray(jf.to_static(layer).train()({}, {}, np.ones(shape, "f"), key=KEY)[0])
    kept = y.max(spatial)
    assert (kept == y.min(spatial)).all() and set(kept.flat) == {0, 2}
    assert kept.std(0).any() and kept.std(1).any()


def test_keywords_without_meaning_here_are_accepted():
    names = {"moving_mean_name": "bn_mean", "moving_variance_name": "bn_variance"}
    assert nn.BatchNorm(2, **names, do_model_average_for_mean_and_var=False) == nn.BatchNorm(2)
    assert nn.Identity(2, momentum=0.5) == nn.Identity()
    assert F.relu(np.float32(-1), name="act") == 0
    assert F.mean(np.array([1, 2]), dtype="float32", name="mean") == 1.5
    assert F.logcumsumexp(np.ones(1), 0, "float16").dtype == jnp.float16
    assert F.max_pool2d(np.ones((1, 1, 2, 2)), 2, name="pool").size == 1
    assert F.normalize(np.float32([[2]]), name="unit") == 1


def test_softmax_takes_a_dtype_and_an_input_without_axes():
    y = F.softmax(np.array([1, 1]), dtype="float16")
    assert (y.dtype, y.tolist()) == (jnp.float16, [0.5, 0.5])
    assert F.log_softmax(np.float32(3), 0, "float32").tolist() == 0


def test_sync_batch_norm_keeps_the_keys_of_arrays_that_it_does_not_train():
    model = nn.SyncBatchNorm(2, weight_attr=False, bias_attr=False)
    params, buffers = jf.init(nn.SyncBatchNorm.convert_sync_batchnorm(model), KEY)
    assert not params and (buffers["weight"].tolist(), buffers["bias"].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Pad2D([1, 1])(np.ones((1, 1, 2, 2))), "one amount or 4"),
        (lambda: nn.Pad2D(1)(np.ones((2, 2))), "of the form NCHW"),
        (lambda: nn.ZeroPad1D(1, "NCHW")(np.ones((1, 1, 2))), "NCL or NLC"),
        (lambda: nn.Dropout2D()(np.ones((2, 2))), "NCHW or NHWC"),
        (lambda: F.normalize(np.ones(2)), "no axis 1"),
        (lambda: F.softmax(np.ones(2), dtype="int32"), "floating-point"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        mistake()
