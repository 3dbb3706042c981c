"""Detection ops on boxes with LoD, by the rows that `detection/generate.py` exported and ran."""

import collections
import functools
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.errors import ArgumentError
from tests.paddle.program.whole_models import quick_jit

pytestmark = pytest.mark.usefixtures("compile_quickly")
ARCHIVES = sorted(Path(__file__).with_name("detection").glob("*.tar.xz"))
Case = collections.namedtuple("Case", "program run inputs expected")


def rows_of(path):
    with tarfile.open(path) as archive:
        return {f"{path.name[:3]}/{name.partition('/')[0]}" for name in archive.getnames()}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Gives a row's program, a compiled function that runs it, its inputs and Paddle's results."""
    folder = tmp_path_factory.mktemp("detection")
    for path in ARCHIVES:
        with tarfile.open(path) as archive:
            for member in archive:
                file = folder / path.name[:3] / member.name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())

    @functools.cache
    def load(row):
        with np.load(folder / row / "expected.npz") as stored:
            expected = dict(stored)
        inputs = []
        while (x := expected.pop(f"input/{len(inputs)}", None)) is not None:
            lengths = expected.pop(f"lod/input/{len(inputs)}/0", None)
            inputs.append(x if lengths is None else jf.paddle.LoDTensor(x, lengths))
        program = jf.load_program(folder / row, padded=True)[0]
        varied = [i for i in range(len(inputs)) if f"grad/x{i}" in expected]
        expected.pop("differentiated", None)
        compiled = quick_jit(functools.partial(results, program, varied))
        return Case(program, lambda *xs: trimmed(jax.device_get(compiled(*xs))), inputs, expected)

    return load


def results(program, varied, *inputs):
    """The outputs, and the gradients for the inputs at `varied`, under the generator's names."""

    def forward(floats):
        ys = program({}, {}, *(floats.get(i, x) for i, x in enumerate(inputs)))[0]
        return list(ys) if isinstance(ys, tuple) else [ys]

    def total(floats):
        ys = forward(floats)
        arrays = [jax.tree.leaves(y)[0].ravel() for y in ys]
        return sum(y @ np.cos(np.arange(y.size), dtype="float32") for y in arrays), ys

    floats = {i: inputs[i] for i in varied}
    grads, ys = (
        jax.grad(total, has_aux=True, allow_int=True)(floats) if varied else ({}, forward({}))
    )
    seen = {f"grad/x{i}": jax.tree.leaves(grad)[0] for i, grad in grads.items()}
    return seen | {f"output/{index}": y for index, y in enumerate(ys)}


def trimmed(seen):
    """Arrays in Paddle's shapes, with their LoD beside them."""

    def real(y):
        if isinstance(y, jf.paddle.Padded):
            return y.data[tuple(map(slice, y.sizes))]
        return np.asarray(y)

    lod = {f"lod/{name}/0": real(y.lod[0]) for name, y in seen.items() if getattr(y, "lod", ())}
    return lod | {name: real(y) for name, y in seen.items()}


@pytest.mark.parametrize("row", sorted(row for path in ARCHIVES for row in rows_of(path)))
def test_outputs_and_gradients_are_paddles(load, row):
    _, run, inputs, expected = load(row)
    seen = run(*inputs)
    for name, value in expected.items():
        # Paddle 2 also leaves LoD on results that come with their counts.
        if row.startswith("v18") or not name.startswith("lod/"):
            ours = np.asarray(seen[name])
            assert (name, ours.shape, ours.dtype.kind) == (name, value.shape, value.dtype.kind)
            np.testing.assert_allclose(ours, value, rtol=1e-4, atol=2e-5, err_msg=name)


def test_no_detection_at_all_is_one_sequence_of_minus_one(load):
    _, run, (boxes, scores), _ = load("v18/multiclass_nms")
    seen = run(boxes, 0 * scores)
    assert (seen["output/0"].tolist(), seen["lod/output/0/0"].tolist()) == ([[-1]], [1])


def test_no_detection_is_no_rows_where_there_is_an_index(load):
    _, run, (boxes, scores), _ = load("v18/matrix_nms")
    seen = run(boxes, 0 * scores)
    assert (seen["output/0"].shape, seen["lod/output/0/0"].tolist()) == ((0, 6), [0, 0])


def test_an_image_without_proposals_gets_a_box_of_zeros_since_paddle_2(load):
    def shrunk(row):
        _, run, (scores, deltas, *others), _ = load(row)
        return run(scores, deltas - 999, *others)

    assert shrunk("v18/proposals")["lod/output/0/0"].tolist() == [0, 0]
    seen = shrunk("v26/two_stages")
    assert (seen["output/0"].tolist(), seen["output/2"].tolist()) == ([[0] * 4] * 2, [1, 1])


def test_boxes_must_be_those_of_the_images(load):
    program, _, (boxes, info), _ = load("v18/box_clip")
    with pytest.raises(ArgumentError, match="There are 2 images, but the boxes are those of 3"):
        program({}, {}, jf.paddle.LoDTensor(boxes.data, [1, 1, 3]), info)
