import re
from pathlib import Path

import pytest

from jaxfluid.tdm import _demo

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")


@pytest.mark.slow
def test_the_demo_beats_popularity_and_leaves_nothing_behind(run, monkeypatch):
    # At its full size, it runs with the examples.
    for name, value in {"_ITEMS": 256, "_BRANCHING": 16, "_TRAIN_LINES": 3840}.items():
        monkeypatch.setattr(_demo, name, value)
    status, out, err = run("demo")
    assert (status, err) == (0, "")
    assert "synthetic" in out and "Resumed from" in out
    recall, popularity = (float(line.split()[-1]) for line in out.splitlines()[-2:])
    assert 0.05 < popularity < 0.3 and recall > 0.4
    assert not list(Path().iterdir())
    assert not Path(re.search("Resumed from (.*)/checkpoints", out)[1]).exists()


def test_the_demo_refuses_a_folder_in_use(run):
    Path("train.txt").write_text("mine")
    status, _, err = run("demo", "--keep", ".")
    assert status == 1 and "is not empty" in err
    assert Path("train.txt").read_text() == "mine"
