"""`python -m benchmarks`, with made-up benchmarks: the table, the kept results and the page."""

import sys
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as command
from benchmarks.agreement import check_close
from benchmarks.chart import ratio_chart
from benchmarks.page import rewritten
from benchmarks.report import amount, ratio_cells, setups
from benchmarks.results import OURS, Contender, Detail, Result, Row, read_results

SECONDS = {
    OURS: 0.002,
    Contender("Paddle", "2.6", "2 threads"): 0.005,
    Contender("Paddle", "3.3", "1 thread"): 0.004,
    Contender("flax", "0.12"): 0.001,
}
STEP = Row.of("Step", SECONDS)
SEARCH = Row.of("Search", {OURS: 1 / 3000, Contender("Paddle", "1.8"): 1 / 1000}, "queries")
PAGE = "".join(f"{name} prose\n<!-- {name} -->\nold\n<!-- end -->\n" for name in ("ratios", *"ab"))


def benchmark(*found, paddles=(), agree=True):
    def run(paddles, rounds):
        yield from found
        check_close("outputs", 1.0, 1.0 if agree else 2.0, 1e-4)

    return SimpleNamespace(PADDLES=paddles, ROUNDS=3, run=run)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    setup = SimpleNamespace(
        benchmarks={"a": benchmark(STEP, Detail("Memory", ("4 MiB",))), "b": benchmark(SEARCH)},
        page=tmp_path / "page.md",
        results=tmp_path / "results.json",
        charted=[],
        run=lambda *argv: command.main([*argv, "--results", str(setup.results)]),
    )
    setup.page.write_text(PAGE)
    chart = SimpleNamespace(save_chart=lambda results, path: setup.charted.append(list(results)))
    monkeypatch.setitem(sys.modules, "benchmarks.chart", chart)
    monkeypatch.setattr(command, "BENCHMARKS", setup.benchmarks)
    monkeypatch.setattr(command, "PAGE", setup.page)
    monkeypatch.delenv("JAXFLUID_PADDLE_PYTHONS", raising=False)
    return setup


def test_the_table_has_each_library_at_its_best_and_marks_losses():
    assert ratio_cells({"a": Result("", 3, (STEP, SEARCH))}) == [
        ["Step", "2.00 ms", "1.00 ms", "0.50 slower", "flax 0.12"],
        ["", "", "4.00 ms", "2.00", "Paddle 3.3, 1 thread"],
        ["Search", "3,000 queries/s", "1,000 queries/s", "3.00", "Paddle 1.8"],
    ]


def test_amounts_have_three_digits():
    found = [amount(seconds) for seconds in (1.17e-4, 0.09996, 0.0097, 26.54, 1234)]
    assert found == ["117 µs", "100 ms", "9.70 ms", "26.5 s", "1,230 s"]


def test_results_from_different_machines_say_so():
    results = {"a": Result("X", 1), "b": Result("Y", 1), "c": Result("X", 1)}
    assert setups(results) == "Measured a, c with X. Measured b with Y."


def test_a_disagreement_fails_the_command_and_loses_no_other_result(bench, capsys):
    bench.benchmarks["a"] = benchmark(STEP, agree=False)
    assert bench.run() == 1
    output = capsys.readouterr().out
    assert "3,000 queries/s" in output and "0.50 slower" in output
    assert "FAILED: a. Disagreement: outputs" in output
    assert list(read_results(bench.results)) == ["b"]


def test_a_missing_peer_is_named_and_is_no_failure(bench, capsys):
    bench.benchmarks["a"] = benchmark(paddles=(1,))
    assert bench.run() == 0
    assert "LEFT OUT of a: Paddle 1.8.5, which needs Python 3.7." in capsys.readouterr().out


def test_one_part_is_recorded_with_the_kept_rest(bench):
    bench.run("b")
    bench.benchmarks["b"] = None  # so it cannot run again
    assert bench.run("a", "--record", "--rounds", "2") == 0
    page = bench.page.read_text(encoding="utf-8")
    assert "old" not in page and all(f"{name} prose" in page for name in ("ratios", *"ab"))
    assert "| Step | 2.00 ms | 1.00 ms | **0.50 slower** | flax 0.12 |" in page
    assert page.index("| Step") < page.index("| Search | 3,000 queries/s")
    assert "<!-- a -->\n\n- Rounds: 2.\n- Memory: 4 MiB.\n\n<!-- end -->" in page

    bench.benchmarks["a"] = None
    assert bench.run("--kept", "--record") == 0
    assert bench.page.read_text(encoding="utf-8") == page
    assert bench.charted == [["a", "b"]] * 2


@pytest.mark.parametrize(
    ("a", "why"),
    [
        (benchmark(STEP), "Run b first"),
        (benchmark(STEP, agree=False), "FAILED: a"),
        (benchmark(STEP, paddles=(3,)), "LEFT OUT of a"),
    ],
)
def test_the_page_is_not_rewritten_from_incomplete_results(bench, a, why):
    bench.benchmarks["a"] = a
    with pytest.raises(SystemExit, match=why):
        bench.run("a", "--record")
    assert bench.page.read_text() == PAGE and not bench.charted


def test_a_lost_marker_does_not_cost_the_prose_after_it():
    with pytest.raises(ValueError, match="<!-- ratios -->"):
        rewritten(PAGE.replace("<!-- end -->\n", "", 1), {})


def test_the_real_page_has_a_block_for_each_benchmark():
    results = dict.fromkeys(command.BENCHMARKS, Result("X", 77))
    page = rewritten(command.PAGE.read_text(encoding="utf-8"), results)
    assert page.count("Rounds: 77.") == len(results)


def test_an_unknown_name_lists_the_known_ones(bench, capsys):
    with pytest.raises(SystemExit):
        bench.run("c")
    assert "no benchmark c; choose from a, b" in capsys.readouterr().err


def test_the_chart_draws_losses_left_of_one_on_a_log_axis():
    (axes,) = ratio_chart({"a": Result("", 3, (STEP, SEARCH))}).axes
    ends = [bar.get_x() + bar.get_width() for bar in axes.patches]
    assert ends == pytest.approx([0.5, 2, 3])
    assert axes.get_xscale() == "log" and axes.get_xlim()[0] < 0.5
