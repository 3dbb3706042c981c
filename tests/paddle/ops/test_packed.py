"""Programs on packed sequences against real Paddle, by the rows of `packed/generate.py`."""

import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.errors import ArgumentError
from jaxfluid.paddle import LoDTensor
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


def load(folder, row):
    """The program with its weights, the inputs, Paddle's outputs, and all that was recorded."""
    with np.load(folder / row / "expected.npz") as stored:
        seen = dict(stored)

    def tensor(key):
        lod = [seen[name] for name in sorted(seen) if name.startswith(f"lod/{key}/")]
        return LoDTensor.tree_unflatten(False, (seen[key], lod)) if lod else seen[key]

    def tensors(kind):
        count = sum(name.startswith(f"{kind}/") for name in seen)
        return [tensor(f"{kind}/{index}") for index in range(count)]

    return jf.load_program(folder / row), tensors("input"), tensors("output"), seen


def data(x):
    return x.data if isinstance(x, LoDTensor) else x


def with_data(x, new):
    return LoDTensor.tree_unflatten(False, (new, x.lod)) if isinstance(x, LoDTensor) else new


def assert_same(outputs, expected):
    for index, (ours, theirs) in enumerate(zip(as_tuple(outputs), expected, strict=True)):
        np.testing.assert_equal(getattr(ours, "lod", ()), getattr(theirs, "lod", ()), str(index))
        ours, theirs = np.asarray(data(ours)), data(theirs)
        assert (index, ours.shape, ours.dtype.kind) == (index, theirs.shape, theirs.dtype.kind)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, err_msg=str(index))


@pytest.mark.parametrize("row", rows_in("v18") + rows_in("v26"))
def test_outputs_and_gradients_are_paddles(folder, row):
    (program, params, buffers), inputs, expected, seen = load(folder, row)
    feeds = {f"x{index}": x for index, x in enumerate(inputs)}

    def loss(floats):
        given = [with_data(x, floats.get(name, data(x))) for name, x in feeds.items()]
        ys = as_tuple(program({name: floats[name] for name in params}, buffers, *given)[0])
        terms = (data(ys[index]).ravel() for index in seen.get("differentiated", ()))
        return sum((y @ np.cos(np.arange(y.size)) for y in terms), 0.0), ys

    floats = params | {name: data(x) for name, x in feeds.items() if f"grad/{name}" in seen}
    if "differentiated" not in seen:
        assert_same(loss(floats)[1], expected)
        return
    grads, outputs = jax.grad(loss, has_aux=True)(floats)
    assert_same(outputs, expected)
    assert {name[5:] for name in seen if name.startswith("grad/")} <= grads.keys()
    for name, grad in grads.items():
        wanted = seen.get(f"grad/{name}", 0)
        np.testing.assert_allclose(grad, wanted, rtol=1e-4, atol=2e-5, err_msg=name)
