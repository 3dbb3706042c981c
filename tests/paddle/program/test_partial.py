"""Shapes that depend on the data: exact results from few compilations, and the padded form."""

import functools
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.errors import ArgumentError, CaptureError
from jaxfluid.paddle import LoDTensor, Padded
from tests.paddle.program.whole_models import MODELS

pytestmark = pytest.mark.usefixtures("compile_quickly")
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5, strict=True)
WEIGHT = np.array([[0.5, -1], [1, 0.25]], "float32")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    with tarfile.open(Path(__file__).parents[1] / "ops/op_rows/v33.dynamic.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def attend(x):
    kept = x[x[:, 0] > 0]
    scores = np.exp(kept @ WEIGHT @ kept.T)
    return scores / scores.sum(1, keepdims=True) @ kept


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def real(padded):
    return np.asarray(padded.data)[tuple(slice(int(size)) for size in padded.sizes)]


def test_200_inputs_of_as_many_lengths_cost_a_handful_of_compilations(rows):
    program, params, buffers = jf.load_program(rows / "attend_to_some")
    for length in range(200):
        x = normal(length, length, 2)
        (mixed, total), _ = program(params, buffers, x, WEIGHT)
        assert isinstance(mixed, jax.Array)
        assert_close(np.asarray(mixed), attend(x))
        assert_close(np.asarray(total), attend(x).sum(0), atol=1e-3)
    assert program.trace_count <= 6


def test_a_loose_bound_is_cut_down_before_the_work_that_follows(rows):
    """Padded to its bound, the attention would take 40 GB."""
    program, params, buffers = jf.load_program(rows / "attend_to_some")
    x = normal(0, 100_000, 2)
    for count in (0, 5, 20):
        x[:, 0] = np.where(np.arange(len(x)) < count, 0.5, -1)
        assert_close(np.asarray(program(params, buffers, x, WEIGHT)[0][0]), attend(x))
    assert program.trace_count == 2


def test_sizes_that_an_input_holds_are_bucketed(rows):
    program, params, buffers = jf.load_program(rows / "sizes_in_the_data")
    x = normal(0, 4)
    for first, second in np.random.default_rng(0).integers(0, 16, (50, 2)):
        (table, tiled, start), _ = program(params, buffers, x, np.array([first, second]))
        assert_close(np.asarray(table), np.arange(first + second, dtype="float32")[:, None] * x)
        assert_close(np.asarray(tiled), np.tile(x, first))
        assert_close(np.asarray(start), x[:second])
    assert program.trace_count <= 3
    # A negative end breaks an assumption, so the call starts again with exact sizes.
    assert_close(np.asarray(program(params, buffers, x, np.array([2, -1]))[0][2]), x[:-1])
    with pytest.raises(CaptureError, match="cannot be traced whole: at the op arange.*no fixed"):
        jax.jit(lambda counts: program(params, buffers, x, counts))(np.array([1, 1]))


@pytest.mark.parametrize("release", ["v26", "v33"])
def test_the_steps_of_a_loop_that_grows_an_array_share_their_pieces(release):
    program, params, buffers = jf.load_program(MODELS / release / "growing")
    for start in range(4, -50, -3):
        (steps, places), _ = program(params, buffers, np.full((2, 3), start - 3.0, "float32"))
        wanted = np.arange(start - 2, 3, dtype="float32").repeat(6).reshape(-1, 3)
        assert_close(np.asarray(steps), wanted)
        assert np.asarray(places).tolist() == np.argwhere(np.ones((2, 3))).tolist()
    assert program.trace_count <= 12


def test_the_padded_form_is_jitted_mapped_and_exported(rows, tmp_path):
    path = rows / "attend_to_some"
    program, params, buffers = jf.load_program(path, padded=True, fetch="fetch_name_0")
    xs = normal(0, 3, 6, 2)
    xs[2, :, 0] = -1
    mapped = jax.jit(jax.vmap(lambda x: program(params, buffers, x, WEIGHT)[0]))(xs)
    specs = [jf.InputSpec([6, 2]), jf.InputSpec([2, 2])]
    jf.save_program(program, params, buffers, tmp_path / "export", specs, gradient=False)
    exported = jf.load_program(tmp_path / "export")[0]
    for index, x in enumerate(xs):
        own = jax.tree.map(lambda leaf, index=index: leaf[index], mapped)
        assert own.count == len(attend(x)) and not np.asarray(own.data)[~own.mask].any()
        assert_close(real(own), attend(x))
        found = exported({}, {}, x, WEIGHT)[0]
        assert_close(np.asarray(found.data[: found.count]), attend(x))
    with pytest.raises(CaptureError, match="fixed sizes"):
        jf.save_program(program, params, buffers, tmp_path / "free")


def test_branches_of_different_shapes_are_one_padded_result(rows):
    program, params, buffers = jf.load_program(rows / "best_three", padded=True)
    for x, wanted in [([1, 4, -1, 3, 2], [4, 3, 2]), ([1, -4, -1, 3, 0], [2, 6]), ([0] * 5, [])]:
        assert real(program(params, buffers, np.array(x, "float32"))[0]).tolist() == wanted
    assert program.trace_count == 1


def test_one_programs_padded_output_is_anothers_input(rows):
    program, params, buffers = jf.load_program(rows / "attend_to_some")
    x = normal(1, 6, 2)
    given = Padded.rows(jnp.asarray(x), jnp.asarray(4))
    assert_close(np.asarray(program(params, buffers, given, WEIGHT)[0][0]), attend(x[:4]))


def test_under_a_trace_only_an_output_of_unknown_shape_is_refused(rows):
    program, params, buffers = jf.load_program(rows / "attend_to_some")
    x = normal(2, 6, 2)
    with pytest.raises(CaptureError, match="depends on the data.*padded=True"):
        jax.jit(lambda x: program(params, buffers, x, WEIGHT))(x)
    total, _, _ = jf.load_program(rows / "attend_to_some", fetch=program.model.fetch_names[1])
    assert_close(np.asarray(jax.jit(lambda x: total({}, {}, x, WEIGHT)[0])(x)), attend(x).sum(0))
    assert_close(np.asarray(jf.apply(program.model, params, buffers, x, WEIGHT)[0][0]), attend(x))


def test_a_comparison_that_was_decided_for_large_sizes_holds_for_small_ones(rows):
    program, params, buffers = jf.load_program(rows / "around_a_size")
    for n in (1, 2, 5, 8):
        x = np.where(np.arange(8) < n, 1, -1) * np.arange(1, 9, dtype="float32")
        x = x.astype("float32")
        wanted = (
            x[: n - 1],
            x[-n:],
            x[n - 2 :],
            x[n - 1],
            x[:n] ** 2,
            (n * 2**30 + 12345) % 1009,
        )
        for ours, value in zip(program(params, buffers, x)[0], wanted, strict=True):
            assert np.asarray(ours).tolist() == np.asarray(value).tolist()
    with pytest.raises(ArgumentError, match="op slice"):
        program(params, buffers, -np.abs(x))


def test_an_empty_selection_leaves_batch_norm_as_it_was(rows):
    program, params, buffers = jf.load_program(rows / "norm_of_some")

    def loss(params):
        y, after = program.train()(params, buffers, -np.ones((8, 2), "float32"))
        return y.sum(), after

    grads, after = jax.grad(loss, has_aux=True)(params)
    jax.tree.map(assert_close, after, buffers)
    assert not any(np.any(grad) for grad in grads.values())


def test_an_error_shows_the_true_shapes(rows):
    program, params, buffers = jf.load_program(rows / "shape_in_the_data")
    with pytest.raises(ArgumentError, match=r"reshape.*\(6,\).*\[4, 2\]"):
        program(params, buffers, np.zeros(6, "float32"), np.array([4, 2], "int32"))


def test_packed_sequences_come_as_a_list_a_pytree_or_with_spare_rows(tmp_path):
    program, params, buffers = jf.load_program(MODELS / "v18/packed")
    (table,) = map(np.asarray, params.values())
    sentences = [[1, 2], [], [3, 3, 4]]
    wanted = np.array([table[ids].sum(0) for ids in sentences])
    words = LoDTensor(np.array([[1], [2], [3], [3], [4]]), [2, 0, 3])
    compiled = jax.jit(lambda words: program(params, buffers, words)[0])
    for found in (
        program(params, buffers, sentences)[0],
        *map(compiled, (words, words.bucketed())),
    ):
        assert_close(np.asarray(found), wanted)
    jf.save_program(program, params, buffers, tmp_path, [words.bucketed()], gradient=False)
    other = LoDTensor.pack([[[4]], [[1]], [[0], [2]]]).bucketed()
    exported, _ = jf.load_program(tmp_path)[0](params, buffers, other)
    assert_close(np.asarray(exported), np.array([table[4], table[1], table[0] + table[2]]))
    assert words.bucketed().mask.tolist() == [True] * 5 + [False] * 27
    assert [x.ravel().tolist() for x in words.bucketed()] == sentences
    with pytest.raises(ArgumentError, match="add up to 6, for 5"):
        program(params, buffers, jax.tree.map(lambda x: np.maximum(x, 1), words))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([0, 2, 3], "not its offset"),
        ([4, -1], "from 0"),
        ([1.5, 1.5], "whole"),
        ([[1], [2, 1]], "add"),
    ],
)
def test_lengths_must_divide_the_rows(lengths, message):
    with pytest.raises(ArgumentError, match=message):
        LoDTensor(np.zeros((3, 2)), lengths)
