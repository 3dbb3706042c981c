"""What a run prints: a progress bar in terminals and notebooks, plain lines elsewhere."""

import contextlib
import datetime
import importlib
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxfluid.trainer._history import KEYS, Record

_NOT_METRICS = (*KEYS, "samples", "samples_per_s")


@dataclass
class _StepTimer:
    """Times the steps, but for those that may have waited for a compilation or an import."""

    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    _last: float | None = None
    _seen: set[Hashable] = field(default_factory=set)

    def note(self, event: Hashable) -> None:
        """Leaves the step under way out, if this is the first such `event`."""
        if event not in self._seen:
            self._seen.add(event)
            self._last = None

    def count(self, rows: int, now: float) -> None:
        self.note(rows)
        if self._last is not None:
            self.steps += 1
            self.samples += rows
            self.seconds += now - self._last
        self._last = now


class Reporter:
    """Prints one run's progress to standard output, or nothing if `quiet`."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._redraw: Callable[[], None] = lambda: None
        self._total: int | None = None
        self._done, self._speed = 0, _StepTimer()
        self._drawn = time.perf_counter()

    def say(self, text: str) -> None:
        """Prints a line, above the bar if there is one."""
        if self._quiet:
            return
        text = "\n".join(map(_plain, text.split("\n")))
        if self._bar is None or self._console.is_jupyter:
            print(text, flush=True)
        else:
            self._console.print(text)

    @contextlib.contextmanager
    def training(self, done: int, total: int | None) -> Iterator[None]:
        """Shows progress from step `done` towards `total`, where that is known."""
        self._done, self._total, self._speed = done, total, _StepTimer()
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
        with (_in_notebook if self._console.is_jupyter else _in_terminal)(bar) as self._redraw:
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None

    def advance(self, rows: int) -> None:
        """Counts one step."""
        self._done += 1
        now = time.perf_counter()
        self._speed.count(rows, now)
        if self._bar is not None and self._speed.seconds and now - self._drawn > 0.25:
            self._drawn = now
            rate = self._speed.samples / self._speed.seconds
            task = self._bar.tasks[0]
            text = _join(f"{rate:,.0f} samples/s", self._time_left(), task.fields["metrics"])
            self._bar.update(task.id, completed=self._done, description=text)
            self._redraw()

    def show(self, record: Record) -> None:
        """Prints a record of the history. With a bar, those of single periods go beside it."""
        self._speed.note(record["kind"])
        metrics = _join(
            *(f"{_plain(k)} {v:.4g}" for k, v in record.items() if k not in _NOT_METRICS)
        )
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
        if self._total is None or not self._speed.steps or self._done >= self._total:
            return ""
        seconds = self._speed.seconds / self._speed.steps * (self._total - self._done)
        return f"{datetime.timedelta(seconds=round(seconds))} left"


@contextlib.contextmanager
def _in_terminal(bar: Progress) -> Iterator[Callable[[], None]]:
    with bar:
        yield bar.refresh


@contextlib.contextmanager
def _in_notebook(bar: Progress) -> Iterator[Callable[[], None]]:
    # rich's own display shows nothing without ipywidgets, which a notebook need not have.
    display = importlib.import_module("IPython.display").display
    handle = display(bar.make_tasks_table(bar.tasks), display_id=True)
    try:
        yield lambda: handle.update(bar.make_tasks_table(bar.tasks))
    finally:
        handle.update({"text/plain": ""}, raw=True)


def _plain(text: str) -> str:
    """`text` with each control character as its escape."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _join(*parts: str) -> str:
    return "  ".join(filter(None, parts))
