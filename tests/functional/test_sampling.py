"""Paddle's own numbers for these functions are among the rows of tests/paddle/ops."""

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F

pytestmark = pytest.mark.usefixtures("compile_quickly")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


@pytest.mark.parametrize("corners", [True, False])
def test_a_mirroring_map_flips_a_volume(corners):
    x, theta = normal(1, 2, 2, 3, 4), np.diag(np.float32([-1, 1, 1, 0]))[None, :3]

    @jax.jit
    def mirror(x):
        return F.grid_sample(x, F.affine_grid(theta, x.shape, corners), align_corners=corners)

    np.testing.assert_allclose(mirror(x), x[..., ::-1], atol=1e-5)


def test_a_deformable_convolution_without_offsets_is_the_plain_one():
    x, weight, bias, window = normal(2, 4, 5, 6), normal(6, 2, 2, 3), normal(6), ([1, 2], 1, [2, 1])
    plain = F.conv2d(x, weight, bias, *window, groups=2)
    offset = np.zeros((2, 12, *plain.shape[2:]), "float32")
    deformed = jax.jit(lambda x: F.deform_conv2d(x, offset, weight, bias, *window, groups=2))(x)
    np.testing.assert_allclose(deformed, plain, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.grid_sample(x, normal(1, 2, 2, 2), "cubic"), "not 'cubic'"),
        (lambda x: F.grid_sample(x, normal(1, 2, 2, 3)), "needs a grid with 4 axes"),
        (lambda x: F.affine_grid(normal(1, 3, 3), x.shape), "needs maps of shape"),
        (lambda x: F.deform_conv2d(x, x, normal(1, 1, 2, 2)), r"offsets of shape \(1, 8, 2, 2\)"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        call(normal(1, 1, 3, 3))
