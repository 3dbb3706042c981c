"""Which GPUs each process is told to use. The choice is made before JAX looks for any."""

import os
import socket
import subprocess
import sys

import pytest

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
