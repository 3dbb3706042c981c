"""Results as text: the cells of the table of ratios, the lines under it, and printing them."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table

from benchmarks.harness import hardware
from benchmarks.results import Result

COLUMNS = "Work", "jaxfluid", "Peer", "Ratio", "Peer's best version and setting"
LOSS = "slower"


def amount(seconds: float, unit: str = "") -> str:
    """A duration to three digits, or the rate of `unit` that it amounts to."""
    if unit:
        return f"{_three_digits(1 / seconds)} {unit}/s"
    name, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{_three_digits(seconds * scale)} {name}"


def _three_digits(value: float) -> str:
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def ratio_cells(results: Mapping[str, Result]) -> list[list[str]]:
    """A line for each work and its best peer, and below it one for each other library."""
    lines = []
    for row in (row for result in results.values() for row in result.rows):
        for place, (peer, seconds) in enumerate(row.best_peers()):
            work = ["", ""] if place else [row.work, amount(row.ours, row.unit)]
            ratio = f"{seconds / row.ours:.2f}" + (f" {LOSS}" if seconds < row.ours else "")
            lines.append([*work, amount(seconds, row.unit), ratio, str(peer)])
    return lines


def setups(results: Mapping[str, Result]) -> str:
    """The versions and the hardware, for each benchmark if they were not all the same."""
    names = defaultdict(list)
    for name, result in results.items():
        names[result.setup].append(name)
    if len(names) == 1:
        return f"Measured with {next(iter(names))}."
    return " ".join(f"Measured {', '.join(names[setup])} with {setup}." for setup in names)


def shortfalls(results: Mapping[str, Result]) -> list[str]:
    """A line for each peer that was left out and each benchmark that failed."""
    lines = []
    for name, result in results.items():
        lines += [f"LEFT OUT of {name}: {peer}." for peer in result.left_out]
        lines += [f"FAILED: {name}. {result.failure}"] if result.failure else []
    return lines


def print_results(results: Mapping[str, Result]) -> None:
    for name, result in results.items():
        for detail in result.details:
            print(f"{name}: {detail}")
    caption = f"A ratio is the peer's time over jaxfluid's. {setups(results)}"
    _print(COLUMNS, ratio_cells(results), caption)
    for line in shortfalls(results):
        print(line)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], versions: str) -> None:
    """For the benchmarks that have no peer."""
    _print(columns, rows, f"{versions}; {hardware()}")


def _print(columns: Sequence[str], rows: Iterable[Sequence[str]], caption: str) -> None:
    table = Table(*columns, caption=caption)
    for row in rows:
        table.add_row(*row, style="red" if any(cell.endswith(LOSS) for cell in row) else None)
    # In a log there is no edge to wrap at.
    Console(width=None if sys.stdout.isatty() else 200, markup=False).print(table)
