"""Each Paddle runs its own exports, with their weights and with those that were tuned here."""

import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfluid as jf
from tests.paddle.formats.test_live import PYTHONS
from tests.paddle.program.whole_models import MODELS, as_tuple, assert_close, expected

pytestmark = pytest.mark.skipif(not PYTHONS, reason="needs Paddle: run `make test-paddle`")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=PYTHONS)
def paddle(request):
    """A Python with Paddle, and the name of the fixtures that this Paddle wrote."""
    release = run(request.param, "-c", "import paddle; print(paddle.__version__)").split()[-1]
    return request.param, {"1": "v18", "2": "v26", "3": "v33"}[release[0]]


def assert_paddle_gives(ours, python, folder, feeds):
    np.savez(folder / "in.npz", **feeds)
    run(python, Path(__file__).with_name("run_in_paddle.py"), folder)
    with np.load(folder / "out.npz") as paddles:
        for output, wanted in zip(ours, paddles.values(), strict=True):
            assert_close(output, wanted)


def test_the_exports_among_the_reference_files_match(paddle, shared_data, tmp_path):
    (python, version), random = paddle, np.random.default_rng(0)
    exports = sorted((shared_data / "paddle-files").glob(f"{version}_*/infer"))
    assert exports
    for export in exports:
        folder = shutil.copytree(export, tmp_path / export.parent.name)
        folder.chmod(0o755)
        program, params, buffers = jf.load_program(folder)
        feeds = {
            spec.name: random.uniform(0, 3, (2, *spec.shape[1:])).astype(spec.dtype)
            for spec in program.model.input_spec
        }
        assert_paddle_gives(as_tuple(program(params, buffers, **feeds)[0]), python, folder, feeds)


def test_paddle_runs_the_tuned_weights(paddle, tmp_path):
    python, version = paddle
    for name in ["convnet"] if version == "v18" else ["convnet", "text"]:
        model, folder = f"{version}/{name}", tmp_path / name
        program, params, buffers = jf.load_program(MODELS / model)
        feeds, optimizer = expected(model, "in/"), jf.optimizer.Adam(0.1)
        state = jf.TrainState.create(params, buffers, optimizer, jax.random.key(0))
        step = jf.minimize(program, lambda net, x: (as_tuple(net(**x))[0] ** 2).sum(), optimizer)
        state, _ = step(state, feeds)
        tuned = state.params | state.buffers
        if version == "v18":
            jf.paddle.save_params(tuned, folder, model=program)
            shutil.copy(MODELS / model / "__model__", folder)
        else:
            shutil.copytree(MODELS / model, folder)
            jf.paddle.save(tuned, folder / "model.pdiparams", model=program)
        ours = as_tuple(program(state.params, state.buffers, **feeds)[0])
        assert not np.allclose(ours[0], expected(model, "eval/out/")["0"], atol=1e-2)
        assert_paddle_gives(ours, python, folder, feeds)
