import json
import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jax
import pytest

from jaxfluid.trainer._report import Reporter
from tests.tdm.project import DIALECTS, write_project

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")


def test_help_and_version_import_nothing_slow():
    code = """
import contextlib, sys
from jaxfluid.cli import main

commands = ["", "demo", "train", "infer", "inspect", "convert", "tdm"]
commands += [f"tdm {name}" for name in ("fit", "evaluate", "recommend", "build-tree")]
for line in [*(f"{command} --help" for command in commands), "--version"]:
    with contextlib.suppress(SystemExit):
        main(line.split())
print(sorted({"jax", "numpy", "pyarrow", "pydantic"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout.count("Usage: jaxfluid"), done.stderr) == (11, "")
    *_, versions, imported = done.stdout.splitlines()
    assert versions == f"jaxfluid {version('jaxfluid')} (JAX {jax.__version__})"
    assert imported == "[]"


def test_a_refusal_is_one_line_with_the_users_text_intact(run):
    status, out, err = run("train", "[bold]{x}.yaml")
    assert (status, out) == (1, "")
    assert err == "error: The config [bold]{x}.yaml does not exist. Check the path.\n"


def test_infer_before_training(run, tmp_path):
    status, _, err = run("infer", write_project(tmp_path, "fleetrec"))
    assert status == 1
    assert "train.save.increment.dirname: There is no checkpoint in saved. Train first" in err


@pytest.mark.slow
def test_train_interrupted_then_resumed_then_infer(run, tmp_path, monkeypatch):
    config = write_project(tmp_path, "fleetrec")

    with monkeypatch.context() as patch:
        # The first record comes after one epoch.
        patch.setattr(Reporter, "show", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        status, out, err = run("train", config)
    assert status == 128 + signal.SIGTERM
    assert "--resume" in err and "Searched" not in out

    overrides = ["--set", "train.epochs=1", "--set", "train.model.models=model.py"]
    overrides += ["--set", "train.history_csv=history.csv"]
    status, out, err = run("train", config, "--resume", *overrides)
    assert status == 0
    assert "Resumed from" in out and "recall@2" in out
    assert re.fullmatch(r"warning: .*not used.*train\.model\.models\.\n", err)
    rows = Path("history.csv").read_text().splitlines()
    assert [row.split(",")[:3] for row in rows] == [["kind", "epoch", "step"], ["epoch", "0", "10"]]

    status, out, err = run("infer", config)
    assert status == 0 and "Searched" in err
    assert [sorted(json.loads(line)) for line in out.splitlines()] == [["items", "scores"]] * 10
    assert run("infer", config, "-o", "found.jsonl")[0] == 0
    assert Path("found.jsonl").read_text() == out


@pytest.mark.slow
def test_paddlerecs_own_demo(run, shared_data):
    folder = shared_data / "tdm-demo"
    status, out, _ = run("train", folder / "paddlerec.yaml")
    losses = [float(loss) for loss in re.findall(r"done .* loss (\S+)", out)]
    assert status == 0 and len(losses) == 4
    assert losses == sorted(losses, reverse=True)
    for dialect in DIALECTS:
        # The three describe one job, so each can take up the others' checkpoints.
        assert run("train", folder / f"{dialect}.yaml", "--resume", "--quiet")[:2] == (0, "")
        status, out, _ = run("infer", folder / f"{dialect}.yaml")
        assert status == 0
        assert [len(json.loads(line)["items"]) for line in out.splitlines()] == [3] * 10
