import sys
from functools import partial

import pytest

from benchmarks import harness
from benchmarks.paddles import find_paddles


def test_contenders_take_turns_after_a_wait_and_the_first_round_is_dropped(monkeypatch):
    events, seconds = [], iter([100, 100, 1, 10, 2, 30, 9, 20])
    monkeypatch.setattr(harness.time, "sleep", events.append)

    def run(name):
        events.append(name)
        return next(seconds)

    assert harness.interleave({name: partial(run, name) for name in "ab"}, 3) == {"a": 2, "b": 20}
    assert events == [0.3, "a", 0.3, "b"] * 4


def test_a_worker_answers_and_its_death_shows_its_output(tmp_path):
    script = tmp_path / "side.py"
    script.write_text("from worker import serve\ndef invert(x): return 1 / x\nserve(invert)")
    with harness.start_worker(script, PYTHONPATH=str(harness.PEERS)) as worker:
        assert worker("invert", x=4) == 0.25
        for _ in range(2):
            with pytest.raises(RuntimeError, match="(?s)ended in invert.*ZeroDivisionError"):
                worker("invert", x=0)


def test_paddles_are_known_by_their_versions(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "paddle.py").write_text("__version__ = '2.6.2'")
    found = find_paddles([sys.executable, "", str(tmp_path / "missing")])
    assert {major: paddle.version for major, paddle in found.items()} == {2: "2.6.2"}
    (tmp_path / "paddle.py").write_text("raise ImportError('no libgomp here')")
    with pytest.raises(SystemExit, match="no libgomp here"):
        find_paddles([sys.executable])
