"""Functions of packed sequences against NumPy. `tests/paddle/ops` compares them with Paddle."""

import itertools

import jax
import numpy as np
import pytest

from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError, CaptureError
from tests.paddle.program.whole_models import quick_jit

pytestmark = pytest.mark.usefixtures("compile_quickly")
LENGTHS, ROWS = np.array([2, 0, 3]), np.arange(10, dtype="float32").reshape(5, 2)
one_way = jax.jit(F.dynamic_gru)


def gru_states(gates, weight):
    size, states = len(weight), [np.zeros(len(weight))]
    for_gates, for_candidate = np.split(weight.ravel(), [2 * size * size])
    for x in gates:
        h = states[-1]
        u, r = np.split(1 / (1 + np.exp(-x[: 2 * size] - h @ for_gates.reshape(size, -1))), 2)
        candidate = np.tanh(x[2 * size :] + (r * h) @ for_candidate.reshape(size, size))
        states.append((1 - u) * h + u * candidate)
    return np.array(states)[1:]


def path_score(scores, transition, tags):
    moves = sum(transition[2 + a, b] for a, b in itertools.pairwise(tags))
    ends = transition[0, tags[0]] + transition[1, tags[-1]]
    return scores[np.arange(len(tags)), list(tags)].sum() + moves + ends


def best_tags(scores, transition):
    paths = [[]]
    for n in range(1, len(scores) + 1):
        options = [[[*path, tag] for path in paths] for tag in range(scores.shape[1])]
        paths = [max(own, key=lambda p: path_score(scores[:n], transition, p)) for own in options]
    return max(paths, key=lambda path: path_score(scores, transition, path) if path else 0)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype("float32") for shape in shapes]


def with_rubbish(x):
    return np.vstack([x, np.full((3, x.shape[1]), np.nan, "float32")])


@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_a_gru_on_many_sequences_ignores_spare_rows(platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **choices: choices[platform]())
    lengths = np.random.default_rng(0).integers(0, 12, 70)
    x, first, weight, direction = normal((lengths.sum(), 3), (3, 6), (2, 6), (3, 6))

    def ours(first, x):
        return F.dynamic_gru(x, lengths, weight, is_reverse=True, weight_ih=first)

    def numpys(first):
        parts = np.split(x.astype(float) @ first, lengths.cumsum()[:-1])
        return np.vstack([gru_states(part[::-1], weight)[::-1] for part in parts])

    run = quick_jit(lambda *args: (ours(*args), jax.grad(lambda *a: ours(*a).sum(), (0, 1))(*args)))
    states, (grad, x_grad) = jax.device_get(run(first, with_rubbish(x)))
    np.testing.assert_allclose(states, np.vstack([numpys(first), np.zeros((3, 2))]), atol=1e-5)
    step = 1e-6 * direction.astype(float)
    slope = (numpys(first + step).sum() - numpys(first - step).sum()) / 2e-6
    np.testing.assert_allclose((grad * direction).sum(), slope, rtol=1e-3)
    assert np.isfinite(x_grad).all() and not x_grad[-3:].any()


@pytest.mark.parametrize("length", [0, 9, 11])
def test_a_gru_on_one_sequence_reaches_its_last_row(length):
    x, first, bias, weight = normal((11, 3), (3, 6), (6,), (2, 6))
    states = np.asarray(one_way(x, np.array([length]), weight, weight_ih=first, bias_ih=bias))
    wanted = gru_states(x[:length] @ first + bias, weight)
    np.testing.assert_allclose(states, np.pad(wanted, [(0, 11 - length), (0, 0)]), atol=1e-5)


def test_a_crf_sums_over_every_path_even_with_forbidden_moves():
    scores, transition = normal((5, 3), (5, 3))
    transition[2, 1], labels = -1e4, np.array([2, 0, 1, 1, 0, -1, -1, -1])

    def loss(scores):
        losses = F.linear_chain_crf(scores, labels, transition, LENGTHS)
        return losses.sum(), losses

    grad, losses = quick_jit(jax.grad(loss, has_aux=True))(with_rubbish(scores))
    for place, rows in [(0, slice(0, 2)), (2, slice(2, 5))]:
        paths = itertools.product(range(3), repeat=LENGTHS[place])
        total = np.logaddexp.reduce([path_score(scores[rows], transition, p) for p in paths])
        wanted = total - path_score(scores[rows], transition, labels[rows])
        np.testing.assert_allclose(np.asarray(losses)[place], wanted, rtol=1e-5)
    assert np.asarray(losses)[1] == 0 and np.isfinite(grad).all()


def test_known_lengths_give_the_shapes():
    def run():
        padded = F.sequence_pad(ROWS, LENGTHS, -1)
        return padded, F.sequence_unpad(padded, LENGTHS), F.sequence_expand_as(ROWS[:3], LENGTHS)

    padded, packed, repeated = jax.device_get(quick_jit(run)())
    assert padded[:, :, 0].tolist() == [[0, 2, -1], [-1, -1, -1], [4, 6, 8]]
    np.testing.assert_equal((packed, repeated), (ROWS, np.repeat(ROWS[:3], LENGTHS, 0)))


def test_no_rows_at_all_give_empty_results():
    def run(x, lengths):
        states = F.dynamic_gru(x, lengths, np.zeros((1, 3)))
        tags = F.crf_decoding(x, np.zeros((5, 3)), lengths)
        return states, tags, F.sequence_pool(x, lengths, "max", 7.0)

    states, tags, pooled = quick_jit(run)(np.zeros((0, 3)), np.array([0, 0]))
    assert (states.shape, tags.shape, pooled.tolist()) == ((0, 1), (0, 1), [[7.0] * 3] * 2)


def test_a_recurrence_exports_for_accelerators_in_the_chosen_precision():
    def loss(x, weight, lengths):
        with jax.default_matmul_precision("highest"):
            return F.dynamic_lstm(x, lengths, weight, np.zeros(14))[0].sum()

    export = jax.export.export(jax.jit(jax.grad(loss, (0, 1))), platforms=["cuda", "tpu"])
    lines = export(*normal((5, 8), (2, 8)), LENGTHS).mlir_module().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert len(products) >= 3 and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.sequence_pool(ROWS, [0, 2, 5], "sum"), "add up to 7, but there are only 5"),
        (lambda: F.sequence_pool(ROWS, [-1, 2], "sum"), "negative number -1"),
        (lambda: F.sequence_pool(ROWS, LENGTHS, "mean"), "pool_type must be one of"),
        (lambda: F.sequence_pad(ROWS, LENGTHS, maxlen=2), "length 3 does not fit in 2 steps"),
        (lambda: F.sequence_slice(ROWS, LENGTHS, [1, 0, 0], [2, 0, 1]), "slice ends at 3"),
        (lambda: F.sequence_reshape(ROWS, LENGTHS, 4), "6 numbers does not fill rows of 4"),
        (lambda: F.dynamic_gru(ROWS, LENGTHS, np.zeros((1, 3))), r"3 \* hidden columns"),
        (lambda: F.crf_decoding(ROWS, np.zeros((2, 2)), LENGTHS), r"must have shape \(4, 2\)"),
    ],
)
def test_arguments_that_do_not_fit_are_an_error(call, words):
    with pytest.raises(ArgumentError, match=words):
        call()


def test_traced_lengths_cannot_give_a_shape():
    with pytest.raises(CaptureError, match="Give maxlen="):
        jax.jit(F.sequence_pad)(ROWS, LENGTHS)
