"""Each rule against JAX, with a free first size, and at the values where ONNX has other ideas."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

import jaxfluid as jf
from tests.export.onnx.runtime import normal, opened, run
from tests.paddle.program.whole_models import quick_jit

pytestmark = pytest.mark.usefixtures("compile_quickly")
ODD = np.float32([np.nan, np.inf, -np.inf, 0, 1e-6, -30, 0.5, -0.5, 1.5, 2.5, -1, 1, 3e9, 0.01])
INTS = np.int32([-(2**31), -7, -1, 0, 1, 3, 31, 40, 2**31 - 1])
IDS = np.int32([[0, 3], [2, 2], [-1, 1], [9, 0], [2, 2], [-9, 4]])
TIES = np.float32([[2, 1, 2, 1, 0], [1, np.nan, np.inf, np.nan, -np.inf], [-1, -3, -1, 5, 5]])
UNARY = """exp exp2 expm1 log log1p sqrt rsqrt cbrt asin acos atan sinh cosh tanh asinh acosh atanh
    erf erfc logistic floor ceil round sign neg abs square is_finite"""


def pairs(values):
    return [x.ravel() for x in np.meshgrid(values, values)]


def unary(x):
    small = jnp.clip(x, -3, 3)
    return (
        [getattr(lax, name)(x) for name in UNARY.split()],
        [jnp.sin(small), jnp.cos(small), jnp.tan(small), jnp.round(x), jnp.log2(x), x**5, x**-2],
        [x.astype(dtype) for dtype in ("int32", "uint8", "bool")],
        [jnp.log(lax.logistic(x)), jnp.log1p(x) * 1e6, jnp.expm1(x) * 1e6, x**0],
        [jnp.log(lax.erfc(small * scale)) for scale in (1.1, 2.9)],
    )


def binary(x, y):
    names = "add sub mul div rem max min lt le gt ge eq ne"
    return [getattr(lax, name)(x, y) for name in names.split()], jnp.where(x > y, x, y)


def floats(x, y):
    return binary(x, y), lax.atan2(x, y), jnp.abs(x) ** y


def integers(x, y):
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    return [
        (binary(a, b), a // b, a % b, a & b, a | b, a ^ b, ~a, -a, [f(a, b) for f in shifts])
        for a, b in [(x, y), (x.astype("uint8"), y.astype("uint8"))]
    ], [
        lax.select_n(y % 3, x, y, -x),
        jnp.sign(x),
        x.view("uint32") // 3,
        jnp.abs(x).sum(),
        (x | 1).prod(),
        (x > 0) ^ (y > 0),
    ]


def shapes(x):
    n = x.shape[0]
    return (
        [x.reshape(2, -1), x.T, x[::-1, 1::2], jnp.tile(x, (2, 1, 2)), x[:, None, 0], x / n],
        [
            jnp.stack([x, -x], 1),
            jnp.concatenate([x, x]),
            jnp.split(x, [1], 1),
            jnp.unstack(x, axis=2),
        ],
        [lax.pad(x, 7.0, [(1, 0, 1), (-1, 2, 0), (2, -3, 2)]), jnp.pad(x > 0, 1), x[: n // 2]],
        [
            jnp.arange(n * n),
            jnp.eye(n),
            jnp.tile(x[:1], (0, 1, 1)),
            jnp.pad(x[:1], [(0, 0), (0, 0), (1, 2)], "wrap"),
            jnp.broadcast_to(x[:1], (n, *x.shape)),
        ],
        lax.reshape(x, (4, n * 6), (1, 0, 2)),
    )


def reductions(x):
    running = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin
    return (
        [f(x, axis=1) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin)],
        [(x > 0).all(0), (x > 1).any(), (x > 0).argmax(1), (x > 0).sum(), (x[:, :0] > 0).all(1)],
        [f(x, 1, reverse) for f, reverse in zip(running, (True, False) * 2, strict=True)],
        [lax.cumlogsumexp(jnp.tanh(x), 0), jnp.sort(x), jnp.argsort(x, 0), lax.top_k(x, 3)],
        [lax.sort((x > 0, -x), num_keys=2), jnp.searchsorted(jnp.arange(3.0), x)],
    )


def products(x):
    ints = (3 * x).astype("int32")
    return (
        [x @ x[0].T, x[0, 0] @ x[0, 1], x @ x[0, 0], jnp.einsum("bij,bkj->bki", ints, ints)],
        [jnp.einsum("bij,bij->j", x, x), jnp.einsum("bi,cj->bcij", x[:, 0], x[:, 1])],
    )


def convolutions(x):
    conv, kernel = lax.conv_general_dilated, normal(6, 2, 3, 2)
    last = "NHWC", "HWIO", "NHWC"
    return [
        conv(x, kernel, (2, 1), [(1, 2), (0, 1)], None, (1, 2), feature_group_count=2),
        conv(x, kernel, (1, 1), [(-1, 1), (2, 0)], feature_group_count=2),
        conv(x, kernel, (1, 2), [(1, 4), (0, 1)], (2, 3), (2, 1), feature_group_count=2),
        conv(x, normal(2, 2, 6, 3), (2, 2), "SAME", dimension_numbers=last),
        conv(x[..., 0], normal(2, 4, 3), (1,), "VALID"),
    ]


def pools(x):
    pool, ones, edges = lax.reduce_window, (1,) * 4, [(0, 0), (0, 0), (1, 1), (0, 3)]
    ints, spoiled = (3 * x).astype("int32"), jnp.where(x > 2, jnp.nan, x)
    return [
        pool(spoiled, -jnp.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 2), "SAME"),
        pool(x, jnp.inf, lax.min, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        pool(x, 0.0, lax.add, (1, 1, 3, 2), (1, 1, 2, 1), edges),
        pool(x, 0.0, lax.add, (1, 1, 2, 2), ones, "SAME", (1, 1, 2, 1), (1, 1, 1, 2)),
        pool(x[:, 0, 0], 0.0, lax.add, (1, 3), (1, 1), "SAME"),
        pool(ints, np.int32(-(2**31)), lax.max, (1, 1, 2, 2), ones, "SAME"),
    ]


def gathers(ids, x):
    i, j, table = ids[:, 0], ids[:, 1], jnp.asarray(normal(4, 5, 3))
    return (
        [table[i], table[i, j], table[:, j], table[i, :, j], table[1:3, ids, :2]],
        [jnp.take(table, ids, 1), jnp.take(ids, i, 0), jnp.take_along_axis(x, ids, 1)],
        jax.vmap(lambda i, j: lax.dynamic_slice(table, (i, j, 1), (2, 3, 2)))(i, j),
        [lax.dynamic_slice(x, (0, ids[3, 0]), (x.shape[0], 2)), x[ids[2, 0]]],
    )


def scatters(ids, x):
    i, j, table = ids[:, 0], ids[:, 1], jnp.asarray(normal(4, 5))
    at, spoiled = table.at[i], jnp.where(x > 1, jnp.nan, x)
    return (
        [at.add(x), at.subtract(x), at.multiply(x), at.max(spoiled), at.min(x), at.set(1.0)],
        [table.at[i, j].add(x[:, 0], mode="clip"), table.at[1:3, j].add(x[:, :2].T)],
        [x.at[:, 1:3].set(0.0), x.at[:, ::2].add(1.0), (table > 0).at[i].set(True)],
        jax.vmap(lambda row, i: row.at[i].add(1.0))(x, ids),
        lax.dynamic_update_slice(table, x[:1, :2], (ids[3, 0], ids[1, 0])),
    )


def control(x):
    def step(total, row):
        return total / 2 + row * x[0], (total, row.sum() > 0)

    def doubled(value):
        return lax.while_loop(lambda v: v < 9, lambda v: 2 * v, abs(value) + 0.1)

    def branch(row):
        return lax.switch(row.argmax() - 1, [jnp.sin, lambda v: v, lambda v: x[0]], row)

    return (
        [lax.scan(step, x[0], x, reverse=reverse) for reverse in (False, True)],
        [lax.scan(step, x[0], x[1:]), doubled(x[0, 0]), doubled(99.0 + x[0, 0] ** 2)],
        [jax.vmap(doubled)(x[:, 0]), lax.map(branch, x), jax.checkpoint(jax.nn.relu)(x)],
        lax.platform_dependent(x, tpu=jnp.negative, default=lax.stop_gradient),
    )


CASES = {
    unary: [ODD],
    floats: pairs(ODD[:-2]),
    integers: pairs(INTS),
    shapes: [normal(3, 4, 6)],
    reductions: [TIES],
    products: [normal(3, 2, 4)],
    convolutions: [normal(3, 4, 7, 6)],
    pools: [normal(3, 4, 7, 6)],
    gathers: [IDS, normal(6, 5)],
    scatters: [IDS, normal(6, 5)],
    control: [normal(7, 4)],
}


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_the_rules_give_jaxs_answers(tmp_path, function):
    inputs, path = CASES[function], tmp_path / "rules.onnx"
    specs = [jf.InputSpec(["n + 3" if x is IDS else "n", *x.shape[1:]], x.dtype) for x in inputs]
    specs[1:] = [jf.InputSpec([specs[0].shape[0], *x.shape[1:]], x.dtype) for x in inputs[1:]]
    jf.save_program(function, {}, {}, path, specs, check=False)
    onnx.checker.check_model(path, full_check=True)
    session, expected = opened(path), jax.tree.leaves(quick_jit(function)(*inputs))
    for output, ours, jaxs in zip(
        session.get_outputs(), run(session, *inputs), expected, strict=True
    ):
        assert (output.name, ours.shape, ours.dtype) == (output.name, jaxs.shape, jaxs.dtype)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, jaxs, rtol=1e-5, atol=1e-5, err_msg=output.name)
        else:
            np.testing.assert_array_equal(ours, jaxs, err_msg=output.name)
