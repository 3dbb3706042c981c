"""Programs on packed sequences against real Paddle, by the rows of `packed/generate.py`."""

import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.errors import ArgumentError
from jaxfluid.paddle import LoDTensor, Padded
from tests.conftest import OPTIMISED
from tests.functional.test_sequences import best_tags, gru_states
from tests.paddle.program.whole_models import as_tuple, quick_jit

pytestmark = pytest.mark.usefixtures("compile_quickly")
ARCHIVES = {p.name[:3]: p for p in sorted(Path(__file__).with_name("packed").glob("*.tar.xz"))}


def rows_in(release):
    with tarfile.open(ARCHIVES[release]) as archive:
        return sorted({f"{release}/{name.partition('/')[0]}" for name in archive.getnames()})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    for release, path in ARCHIVES.items():
        with tarfile.open(path) as archive:
            for member in archive:
                (file := folder / release / member.name).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
    return folder


def load(folder, row, **options):
    """The program with its weights, the inputs, Paddle's outputs, and all that was recorded."""
    with np.load(folder / row / "expected.npz") as stored:
        seen = dict(stored)

    def tensor(key):
        lod = [seen[name] for name in sorted(seen) if name.startswith(f"lod/{key}/")]
        return LoDTensor.tree_unflatten(False, (seen[key], lod)) if lod else seen[key]

    def tensors(kind):
        count = sum(name.startswith(f"{kind}/") for name in seen)
        return [tensor(f"{kind}/{index}") for index in range(count)]

    return jf.load_program(folder / row, **options), tensors("input"), tensors("output"), seen


def data(x):
    return x.data if isinstance(x, LoDTensor | Padded) else x


def exact(y):
    """An output's values without padding, and its lengths."""
    if isinstance(y, Padded):
        values = np.asarray(y.data)[tuple(slice(int(size)) for size in y.sizes)]
        return values, [exact(level)[0].tolist() for level in y.lod]
    return np.asarray(y), [np.asarray(level).tolist() for level in getattr(y, "lod", ())]


def assert_same(outputs, expected):
    for index, (y, wanted) in enumerate(zip(as_tuple(outputs), expected, strict=True)):
        (ours, lod), theirs = exact(y), data(wanted)
        if isinstance(y, LoDTensor) and len(theirs) > len(ours):  # ctc_align's row of -1
            ours = y.data[: len(theirs)]
        assert (index, lod) == (index, exact(wanted)[1])
        assert (index, ours.shape, ours.dtype.kind) == (index, theirs.shape, theirs.dtype.kind)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, err_msg=str(index))


def with_spare_rows(x):
    return x.bucketed(x.shape[0] + 3) if isinstance(x, LoDTensor) else x


@pytest.mark.parametrize("row", rows_in("v18") + rows_in("v26"))
def test_outputs_and_gradients_are_paddles(folder, row):
    (program, params, buffers), inputs, expected, seen = load(folder, row, padded=True)
    inputs = {f"x{index}": with_spare_rows(x) for index, x in enumerate(inputs)}
    floats = {name: x for name, x in inputs.items() if f"grad/{name}" in seen}

    def loss(weights, floats):
        ys = as_tuple(program(weights, buffers, *(inputs | floats).values())[0])
        used = seen.get("differentiated", ())
        terms = (data(ys[i])[tuple(map(slice, expected[i].shape))].ravel() for i in used)
        return sum((y @ np.cos(np.arange(y.size)) for y in terms), 0.0), ys

    run = jax.grad(loss, (0, 1), has_aux=True, allow_int=True) if floats or params else loss
    grads, outputs = quick_jit(run)(params, floats)
    assert_same(outputs, expected)
    for name in (name[5:] for name in seen if name.startswith("grad/")):
        grad, wanted = np.asarray(data((grads[0] | grads[1])[name])), seen[f"grad/{name}"]
        np.testing.assert_allclose(grad[: len(wanted)], wanted, rtol=1e-4, atol=2e-5, err_msg=name)
        assert not grad[len(wanted) :].any()


@pytest.mark.parametrize("row", rows_in("v18") if OPTIMISED else ["v18/pad", "v18/pool_nested"])
def test_a_plain_call_gives_paddles_shapes(folder, row):
    (program, params, buffers), inputs, expected, _ = load(folder, row)
    outputs = as_tuple(program(params, buffers, *inputs)[0])
    assert [y.shape for y in outputs] == [y.shape for y in expected]
    assert_same(outputs, expected)


def random_sentences(random, count):
    return [random.integers(0, 12, (n, 1)) for n in random.integers(0, 9, count)]


@pytest.mark.slow
def test_a_tagger_compiles_a_few_times_for_200_batches(folder):
    (program, params, buffers), *_ = load(folder, "v18/tagger")
    w, random = jax.device_get(params), np.random.default_rng(0)

    def scores(sentence):
        x, states = w["embedding_0.w_0"][sentence[:, 0]], []
        for i, order in enumerate([slice(None), slice(None, None, -1)]):
            gates = x @ w[f"fc_{i}.w_0"] + w[f"fc_{i}.b_0"] + w[f"gru_{i}.b_0"]
            states.append(gru_states(gates[order], w[f"gru_{i}.w_0"])[order])
        return np.hstack(states) @ w["fc_2.w_0"] + w["fc_2.b_0"]

    for count in random.integers(12, 40, 200):
        sentences = random_sentences(random, count)
        (tags, found), _ = program(params, buffers, sentences)
        assert tags.lengths.tolist() == list(map(len, sentences))
        chosen = random.integers(count)
        wanted = scores(sentences[chosen])
        np.testing.assert_allclose(found.tolist()[chosen], wanted, atol=1e-5)
        assert tags.tolist()[chosen].ravel().tolist() == best_tags(wanted, w["crfw"])
    assert program.trace_count <= 4


def test_a_click_model_compiles_a_few_times_for_200_batches(folder):
    (program, params, buffers), inputs, (wanted,), _ = load(folder, "v18/click_model")
    known, random = [inputs[0].tolist(), inputs[1].tolist()], np.random.default_rng(0)
    for count in random.integers(12, 40, 200):
        slots = [random_sentences(random, count) + own for own in known]
        dense = np.vstack([random.normal(size=(count, 2)), inputs[2]])
        clicks, _ = program(params, buffers, *slots, dense)
        np.testing.assert_allclose(np.asarray(clicks)[count:], wanted, atol=1e-5)
    assert program.trace_count <= 4


def test_the_layer_before_a_gru_can_still_be_fetched(folder):
    (program, params, buffers), (words,), _, _ = load(folder, "v18/tagger", fetch="fc_0.tmp_1")
    rows = np.asarray(params["embedding_0.w_0"])[words.data[:, 0]]
    wanted = rows @ np.asarray(params["fc_0.w_0"]) + np.asarray(params["fc_0.b_0"])
    np.testing.assert_allclose(exact(program(params, buffers, words)[0])[0], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("row", "place", "bad", "words"),
    [
        ("reset", 2, np.int32([0, 9, 8]), "offsets must rise from 0"),
        ("scatter", 0, np.zeros((3, 3), "float32"), "number of sequences, 4, is not"),
        ("pool_ties", 0, np.zeros((5, 1), "float32"), "LoDTensor"),
        ("lstmp", 0, LoDTensor(np.zeros((5, 12), "float32"), [[1], [5]]), "one level"),
    ],
)
def test_inputs_that_do_not_fit_are_an_error(folder, row, place, bad, words):
    (program, params, buffers), inputs, _, _ = load(folder, f"v18/{row}")
    inputs[place] = bad
    with pytest.raises(ArgumentError, match=words):
        program(params, buffers, *inputs)
