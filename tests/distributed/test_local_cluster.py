import os
import subprocess
import sys

import numpy as np
import pytest

import jaxfluid as jf
from tests.tdm.project import write_project

pytestmark = pytest.mark.slow


def test_two_workers_with_a_sharded_table_match_one_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = write_project(tmp_path)
    uneven = ["dataset.clicks.batch_size=67"]
    keys = ["class=local_cluster_train", "worker_num=2", "mesh.shard_tables=true"]
    options = [f"--set={key}" for key in uneven + [f"runner.learn.{key}" for key in keys]]
    done = subprocess.run(
        [sys.executable, "-m", "jaxfluid.cli", "train", config, *options],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("epoch 2 done") == done.stdout.count("Searched") == 1

    resumed = jf.tdm.train(config, uneven, resume=True, quiet=True)
    elsewhere = ["runner.learn.save_checkpoint_path=alone", "mode=learn"]
    alone = jf.tdm.train(config, uneven + elsewhere, quiet=True)
    assert resumed.context["checkpoints"] == []  # so its history is the workers'
    losses = [[record["loss"] for record in run.history] for run in (resumed, alone)]
    np.testing.assert_allclose(*losses, atol=1e-5)
