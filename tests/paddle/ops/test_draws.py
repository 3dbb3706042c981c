"""The ops that draw at random, against the draws that `draws/generate.py` had Paddle make."""

import functools
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError, JaxfluidError
from tests.paddle.ops.test_ops import load
from tests.paddle.program.whole_models import quick_jit

pytestmark = pytest.mark.usefixtures("compile_quickly")
KEYS = [jax.random.key(seed) for seed in (0, 0, 1)]
SAMPLES = ["continuous", "discrete", "by_rejection", "top_p_sampling", "in_train_mode"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draws")
    for path in Path(__file__).with_name("draws").glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in archive:
                file = folder / path.name.partition(".")[0] / member.name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
    return folder


def drawn(folder, row, keys=KEYS, compile=quick_jit):
    """The outputs for each key, and Paddle's."""
    program, params, buffers, inputs, expected = load(folder, row)
    program = program.train() if row.endswith("in_train_mode") else program
    run = compile(lambda key: jax.tree.leaves(program(params, buffers, *inputs, key=key)[0]))
    theirs = [expected[f"output/{index}"] for index in range(len(expected))]
    return [jax.device_get(run(key)) for key in keys], theirs


sampled = functools.cache(drawn)


def assert_same_distribution(ours, theirs, name):
    assert (name, ours.shape, ours.dtype.kind) == (name, theirs.shape, theirs.dtype.kind)
    count = len(ours)
    for x, y in zip(ours.reshape(count, -1).T, theirs.reshape(count, -1).T, strict=True):
        if len(np.unique(y)) <= 5 and np.unique(y, return_counts=True)[1].min() > 10:
            assert set(x) == set(y), name
        # Kolmogorov and Smirnov's test, which equal distributions fail once in 20,000 times.
        below = [np.searchsorted(np.sort(z), np.append(x, y), "right") / count for z in (x, y)]
        assert np.abs(below[0] - below[1]).max() < 2.3 * np.sqrt(2 / count), name
        assert abs(x.mean() - y.mean()) <= 4.5 * y.std() * np.sqrt(2 / count), name
        assert abs(x.std() - y.std()) <= 0.25 * y.std(), name


@pytest.mark.parametrize(
    "row",
    ["v18/continuous", *(f"{release}/{name}" for release in ("v26", "v33") for name in SAMPLES)],
)
def test_draws_are_distributed_as_paddles_and_follow_the_key(folder, row):
    runs, expected = sampled(folder, row)
    for index, (ours, again, other, theirs) in enumerate(zip(*runs, expected, strict=True)):
        assert_same_distribution(ours, theirs, f"output {index}")
        np.testing.assert_array_equal(ours, again)
        assert not np.array_equal(ours, other)


def test_draws_may_have_a_size_that_depends_on_the_data(folder):
    (run,), expected = drawn(folder, "v33/for_selected", KEYS[:1], lambda function: function)
    for index, (ours, theirs) in enumerate(zip(run, expected, strict=True)):
        assert_same_distribution(ours, theirs, f"output {index}")


def test_draws_keep_within_their_bounds_and_are_independent(folder):
    (ours, *_), _ = sampled(folder, "v33/continuous")
    bounds = [(0, 4), (2, 3), (2, 5), (-np.inf, np.inf), (-3, 1), (-np.inf, np.inf), (0, np.inf)]
    for y, (low, high) in zip(ours, bounds, strict=True):
        assert low <= y.min() and y.max() <= high
    correlations = np.corrcoef(np.column_stack(ours).T)
    assert np.abs(np.triu(correlations, 1)).max() < 0.15


def test_the_diagonal_of_a_uniform_draw_is_paddles(folder):
    ((y, seed), _, (_, other)), (theirs, their_seed) = drawn(folder, "v18/diagonal_and_seed")
    np.testing.assert_array_equal(y == 5, theirs == 5)
    assert (seed.shape, seed.dtype) == (their_seed.shape, their_seed.dtype) and seed != other


def test_fractional_pooling_draws_its_windows(folder):
    runs, (theirs,) = drawn(folder, "v33/fractional_max_pool", jax.random.split(KEYS[0], 30))
    assert theirs.tobytes() in (seen := {y.tobytes() for (y,) in runs}) and len(seen) > 1


@pytest.mark.parametrize("release", ["v26", "v33"])
def test_sampled_centres_start_with_the_labels_classes(folder, release):
    row = f"{release}/class_center_sample"
    (ours, other), theirs = drawn(folder, row, KEYS[1:], compile=lambda function: function)
    np.testing.assert_equal(
        [ours[0], ours[1][:3], *ours[2:]], [theirs[0], theirs[1][:3], *theirs[2:]]
    )
    assert ours[1].shape == theirs[1].shape == (len(set(ours[1]) & set(range(40))),)
    assert set(ours[1]) != set(other[1])


def test_a_program_that_draws_asks_for_a_key(folder):
    program, params, buffers, inputs, _ = load(folder, "v18/diagonal_and_seed")
    with pytest.raises(JaxfluidError, match="key="):
        program(params, buffers, *inputs)


def test_draws_without_replacement_never_repeat():
    ids = quick_jit(lambda: F.multinomial(jnp.ones((50, 4)), 4, key=KEYS[0]))()
    np.testing.assert_array_equal(np.sort(ids), np.tile(np.arange(4), (50, 1)))


@pytest.mark.parametrize(
    ("weights", "words"), [([1.0, -1.0, 2.0], "negative"), ([1.0, 0.0, 0.0], "at least 2 positive")]
)
def test_weights_that_cannot_be_drawn_from_are_an_error(weights, words):
    with pytest.raises(ArgumentError, match=words):
        F.multinomial(np.array(weights), 2, key=KEYS[0])


def test_a_hard_gumbel_softmax_has_the_soft_ones_gradient():
    def gradient(hard):
        return jax.grad(lambda x: F.gumbel_softmax(x, 2.0, hard, key=KEYS[0])[0])(jnp.zeros(3))

    y, slopes = quick_jit(
        lambda: (F.gumbel_softmax(jnp.zeros(3), 2.0, key=KEYS[0]), gradient(True))
    )()
    np.testing.assert_allclose(slopes, y[0] * (np.eye(3)[0] - y) / 2, atol=1e-6)
