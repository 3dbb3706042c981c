"""Each of the CPU's ways to convolve, against XLA's own convolution."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxfluid import functional as F

pytestmark = pytest.mark.usefixtures("compile_quickly")

# x, weight, stride, padding, dilation
CASES = {
    "depthwise": ((2, 3, 7, 6), (3, 1, 3, 2), (2, 1), [(1, 0), (2, 1)], (1, 2)),
    "depthwise with rows left over": ((1, 2, 8, 6), (2, 1, 2, 3), (4, 2), [(0, 0), (0, 0)], (1, 1)),
    "depthwise with idle taps": ((2, 2, 2, 1), (2, 1, 5, 3), (1, 2), [(2, 2), (3, 2)], (1, 2)),
    "depthwise on padding alone": ((1, 2, 1), (2, 1, 1), (9,), [(3, 0)], (1,)),
    "depthwise with a multiplier": ((2, 2, 5), (6, 1, 3), (2,), [(4, 1)], (1,)),
    "depthwise in 3D": ((1, 2, 3, 3, 4), (2, 1, 2, 1, 2), (1, 2, 1), [(1, 0)] * 3, (1, 1, 2)),
    "one pixel": ((2, 3, 5, 4), (4, 3, 1, 1), (2, 1), [(1, 0), (0, 2)], (1, 1)),
    "few taps": ((2, 2, 6, 5), (3, 2, 3, 2), (2, 1), [(1, 0), (2, 1)], (1, 2)),
    "narrow patches": ((2, 6, 6, 5), (3, 6, 3, 2), (2, 1), [(1, 0), (2, 1)], (1, 2)),
    "groups": ((2, 4, 6, 5), (6, 2, 3, 2), (2, 1), [(1, 0), (2, 1)], (1, 2)),
    "a large weight": ((1, 256, 3, 2), (512, 256, 2, 2), (1, 1), [(0, 0), (1, 0)], (1, 1)),
    "winograd": ((2, 64, 19, 22), (65, 64, 3, 3), (1, 1), [(1, 0), (3, 1)], (1, 1)),
    "channels last": ((2, 9, 6, 5), (3, 9, 3, 2), (2, 1), [(1, 0), (2, 1)], (1, 2)),
}


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def both(case):
    """Our convolution and XLA's, and the operands."""
    x_shape, shape, stride, pairs, dilation = CASES[case]
    groups, conv = x_shape[1] // shape[1], getattr(F, f"conv{len(stride)}d")

    def ours(x, weight, bias):
        return conv(x, weight, bias, stride, np.ravel(pairs).tolist(), dilation, groups)

    def plain(x, weight, bias):
        y = lax.conv_general_dilated(x, weight, stride, pairs, None, dilation, None, groups)
        return y + bias.reshape(1, -1, *[1] * len(stride))

    return ours, plain, (normal(*x_shape), normal(*shape) / shape[1], normal(shape[0]))


def gradient(function):
    return jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1, 2))


def assert_close(ours, plain):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), ours, plain)


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case):
    *functions, args = both(case)
    assert_close(*(jax.jit(lambda *a, f=f: (f(*a), gradient(f)(*a)))(*args) for f in functions))


def test_winograd_is_chosen_only_without_gradients_and_keeps_five_digits():
    ours, plain, args = both("winograd")
    assert "convolution" not in jax.jit(ours).lower(*args).as_text()
    assert "convolution" in jax.jit(gradient(ours)).lower(*args).as_text()
    expected = plain(*args)
    assert abs(ours(*args) - expected).max() < 1e-5 * abs(expected).max()


@pytest.mark.parametrize("case", ["depthwise with a multiplier", "channels last"])
def test_written_out_gradients_under_every_transform(case):
    *functions, args = both(case)

    def transformed(function, *args):
        stacked = [jnp.stack([arg, 2 * arg]) for arg in args]
        return (
            jax.jvp(gradient(function), args, args),
            gradient(lambda *a: gradient(function)(*a)[1])(*args),
            jax.vmap(gradient(function), (0, None, None))(stacked[0], *args[1:]),
            gradient(jax.vmap(function, (None, 0, 0)))(args[0], *stacked[1:]),
        )

    assert_close(*(jax.jit(partial(transformed, f))(*args) for f in functions))
    with jax.disable_jit():
        assert_close(*(f(*args) for f in functions))


@pytest.mark.parametrize("case", ["depthwise", "one pixel", "few taps", "groups"])
def test_export_with_a_free_batch(case):
    ours, plain, args = both(case)
    spec = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *args[0].shape[1:]), jnp.float32)
    function = jax.jit(lambda *a: (ours(*a), gradient(ours)(*a)[0]))
    exported = jax.export.export(function, platforms=["cpu", "cuda"])(spec, *args[1:])
    assert_close(
        exported.call(*args), jax.jit(lambda *a: (plain(*a), gradient(plain)(*a)[0]))(*args)
    )


@pytest.mark.parametrize("case", ["depthwise", "few taps", "channels last"])
def test_inside_shard_map(case):
    ours, plain, args = both(case)
    mesh = jax.make_mesh((1,), ("data",), (AxisType.Auto,))
    specs = PartitionSpec("data"), PartitionSpec(), PartitionSpec()
    mapped = jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=specs[0])
    placed = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in specs))
    assert_close(jax.jit(gradient(mapped))(*placed), jax.jit(gradient(plain))(*args))


def test_a_dense_weights_gradient_is_made_of_matrix_products():
    ours, _, (x, weight, bias) = both("channels last")
    function = jax.jit(jax.grad(lambda weight, x: ours(x, weight, bias).sum()))
    text = function.trace(weight, x).lower(lowering_platforms=("cpu",)).as_text()
    assert "dot_general" in text and "stablehlo.convolution" not in text


def test_a_transposed_convolution_whose_windows_tile_the_output():
    x, weight = normal(2, 3, 4, 2), normal(3, 5, 2, 3)
    expected = np.einsum("nchw,coij->nohiwj", x, weight).reshape(2, 5, 8, 6)
    assert_close(F.conv2d_transpose(x, weight, stride=(2, 3)), expected)


def test_concat_of_images():
    parts = [normal(2, 3, 4, 2), normal(2, 1, 4, 2)]
    assert_close(F.concat(parts, 1), np.concatenate(parts, 1))


def test_a_gpu_gets_no_grouped_convolution_of_a_dilated_input(monkeypatch):
    rng = np.random.default_rng(0)
    x, weight = rng.random((1, 4, 2, 3), np.float32), rng.random((4, 3, 3, 2), np.float32)

    def loss(x, weight):
        return (F.conv2d_transpose(x, weight, stride=2, padding=(1, 0), groups=2) ** 2).sum()

    def gradient():
        jax.clear_caches()
        return jax.jit(jax.value_and_grad(loss, (0, 1)))

    texts = (gradient().trace(x, weight).lower(lowering_platforms=(p,)) for p in ("cpu", "cuda"))
    assert ["lhs_dilate = [2, 2]" in text.as_text() for text in texts] == [True, False]
    expected = gradient()(x, weight)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cuda, default: cuda(*args))
    found = gradient()(x, weight)
    jax.clear_caches()
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-5), found, expected)
