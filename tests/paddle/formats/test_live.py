"""The way back, in each Paddle whose Python is in JAXFLUID_PADDLE_PYTHONS (joined by colons)."""

import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from jaxfluid.paddle.formats import _pickle
from tests.paddle.formats.kinds import KINDS

PYTHONS = list(filter(None, os.environ.get("JAXFLUID_PADDLE_PYTHONS", "").split(os.pathsep)))
pytestmark = pytest.mark.skipif(not PYTHONS, reason="needs Paddle: run `make test-paddle`")


class Net(nn.Layer):
    def setup(self):
        self.conv = nn.Conv2D(2, 3, 3)
        self.norm = nn.BatchNorm(3)
        self.fc = nn.Linear(12, 4)

    def __call__(self, x):
        return self.fc(self.norm(self.conv(x)).reshape(-1, 12))


@pytest.fixture(scope="module", params=PYTHONS)
def run(request, tmp_path_factory):
    """Our output, and all that one Paddle computed and read from our files."""
    folder, model, random = tmp_path_factory.mktemp("live"), Net(), np.random.default_rng(0)
    params, buffers = jax.tree.map(
        lambda array: random.uniform(0.1, 1, array.shape).astype("float32"),
        jf.init(model, jax.random.key(0)),
    )
    x, state = random.normal(size=(5, 2, 4, 4)).astype("float32"), params | buffers
    np.save(folder / "x.npy", x)
    jf.paddle.save(state, folder / "net.pdparams")
    jf.paddle.save(state, folder / "net.pdiparams", model=model)
    jf.paddle.save_params(state, folder / "weights", model=model)
    jf.paddle.save(KINDS, folder / "kinds.pdparams")
    jf.paddle.save_params(KINDS, folder / "kinds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pickle, "MAX_PROTOCOL_2_BYTES", 0)
        jf.paddle.save(state, folder / "protocol4.pdparams")
    command = [request.param, Path(__file__).with_name("in_paddle.py"), folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    with np.load(folder / "seen.npz") as seen:
        return jf.apply(model, params, buffers, x, training=False)[0], dict(seen)


def test_paddles_layers_give_our_output(run):
    ours, seen = run
    for name in {"net", "protocol4", "folder"} | (seen.keys() & {"combined"}):
        np.testing.assert_allclose(seen[name], ours, rtol=1e-5, atol=1e-5, err_msg=name)


def test_paddle_reads_every_kind_of_array_exactly(run):
    seen = {name: array for name, array in run[1].items() if "/" in name}
    assert {f"pickle/{key}" for key in KINDS} <= seen.keys()
    for name, array in seen.items():
        written = KINDS[name.partition("/")[2]]
        written = written.view("uint16") if name.endswith("bfloat16") else written
        np.testing.assert_array_equal(array, written, err_msg=name, strict=True)
