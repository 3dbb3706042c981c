"""Which GPUs each process is told to use. The choice is made before JAX looks for any."""

import os
import socket
import subprocess
import sys

import jax
import pytest

import jaxfluid as jf
from jaxfluid.cli._commands import _run_local_cluster
from tests.conftest import configured
from tests.tdm.project import write_project

pytestmark = pytest.mark.slow

SCRIPT = """
import socket, sys, jax, jaxfluid as jf
socket.gethostname = lambda: sys.argv[3]
jf.distributed.initialize(sys.argv[1], 3, int(sys.argv[2]))
print(jax.config.values["jax_cuda_visible_devices"])
"""


@pytest.mark.parametrize(
    ("hosts", "variable", "values", "expected"),
    [
        ("aba", "UNUSED", "000", ["0", "all", "1"]),
        ("aaa", "CUDA_VISIBLE_DEVICES", ["0", "1,2", "1,2"], ["all", "0", "1"]),
        ("aaa", "JAX_LOCAL_DEVICE_IDS", ["2,3", "1", "1"], ["2,3", "1", "1"]),
    ],
)
def test_processes_that_see_the_same_gpus_take_one_each(hosts, variable, values, expected):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, address, str(i), host],
            env=os.environ | {"JAX_PLATFORMS": "cpu", variable: value},
            stdout=subprocess.PIPE,
            text=True,
        )
        for i, (host, value) in enumerate(zip(hosts, values, strict=True))
    ]
    try:
        assert [worker.communicate(timeout=120)[0].strip() for worker in workers] == expected
    finally:
        for worker in workers:
            worker.kill()


def test_a_local_cluster_on_the_cpu_leaves_the_gpus_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = ["class=local_cluster_train", "worker_num=2", "device=cpu"]
    options = [f"--set=runner.learn.{key}" for key in keys]
    done = subprocess.run(
        [sys.executable, "-m", "jaxfluid.cli", "train", write_project(tmp_path), *options],
        # A worker that tried to open a GPU would fail, here or on a machine with only one.
        env=os.environ | {"JAX_PLATFORMS": "cuda", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and "epoch 2 done" in done.stdout, done.stderr


def test_a_process_without_a_gpu_of_its_own_says_so(monkeypatch):
    def devices(platform):
        raise RuntimeError("Unable to initialize backend 'cuda': no supported devices found")

    monkeypatch.setattr(jax, "devices", devices)
    with (
        configured(jax_cuda_visible_devices="1"),
        pytest.raises(jf.JaxfluidError, match="given GPU 1.*one process for each GPU"),
    ):
        jf.sharding.Layout().mesh  # noqa: B018


@pytest.mark.parametrize(
    ("devices", "cpu"),
    [
        (["learn.device=cpu"], True),
        (["look.device=cpu"], False),
        (["learn.device=cpu", "look.device=gpu"], False),
    ],
)
def test_workers_keep_the_gpus_unless_training_asks_for_the_cpu(
    tmp_path, monkeypatch, devices, cpu
):
    monkeypatch.chdir(tmp_path)
    given, keys = {}, ["learn.class=local_cluster_train", "learn.worker_num=2", *devices]
    monkeypatch.setattr(jf.distributed, "launch", lambda *_, **options: given.update(options))
    _run_local_cluster(write_project(tmp_path), [f"runner.{key}" for key in keys], [])
    assert given["cpu"] is cpu
