"""Small models of the kinds that people deploy, against what Paddle computed from them.

Each has the data-dependent part of its namesake around a toy backbone: see `deployed/generate.py`.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxfluid as jf
from tests.conftest import OPTIMISED

pytestmark = pytest.mark.usefixtures("compile_quickly", "compile_once")
ARCHIVES = Path(__file__).with_name("deployed")
DETECTORS = ["ppyoloe", "picodet", "ssd", "faster_rcnn"]
OTHERS = ["slanet", "fastspeech2", "log_mel"]
MODELS = [f"v33/{name}" for name in (*DETECTORS, "mask_rcnn", *OTHERS)] + ["v18/ssd", "v26/slanet"]
if OPTIMISED:  # These compile slowly, and the others have all their parts.
    MODELS += [f"v26/{name}" for name in (*DETECTORS, "mask_rcnn", "fastspeech2", "log_mel")]
    MODELS += ["v18/faster_rcnn", "v18/mask_rcnn"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    for path in ARCHIVES.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in archive:
                file = folder / path.name.partition(".")[0] / member.name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
    return folder


def cases_of(model):
    """For each call of Paddle's, its arrays by kind ("in", "out" or "lod") and then by name."""
    cases = {}
    with np.load(model / "expected.npz") as stored:
        for key, array in stored.items():
            case, kind, name = key.split("/")
            cases.setdefault(case, {"in": {}, "out": {}, "lod": {}})[kind][name] = array
    return list(cases.values())


def assert_same(ours, paddles, message):
    ours = np.asarray(ours)
    assert (ours.shape, ours.dtype.kind) == (paddles.shape, paddles.dtype.kind), message
    np.testing.assert_allclose(ours, paddles, rtol=1e-4, atol=1e-4, err_msg=message)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_outputs_have_paddles_shapes_and_values(folder, model):
    program, params, buffers = jf.load_program(folder / model)
    for number, case in enumerate(cases_of(folder / model)):
        outputs, _ = program(params, buffers, **case["in"])
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        assert len(outputs) == len(case["out"])
        for index, ours in enumerate(outputs):
            assert_same(ours, case["out"][str(index)], f"case {number}, output {index}")
        for index, lengths in case["lod"].items():
            assert [level.tolist() for level in outputs[int(index)].lod] == lengths.tolist()
