import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.sharding import Layout, place_batch

pytestmark = pytest.mark.slow


def test_on_four_simulated_devices():
    # JAX fixes its devices when it starts, so these tests need a process of their own.
    tests = Path(__file__).with_name("on_four_devices.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_one_device_leaves_arrays_alone():
    tree, layout = {"table": np.ones((3, 2))}, Layout(1, shard_tables=True)
    assert layout.place(tree, ["table"]) is tree
    assert place_batch(tree, layout) is tree


@pytest.mark.parametrize(("platform", "extra"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_an_absent_platform_names_its_extra(platform, extra):
    if jax.default_backend() == platform:
        pytest.skip(f"this machine has a {platform}")
    with pytest.raises(jf.JaxfluidError, match=rf"jaxfluid\[{extra}\]"):
        jf.init(jf.nn.Linear(2, 2), jax.random.key(0), mesh=Layout(platform=platform))


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        (0, "asks for 0 devices"),
        (10_000, "asks for 10000 devices"),
        ("gpu", "mesh must be"),
        (True, "mesh must be"),
        (Layout(platform="npu"), "platform must be"),
        (
            Layout(shard_tables=["wieght"]),
            "'wieght', which is no table. The sparse tables are weight",
        ),
    ],
)
def test_a_bad_setting_is_refused(mesh, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        jf.init(jf.nn.Embedding(4, 2, sparse=True), jax.random.key(0), mesh=mesh)
