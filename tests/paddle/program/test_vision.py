"""The smallest model of each family in `paddle.vision.models`, exported by a live Paddle."""

import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfluid as jf
from tests.paddle.formats.test_live import PYTHONS

pytestmark = pytest.mark.skipif(not PYTHONS, reason="needs Paddle: run `make test-paddle`")

MODELS = """
    LeNet alexnet vgg11 resnet18 resnext50_32x4d wide_resnet50_2 mobilenet_v1 mobilenet_v2
    mobilenet_v3_small densenet121 googlenet inception_v3 shufflenet_v2_x0_25 shufflenet_v2_swish
    squeezenet1_1
""".split()  # noqa: SIM905


@pytest.fixture(scope="module", params=PYTHONS)
def exports(request, tmp_path_factory):
    version = "from importlib.metadata import version; assert version('paddlepaddle') >= '2'"
    if subprocess.run([request.param, "-c", version], capture_output=True).returncode:
        pytest.skip("this Paddle has no paddle.vision")
    folder = tmp_path_factory.mktemp("vision")
    command = [request.param, Path(__file__).with_name("export_vision.py"), folder, *MODELS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    yield folder
    shutil.rmtree(folder)  # over a gigabyte


@pytest.mark.parametrize("name", MODELS)
def test_the_output_is_paddles(exports, name, record_property):
    program, params, buffers = jf.load_program(exports / name)
    with np.load(exports / f"{name}.npz") as stored:
        x, expected = stored["x"], stored["ys"]
    outputs = jax.tree.leaves(program(params, buffers, x)[0])
    for ours, theirs in zip(outputs, expected, strict=True):
        assert ours.shape == theirs.shape
        assert np.abs(theirs[0] - theirs[1]).max() > 0.01 * np.ptp(theirs), "the input is lost"
        error = float(np.abs(ours - theirs).max() / np.ptp(theirs))
        record_property("error", error)
        assert error < 1e-4
