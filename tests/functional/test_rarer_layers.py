"""What the rows of the ops leave out: options that only the functions have, and their errors."""

import itertools

import jax
import numpy as np
import optax
import pytest

from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError
from tests.paddle.program.whole_models import quick_jit

pytestmark = pytest.mark.usefixtures("compile_quickly")
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, "float32")


def test_attention_is_that_of_jax_and_a_query_that_sees_nothing_gives_zeros():
    q, k, v = normal(2, 3, 4, 2), normal(2, 5, 2, 2), normal(2, 5, 2, 2)
    mask = np.ones((1, 1, 3, 5), bool)
    mask[..., 0] = False  # which is all that the first query could see

    def run():
        y, backward = jax.vjp(lambda q: F.scaled_dot_product_attention(q, k, v, mask, 0, True), q)
        return y, backward(y)[0], jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)

    y, gradient, wanted = quick_jit(run)()
    np.testing.assert_allclose(y[:, 1:], wanted[:, 1:], atol=1e-6)
    assert not np.any(y[:, 0]) and np.isfinite(gradient).all()


def test_attention_drops_weights_only_in_training():
    q, v = np.zeros((1, 200, 1, 1), "float32"), np.ones((1, 1, 1, 1), "float32")
    key = jax.random.key(0)
    dropped, kept = quick_jit(
        lambda: [
            F.scaled_dot_product_attention(q, v, v, None, 0.5, False, training, dropout_key=key)
            for training in (True, False)
        ]
    )()
    assert set(np.unique(dropped)) == {0, 2} and set(np.unique(kept)) == {1}


def test_the_mean_ctc_loss_is_per_label_and_reads_no_padding():
    x, ids = normal(6, 2, 4), np.array([[1, 1, 3], [2, -1, 99]])
    steps, counts = np.array([6, 4]), np.array([3, 1])
    paddings = np.arange(6) >= steps[:, None], np.arange(3) >= counts[:, None]
    spoiled = np.where(paddings[0].T[..., None], np.nan, x)

    def theirs(x):
        losses = optax.ctc_loss(x.swapaxes(0, 1), paddings[0], ids % 4, paddings[1])
        return (losses / counts).mean()

    ours = quick_jit(lambda: jax.value_and_grad(F.ctc_loss)(spoiled, ids, steps, counts))()
    with jax.numpy_rank_promotion("allow"):
        wanted = quick_jit(lambda: jax.value_and_grad(theirs)(x))()
    for value, expected in zip(ours, wanted, strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-5)


def test_edit_distance_takes_whole_rows_by_default():
    kitten, sitting = (np.array([list(word)]) for word in (b"kitten", b"sitting"))
    assert quick_jit(lambda: F.edit_distance(kitten, sitting, normalized=False))() == 3


def test_unpooling_one_axis_restores_the_maxima():
    x = np.array([[[1.0, 3, 4, 2]]], "float32")
    y = quick_jit(lambda: F.max_unpool1d(*F.max_pool1d(x, 2, return_mask=True), 2))()
    np.testing.assert_array_equal(y, [[[0, 3, 4, 0]]])


def test_a_vector_of_zeros_has_a_cosine_of_zero_and_a_finite_gradient():
    x, y = np.array([[0.0, 0], [3, 4]], "float32"), np.array([4.0, 3], "float32")
    total, gradient = quick_jit(
        lambda: jax.value_and_grad(lambda x: F.cosine_similarity(x, y).sum())(x)
    )()
    assert total == pytest.approx(24 / 25) and np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("qmax", "dtype"), [(448, jax.numpy.float8_e4m3fn), (57344, jax.numpy.float8_e5m2)]
)
def test_float8_rounding_is_that_of_a_cast(qmax, dtype):
    exact = np.arange(120, dtype="uint8").view(dtype).astype("float32")
    x = np.array([a + (b - a) * t for a, b in itertools.pairwise(exact) for t in (0.3, 0.5)], "f4")
    y = quick_jit(lambda: F.quantize_linear(x / 512, qmax / 512, qmax))()
    np.testing.assert_array_equal(y, x.astype(dtype).astype("float32"))


def test_the_gradient_passes_straight_through_quantisation():
    def there_and_back(x):
        return F.dequantize_linear(F.quantize_linear(x, 2.0), 2.0).sum()

    gradient = quick_jit(lambda: jax.grad(there_and_back)(np.array([-5, 0.3], "float32")))()
    np.testing.assert_allclose(gradient, 1, rtol=1e-6)


LOGITS, ONE = np.zeros((2, 1, 3), "float32"), np.array([1])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.ctc_loss(LOGITS, np.array([[3]]), ONE, ONE), "label 3 is outside"),
        (lambda: F.ctc_loss(LOGITS, ONE[None], ONE * 3, ONE), "input length 3 is outside"),
        (lambda: F.ctc_loss(LOGITS, ONE[None], ONE, ONE, blank=3), "blank must be a class"),
        (lambda: F.rnnt_loss(LOGITS[None], ONE[None], ONE, ONE), "longest \\+ 1"),
        (lambda: F.hsigmoid_loss(LOGITS[0], ONE * 4, 4, np.ones((3, 3))), "label 4 is outside"),
        (lambda: F.fold(LOGITS, 3, 2), "fold takes \\[N, C \\* 4, 4\\]"),
        (lambda: F.max_unpool1d(LOGITS, np.full((2, 1, 3), 6), 2), "position 6 is outside"),
        (lambda: F.fractional_max_pool2d(LOGITS[None], 1), "random_u"),
        (lambda: F.rrelu(LOGITS), "key="),
        (lambda: F.quantize_linear(LOGITS, np.ones(2), axis=2), "2 scales do not fit"),
    ],
)
def test_what_cannot_be_computed_is_an_error(call, words):
    with pytest.raises(ArgumentError, match=words):
        call()
