import sys
from types import SimpleNamespace

import pytest

from jaxfluid.trainer import _report


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_report, "time", clock)
    return clock


def test_time_left_leaves_out_compilation_and_the_first_save(clock, capsys):
    reporter = _report.Reporter(quiet=False)
    with reporter.training(0, 36):
        # Steps take a second. Each new shape, and the first save, takes a minute more.
        for epoch, waits in enumerate([(60, 0, 60), (60, 0, 0)]):
            for rows, wait in zip((8, 8, 6), waits, strict=True):
                clock.now += 1 + wait
                reporter.advance(rows)
            reporter.show({"kind": "epoch", "epoch": epoch, "step": 3 * epoch + 3})
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-2] for line in lines] == ["0:00:33", "0:00:30"]


def test_a_notebook_gets_a_bar_without_ipywidgets(clock, monkeypatch, capsys):
    frames = []

    def display(value, raw=False, display_id=None):
        frames.append((value if raw else value._repr_mimebundle_([], []))["text/plain"])
        return SimpleNamespace(update=display)

    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    with monkeypatch.context() as patch:
        patch.setattr("rich.console._is_jupyter", lambda: True)
        reporter = _report.Reporter(quiet=False)
    with reporter.training(0, 5):
        for _ in range(2):
            clock.now += 1
            reporter.advance(8)
        reporter.say("a line")
    assert "2/5 8 samples/s  0:00:03 left" in frames[-2]
    assert frames[-1] == ""
    assert capsys.readouterr().out == "a line\n"
