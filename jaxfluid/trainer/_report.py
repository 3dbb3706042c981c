"""What a run prints: a progress bar in terminals and notebooks, plain lines elsewhere."""

import contextlib
import datetime
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

Record = dict[str, Any]
_NOT_METRICS = ("kind", "epoch", "step", "samples", "samples_per_s")


class Reporter:
    """Prints one run's progress to standard output, or nothing if `quiet`."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._total: int | None = None
        self._done = self._steps = self._samples = 0
        self._started = self._drawn = time.perf_counter()

    def say(self, text: str) -> None:
        """Prints a line, above the bar if there is one."""
        if self._quiet:
            return
        if self._bar is None:
            print(text, flush=True)
        else:
            self._console.print(text)

    @contextlib.contextmanager
    def training(self, done: int, total: int | None) -> Iterator[None]:
        """Shows progress from step `done` towards `total`, where that is known."""
        self._done, self._total, self._steps, self._samples = done, total, 0, 0
        self._started = time.perf_counter()
        if self._quiet or not (self._console.is_interactive or self._console.is_jupyter):
            yield
            return
        # Redrawn from `advance`: rich's own thread would compete with the loop for the interpreter.
        bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
        )
        bar.add_task("compiling", total=total, completed=done, metrics="")
        with bar:
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None

    def advance(self, rows: int) -> None:
        """Counts one step."""
        self._done += 1
        now = time.perf_counter()
        if self._samples:
            self._steps += 1
        else:
            # The first step is mostly compilation, which says nothing of the time left.
            self._started = now
        self._samples += rows
        if self._bar is not None and self._steps and now - self._drawn > 0.25:
            self._drawn = now
            rate = self._samples * self._steps / (self._steps + 1) / (now - self._started)
            task = self._bar.tasks[0]
            text = _join(f"{rate:,.0f} samples/s", self._time_left(), task.fields["metrics"])
            self._bar.update(task.id, completed=self._done, description=text, refresh=True)

    def show(self, record: Record) -> None:
        """Prints a record of the history. With a bar, those of single periods go beside it."""
        metrics = _join(*(f"{k} {v:.4g}" for k, v in record.items() if k not in _NOT_METRICS))
        if record["kind"] == "step" and self._bar is not None:
            self._bar.update(self._bar.tasks[0].id, metrics=metrics)
            return
        label = {"step": "", "epoch": " done", "eval": " eval"}[record["kind"]]
        self.say(
            _join(
                f"epoch {record['epoch']}{label}",
                f"step {record['step']}",
                metrics,
                f"{record['samples_per_s']:,.0f} samples/s" if "samples_per_s" in record else "",
                self._time_left() if record["kind"] != "eval" else "",
            )
        )

    def _time_left(self) -> str:
        if self._total is None or not self._steps or self._done >= self._total:
            return ""
        seconds = (time.perf_counter() - self._started) / self._steps * (self._total - self._done)
        return f"{datetime.timedelta(seconds=round(seconds))} left"


def _join(*parts: str) -> str:
    return "  ".join(filter(None, parts))
