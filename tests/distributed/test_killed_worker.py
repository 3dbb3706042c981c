import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import jaxfluid as jf
from tests.distributed import worker

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("compile_quickly")
def test_uneven_shares_outlive_a_signal_and_a_killed_worker(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAXFLUID_COORDINATOR": address,
        "JAXFLUID_PROCESSES": "2",
        "JAXFLUID_TIMEOUT": "8",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, worker.__file__, tmp_path],
            env=env | {"JAXFLUID_PROCESS_ID": number},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for number in "01"
    ]
    try:
        alone = worker.trainer(None)
        alone.run()
        first, second = (process.communicate(timeout=200)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [1, -signal.SIGKILL], first + second
    assert "--resume" in first
    stops = [re.search(r"stopped=True step=\d+ signal=15", text)[0] for text in (first, second)]
    assert stops[0] == stops[1]
    if sys.platform == "linux":
        assert all("listening=['127.0.0.1']" in text for text in (first, second))
    assert "epoch 2 done" in first
    assert "epoch" not in second

    resumed = worker.trainer(tmp_path)
    resumed.run(resume=True)
    assert "Resumed from" in capsys.readouterr().out
    losses = [[record["loss"] for record in run.history] for run in (resumed, alone)]
    np.testing.assert_allclose(*losses, atol=1e-5)

    program, params, buffers = jf.load_program(tmp_path / "programs" / "2")
    error = np.mean((program(params, buffers, worker.IDS)[0] - worker.TARGETS) ** 2)
    evaluations = [record["loss"] for record in alone.history if record["kind"] == "eval"]
    np.testing.assert_allclose(error, evaluations[2], atol=1e-5)
