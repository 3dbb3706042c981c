import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F

pytestmark = pytest.mark.usefixtures("compile_quickly")

SCORES = np.array([[0.1, 0.7, 0.2], [0.4, 0.4, 0.2]], np.float32)


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        functools.partial(F.cross_entropy, label_smoothing=0.1),
        functools.partial(F.cross_entropy, use_softmax=False),
        F.nll_loss,
        F.accuracy,
    ],
)
def test_a_label_that_is_no_class_is_an_error(loss):
    compiled = jf.to_static(loss)
    for label in (-1, 3):
        with pytest.raises(jf.JaxfluidError, match=f"label {label} is outside"):
            compiled(SCORES, np.array([0, label]))
    for label in (-1, 3, 2**32 + 1):
        with pytest.raises(jf.JaxfluidError, match=f"label {label} is outside"):
            loss(SCORES, np.array([0, label]))
    with pytest.raises(jf.JaxfluidError, match="must be an integer"):
        loss(SCORES, np.array([0.0, 1.0]))
    with pytest.raises(jf.JaxfluidError, match=r"labels of shape \(2,\) or \(2, 1\)"):
        loss(SCORES, np.array([[0, 1]]))


def test_ignored_labels_count_for_nothing():
    loss = jax.jit(jax.value_and_grad(F.cross_entropy))
    logits = jnp.array([[0, 0, -np.inf], [1, 2, 3]], jnp.bfloat16)
    value, grad = loss(logits, np.array([1, -100]))
    assert value.dtype == np.float32 and value == pytest.approx(np.log(2))
    assert grad.tolist() == [[0.5, -0.5, 0], [0, 0, 0]]
    assert loss(logits, np.array([-100, -100]))[0] == 0


def test_accuracy_gives_a_tie_to_the_lower_class():
    accuracy = jax.jit(F.accuracy, static_argnums=2)
    assert accuracy(SCORES, np.array([[1], [1]]), 1) == 0.5
    assert accuracy(SCORES, np.array([[2], [1]]), 2) == 1
    assert accuracy(SCORES * np.nan, np.array([[0], [0]]), 1) == 0


def test_binary_losses_are_finite_and_check_their_labels():
    loss = jax.jit(jax.value_and_grad(F.binary_cross_entropy))
    value, grad = loss(np.array([0.0, 1.0]), np.array([1, 1]))
    assert value == 50 and np.isfinite(grad).all()
    with pytest.raises(jf.JaxfluidError, match="from 0 to 1"):
        F.binary_cross_entropy_with_logits(np.zeros(2), np.array([1, -1]))
    with pytest.raises(jf.JaxfluidError, match="Reshape"):
        F.l1_loss(np.zeros((2, 1)), np.zeros(2))


@pytest.mark.parametrize(("reduction", "chunk_size"), [("mean", 4), ("sum", None)])
def test_a_loss_in_chunks_matches_the_whole_one(reduction, chunk_size):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(2, 5, 3), (3, 7), (7,)]]
    labels = np.array([[0, 6, -100, 2, 2], [1, 5, 4, -100, 3]])

    def chunked(*arrays):
        return F.linear_cross_entropy(*arrays, labels, reduction=reduction, chunk_size=chunk_size)

    def whole(x, weight, bias):
        logs = jax.nn.log_softmax(x @ weight + bias[None, None])
        return getattr(-logs[labels >= 0, labels[labels >= 0]], reduction)()

    np.testing.assert_allclose(chunked(*arrays), whole(*arrays), rtol=1e-5)
    found = [jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*arrays) for f in (chunked, whole)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), *found)
    with pytest.raises(jf.JaxfluidError, match="label"):
        F.linear_cross_entropy(*arrays, labels + 1)


def test_a_scaled_loss_in_chunks_keeps_its_small_float16_gradients():
    x, weight, labels = np.ones((4096, 1), "f2"), np.zeros((1, 10_000), "f2"), np.zeros(4096, int)
    gradient = jax.grad(lambda w: 1024 * F.linear_cross_entropy(x, w, None, labels))
    np.testing.assert_allclose(jax.jit(gradient)(weight)[0, 1:], 1024 / 10_000, rtol=2e-3)
