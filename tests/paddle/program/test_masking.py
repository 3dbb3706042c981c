"""Jaxprs with symbolic sizes on padded arrays, against the same functions on the exact arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxfluid import functional as F
from jaxfluid.paddle.program._dynamic import as_padded, traced
from jaxfluid.paddle.program._sizes import Bounded, Sizes
from tests.paddle.program.whole_models import quick_jit

pytestmark = pytest.mark.usefixtures("compile_quickly")
WEIGHT = np.arange(12, dtype="float32").reshape(2, 2, 3) / 10


def running(x, reverse):
    return lax.scan(lambda h, row: (h * row + 1,) * 2, jnp.ones(2), x, reverse=reverse)


# `x` is `[n, 2]` and `y` is `[m, 2]`, where n is at least 2 and m at most n.
CASES = {
    "reduce": lambda x, y: [x.sum(0), x.mean(), x.prod(0), x.max(0), y.min(initial=9), x.argmin(0)],
    "logic": lambda x, y: [(x > 0).all(), (y > 9).any(), jnp.where(x > 1, x, 0)],
    "running": lambda x, y: [lax.cumsum(x, 0, True), lax.cummax(x, 0), jax.nn.softmax(x, 0)],
    "broadcast": lambda x, y: [x[:, None] / y[None], jnp.log(x) * x[0, 0], x.sum() / y],
    "products": lambda x, y: [x @ y.T, jnp.sqrt(x).T @ x],
    "reshape": lambda x, y: [x.T.ravel(), y.ravel(), (x[:, None] * y[None]).reshape(-1, 2)],
    "join": lambda x, y: [jnp.concatenate([y, x[:1], x]), jnp.tile(y, (2, 2)), jnp.stack([x, x])],
    "slices": lambda x, y: [x[1:], x[:3], x[y.shape[0] :], y[:1]],
    "steps": lambda x, y: [x[-1], x[::2], x[::-1]],
    "split": lambda x, y: lax.split(jnp.concatenate([y, x]), [y.shape[0], x.shape[0]]),
    "windows": lambda x, y: [
        lax.dynamic_slice_in_dim(x, jnp.array(9), 2),
        lax.dynamic_update_slice(x, jnp.ones((2, 1)), (jnp.array(9), 1)),
    ],
    "pad": lambda x, y: [
        jnp.pad(y, ((1, 2), (0, 1)), constant_values=7),
        lax.pad(x, 3.0, [(y.shape[0], 1, 1), (0, 0, 0)]),
    ],
    "order": lambda x, y: [jnp.sort(x, 0), jnp.argsort(-y, 0), *lax.top_k(-x.T, 2)],
    "gather": lambda x, y: [
        jnp.take(x, (y[:, 0] * 3).astype(int), 0, fill_value=5.0),
        jnp.take(x, jnp.array([0, 7]), 0, mode="clip"),
    ],
    "scatter": lambda x, y: [
        x.at[(y[:, 0] > 1).astype(int)].add(y),
        x.at[: y.shape[0]].set(1.0),
        jnp.zeros((3, 2)).at[jnp.arange(x.shape[0]) % 3].add(x),
    ],
    "convolve": lambda x, y: [
        F.conv1d(x.T[None], WEIGHT, padding=1, stride=2),
        F.conv1d(x.T[None], WEIGHT[:, :1], padding=1, groups=2),
        F.max_pool1d(-x.T[None], 3, 1, 1),
    ],
    "scan": lambda x, y: [*running(y, False), *running(x, True)],
    "own derivative": lambda x, y: [jax.nn.relu(x - lax.stop_gradient(x)), jax.nn.logsumexp(x)],
}


def weighted(ys):
    return sum(jnp.sin(y).sum() for y in ys if y.dtype == np.float32)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_ignore_the_padding(name):
    def padded(x, y, n, m):
        sizes = Sizes()
        rows = {"x": (x, sizes.new(n, 6)), "y": (y, sizes.new(m, 5))}
        inputs = {key: Bounded((array,), (size, 2)) for key, (array, size) in rows.items()}
        results = traced(lambda inputs: CASES[name](**inputs), inputs, sizes)
        results = [as_padded(Bounded.of(result), sizes) for result in results]
        return weighted([result.data for result in results]), results

    def exact(x, y):
        results = CASES[name](x, y)
        return weighted(results), results

    random, compiled = np.random.default_rng(0), quick_jit(jax.grad(padded, (0, 1), has_aux=True))
    for n, m in [(4, 3), (2, 0)]:
        x, y = (random.uniform(0.5, 2, (size, 2)).astype("float32") for size in (n, m))
        spare = [
            np.pad(array, ((0, rows - len(array)), (0, 0)), constant_values=np.nan)
            for array, rows in ((x, 6), (y, 5))
        ]
        grads, results = compiled(*spare, n, m)
        wanted_grads, wanted = quick_jit(jax.grad(exact, (0, 1), has_aux=True))(x, y)
        for result, value in zip(results, wanted, strict=True):
            assert tuple(map(int, result.sizes)) == value.shape
            real = np.asarray(result.data)[tuple(map(slice, value.shape))]
            np.testing.assert_allclose(real, value, rtol=1e-5)
        for grad, value in zip(grads, wanted_grads, strict=True):
            np.testing.assert_allclose(np.asarray(grad)[: len(value)], value, 1e-4, 1e-5)
