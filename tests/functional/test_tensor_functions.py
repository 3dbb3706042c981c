from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid.functional import _indexing
from tests.functional.fixtures.cases import CASES, X, listed, weighting

pytestmark = pytest.mark.usefixtures("compile_quickly")
with np.load(Path(__file__).with_name("fixtures") / "paddle33.npz") as archive:
    PADDLE = dict(archive)


@pytest.mark.parametrize("name", CASES)
def test_the_same_call_gives_paddles_values_and_gradients(name):
    call, *arrays = CASES[name]
    moving = {i: x for i, x in enumerate(arrays) if f"{name}/dx{i}" in PADDLE}

    def loss(moving):
        ys = listed(call(F, *(moving.get(i, x) for i, x in enumerate(arrays))))
        assert all(isinstance(y, jax.Array) for y in ys)
        floats = [y for y in ys if y.dtype == np.float32]
        return sum(((y * weighting(y.shape)).sum() for y in floats), jnp.zeros(())), ys

    grads, ys = jax.jit(jax.grad(loss, has_aux=True))(moving)
    found = {f"y{i}": y for i, y in enumerate(ys)} | {f"dx{i}": g for i, g in grads.items()}
    expected = {k.partition("/")[2]: v for k, v in PADDLE.items() if k.startswith(f"{name}/")}
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        np.testing.assert_allclose(found[key], value.astype(dtype), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.split(X, 2), "Cannot split an axis of 3 into 2"),
        (lambda: F.split(X, 0), "Cannot split an axis of 3 into 0"),
        (lambda: F.split(X, [1, 1]), "sizes that add up"),
        (lambda: F.split(X, [5, -1]), "sizes that add up"),
        (lambda: F.gather(X, [3]), "index 3 is outside an axis of size 3"),
        (lambda: F.gather(X, [0.5]), "must hold integers"),
        (lambda: F.gather(X, np.array([2**32])), "does not fit"),
        (lambda: F.gather(X, [[0, 1]]), "use take_along_axis"),
        (lambda: F.gather_nd(X, [[0, 1, 2]]), "3 indices"),
        (lambda: F.take_along_axis(X, [0], 1), "must have the rank"),
        (lambda: F.put_along_axis(X, [[0]], 1.0, 1, "max"), "Unknown reduce"),
        (lambda: F.reshape(X, [5, -1]), r"Cannot reshape an array of shape \(3, 4\) to \[5, -1\]"),
        (lambda: F.topk(X, 5), "cannot take 5 values from an axis of 4"),
        (lambda: jax.jit(F.topk)(X, 2), "cannot be traced"),
        (lambda: jax.jit(F.one_hot)(np.array([1])), "Give num_classes"),
        (lambda: F.pad(X, [0, 0, -3, -2]), "cuts off more"),
        (lambda: F.max_pool1d(X[None], 7, 1), "Use a larger input"),
        (lambda: F.index_put(X, [X[0] > 0], 1.0), "does not fit"),
        (lambda: F.index_put(X, [np.ones(3, bool), np.ones(4, bool)], 1.0), "chooses 3 places"),
        (lambda: F.scatter(X, [-4], X[:1]), "index -4 is outside"),
        (lambda: F.scatter(X, [0, 1], np.zeros((4, 2))), "not a row of"),
        (lambda: F.scatter(X, [0, 1], X[:1]), "not a row of"),
        (lambda: F.scatter(X[0], [0, 1], X[:2]), "not a row of"),
        (lambda: F.std(X, 5), "has no axis 5"),
        (lambda: F.split(X, 2, 7), "has no axis 7"),
        (lambda: F.expand(X[0], [-1, 4]), "has no axis"),
        (lambda: F.clip(X, 2, 1), "above its max"),
        (lambda: F.one_hot([4], 4), "id 4 is outside"),
        (lambda: F.floor_divide(1, 0), "divided by zero"),
        (lambda: jax.jit(F.sequence_mask)(np.array([1])), "Give a maxlen"),
        (lambda: jf.to_static(lambda i: F.gather(X, i))(np.array([7])), "index 7 is outside"),
    ],
)
def test_what_paddle_refuses_is_refused(call, words):
    with pytest.raises(jf.JaxfluidError, match=words):
        call()


def test_k_may_be_an_array():
    np.testing.assert_array_equal(F.topk(X, jnp.array([2]))[0], -np.sort(-X)[:, :2])


def test_an_export_refuses_a_window_that_only_fits_by_rounding(tmp_path):
    spec, x = [jf.InputSpec([1, 3, None], "float32")], X[None]
    jf.save_program(lambda x: F.max_pool1d(x, 4), {}, {}, tmp_path / "export", spec)
    program = jf.load_program(tmp_path / "export")[0]
    np.testing.assert_array_equal(program({}, {}, x)[0], x.max(-1, keepdims=True))
    with pytest.raises(jf.JaxfluidError, match="window of 4 for 3 elements"):
        program({}, {}, x[..., :3])


def test_a_shape_may_be_a_number_and_an_empty_axis_has_no_slices():
    assert F.reshape(X, -1).shape == (12,) and F.unbind(X[:0]) == []


@pytest.mark.parametrize(("axis", "fitting", "other"), [(0, 1, 2), (None, 2, 1)])
def test_an_exported_squeeze_never_gives_another_rank(tmp_path, axis, fitting, other):
    spec = [jf.InputSpec([None, 4], "float32")]
    jf.save_program(lambda x: F.squeeze(x, axis), {}, {}, tmp_path / "export", spec)
    program = jf.load_program(tmp_path / "export")[0]
    np.testing.assert_array_equal(
        program({}, {}, X[:fitting])[0], X[:fitting].squeeze(), strict=True
    )
    with pytest.raises(jf.JaxfluidError, match="squeeze would give another rank"):
        program({}, {}, X[:other])


def test_a_free_size_is_cut_into_rows_if_it_divides(tmp_path):
    spec, x = [jf.InputSpec([None], "float32")], np.arange(6, dtype="float32")
    jf.save_program(lambda x: F.reshape(x, [-1, 3]), {}, {}, tmp_path / "export", spec)
    program = jf.load_program(tmp_path / "export")[0]
    np.testing.assert_array_equal(program({}, {}, x)[0], x.reshape(2, 3), strict=True)
    with pytest.raises(jf.JaxfluidError, match="Cannot reshape 5 elements"):
        program({}, {}, x[:5])


def test_an_axis_may_be_an_array_and_short_lengths_do_not_wrap():
    assert F.squeeze(X[None, :, None], jnp.array([0, 2])).shape == X.shape
    np.testing.assert_array_equal(F.gather(X, [1], jnp.array([1])), X[:, [1]])
    assert F.sequence_mask(np.uint8([200, 250]), 300).sum(1).tolist() == [200, 250]


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("low", [-(2**31), 2**30])
def test_the_mean_of_integers_is_exact_where_their_sum_would_wrap(axis, low):
    x = np.random.default_rng(0).integers(low, 2**31, (7, 300))
    expected = np.trunc(x.mean(axis, keepdims=True))
    np.testing.assert_array_equal(F.mean(x, axis, keepdim=True), expected)
    (rows,) = jax.export.symbolic_shape("rows")
    function = jax.jit(lambda x: F.mean(x, axis, True))
    exported = jax.export.export(function)(jax.ShapeDtypeStruct((rows, 300), np.int32))
    np.testing.assert_array_equal(exported.call(x.astype(np.int32)), expected)


@pytest.mark.parametrize(
    "write",
    [
        F.scatter,
        lambda x, places, rows: F.index_put(x, [places], rows),
        lambda x, places, rows: F.put_along_axis(x, places[:, None], rows, 0),
    ],
)
@pytest.mark.parametrize("branch", ["cpu", "default"])
def test_the_last_of_equal_places_wins(write, branch, monkeypatch):
    if branch == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("only a CPU writes in order")
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, **ways: ways[branch](*args))
    monkeypatch.setattr(_indexing, "_assign", _indexing._assign.__wrapped__)  # so nothing is cached
    rng = np.random.default_rng(0)
    places, rows = rng.integers(-50, 50, 20_000), rng.random((20_000, 4), np.float32)
    expected, winners = np.zeros((50, 4), np.float32), {}
    for i, place in enumerate(places):
        expected[place], winners[place % 50] = rows[i], i
    found, backward = jax.vjp(lambda rows: write(np.zeros_like(expected), places, rows), rows)
    np.testing.assert_array_equal(found, expected)
    assert set(np.flatnonzero(backward(np.ones_like(expected))[0][:, 0])) == set(winners.values())


def test_a_small_write_needs_no_memory_of_the_arrays_size():
    write = jax.jit(lambda x, i: F.put_along_axis(x, i, 1.0, 1), donate_argnums=0)
    compiled = write.lower(jnp.zeros((64, 10_000)), jnp.ones((64, 1), int)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000


@pytest.mark.parametrize("dtype", ["uint8", "uint32"])
def test_an_index_may_be_unsigned(dtype):
    x, index = np.arange(3.0), np.array([1], dtype)
    assert F.gather(x, index).tolist() == [1] and F.index_put(x, [index], 7.0).tolist() == [0, 7, 2]
    with pytest.raises(jf.JaxfluidError, match="index 3 is outside"):
        F.gather(x, index + 2)


def test_no_index_and_an_empty_one_write_everything_and_nothing():
    assert F.index_put(np.zeros(2), [], 7.0).tolist() == [7, 7]
    assert F.index_put(np.zeros(2), [np.zeros(0, int)], 7.0).tolist() == [0, 0]


def test_writes_along_an_axis_export_with_any_batch(tmp_path):
    def move(x, index):
        return F.put_along_axis(x, index, F.take_along_axis(x, index[:, ::-1], 1), 1)

    spec = [jf.InputSpec(["n", 3], "float32"), jf.InputSpec(["n", 2], "int32")]
    jf.save_program(move, {}, {}, tmp_path / "export", spec)
    x, index = np.arange(6, dtype="f").reshape(2, 3), np.array([[0, 2], [1, 0]])
    found, _ = jf.load_program(tmp_path / "export")[0]({}, {}, x, index)
    assert found.tolist() == [[2, 1, 0], [4, 3, 5]]
