"""The training loop, and the pass that evaluates held-out data.

`Loop._epoch` takes each batch from the loader to the step, and says when a step is saved.
`Loop._finish_epoch` evaluates, exports and saves an epoch.
"""

import contextlib
import itertools
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxfluid import _pytrees, distributed
from jaxfluid.data import Batch, Loader, Position
from jaxfluid.errors import ArgumentError, JaxfluidError
from jaxfluid.jit import PartialProgram
from jaxfluid.optimizer import current_lr, report_metric, schedules_in
from jaxfluid.trainer._checkpoints import Checkpoints
from jaxfluid.trainer._history import Progress, Record
from jaxfluid.trainer._metrics import Accumulator
from jaxfluid.trainer._outputs import Exports
from jaxfluid.trainer._report import Reporter
from jaxfluid.trainer._settings import Settings
from jaxfluid.training import TrainState, TrainStep

_NO_SIGNAL = 1  # SIGHUP's number, which a trainer does not handle


@dataclass
class Loop:
    """Trains `state` from `progress` to the last epoch, or until `stopping`."""

    step: TrainStep
    state: TrainState
    progress: Progress
    loader: Loader
    settings: Settings
    checkpoints: Checkpoints
    reporter: Reporter
    stopping: "StopFlag"
    record: Callable[[Record], None]
    evaluate: Callable[[TrainState], Record] | None
    exports: Exports | None
    _compiled: bool = field(default=False, init=False)

    def run(self) -> None:
        progress, settings = self.progress, self.settings
        batches = self.loader.size().batches
        progress.best = settings.best_of(progress.history) if settings.patience else []
        total = None if batches is None else settings.steps_for(batches) * settings.epochs
        try:
            with self._locating_faults(), self.reporter.training(progress.step, total):
                while not (self._is_finished() or self.stopping):
                    self._epoch()
                self._check_loss()
            if self.stopping or (settings.save_last and settings.save_dir is None):
                self.checkpoints.save_step(self.state, progress)
            if self.checkpoints.saved_at(progress.step) is None:
                self.checkpoints.check_finite(self.state, progress)
        finally:
            self.checkpoints.wait()

    def _epoch(self) -> None:
        progress, settings = self.progress, self.settings
        period, epoch = _Throughput(), _Throughput()
        with contextlib.closing(self.loader.batches(progress)) as batches:
            while group := self._next_group(batches):
                called = time.perf_counter()
                rows = self._train_on(group)
                if not self._compiled:  # The first call's time is compilation, not training.
                    self.checkpoints.note_start(self.state)
                    self._compiled, compiling = True, time.perf_counter() - called
                    period.started += compiling
                    epoch.started += compiling
                progress.step += 1
                progress.batch += len(group)
                period.samples += rows
                epoch.samples += rows
                self.reporter.advance(rows)
                if progress.step % settings.print_interval == 0:
                    self._record("step", period)
                    period = _Throughput()
                if settings.save_step_interval and progress.step % settings.save_step_interval == 0:
                    self._check_loss()
                    self.checkpoints.save_step(self.state, progress)
                self.stopping.after_step()
                if self.stopping:
                    return
        self._finish_epoch(self._record("epoch", epoch))

    def _next_group(self, batches: Iterator[tuple[Batch, int]]) -> list[tuple[Batch, int]]:
        """The batches of the next step, with their rows. It reads no further."""
        group = itertools.islice(batches, self.settings.accumulate)
        if self.settings.accumulate == 1 or self.loader.batch_size:
            return list(group)
        # The user's iterable may fill the same arrays again for its next batch.
        return [
            (_pytrees.tree_map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch), rows)
            for batch, rows in group
        ]

    def _train_on(self, group: list[tuple[Batch, int]]) -> int:
        """Takes one step, and returns its number of rows."""
        batches, sizes = zip(*group, strict=True)
        if self.settings.accumulate == 1:
            self.state, *results = self.step(self.state, *batches[0])
        else:
            self.state, results = self.step.accumulate(self.state, batches, sizes)
        for (loss, metrics), rows in zip(results, sizes, strict=True):
            self.progress.metrics.add(loss, metrics, rows)
        return sum(sizes)

    def _finish_epoch(self, record: Record) -> None:
        settings, epoch = self.settings, self.progress.epoch
        self.progress.next_epoch()
        ranking = bool(settings.keep_best) and settings.saves_epoch(epoch, self._is_finished())
        due = settings.eval_interval is not None and epoch % settings.eval_interval == 0
        plateau = any(state.plateau is not None for state in schedules_in(self.state.opt_state))
        if self.evaluate is not None and (ranking or due or plateau or settings.patience):
            record = self.evaluate(self.state)
        if settings.patience:
            self.progress.best = settings.best_of([*self.progress.best, record])
        if plateau and settings.monitor in record:
            opt_state = report_metric(self.state.opt_state, record[settings.monitor])
            self.state = self.state.replace(opt_state=opt_state)
        # Before the checkpoint, since a resume from that would never come back to this epoch.
        if self.exports is not None and settings.exports_epoch(epoch, self._is_finished()):
            self.checkpoints.check_finite(self.state, self.progress)
            self.exports.write(self.state, epoch)
        if settings.saves_epoch(epoch, self._is_finished()):
            is_ranked = settings.keep_best or settings.patience
            metric = record.get(settings.monitor) if is_ranked else None
            self.checkpoints.save_epoch(self.state, self.progress, metric)
        # Refused after the save, so that a misspelt name does not cost the epoch.
        if (ranking or plateau or settings.patience) and settings.monitor not in record:
            raise ArgumentError(
                f"monitor is {settings.monitor!r}, which loss_fn does not report. "
                "Use 'loss' or the name of one of its metrics, and resume."
            )

    def _record(self, kind: str, speed: "_Throughput") -> Record:
        progress = self.progress
        self._check_loss()
        record: Record = {"kind": kind, "epoch": progress.epoch, "step": progress.step}
        record |= progress.metrics.read(period=kind == "step")
        with contextlib.suppress(JaxfluidError):  # stock optax states do not hold their rate
            record["lr"] = float(current_lr(self.state.opt_state))
        record["samples_per_s"] = speed.samples / (time.perf_counter() - speed.started)
        self.record(record)
        return record

    def _check_loss(self) -> None:
        progress = self.progress
        self.step.check()  # first, since a fault also makes the loss NaN
        if batch := progress.metrics.first_bad_step():
            later = self.settings.steps_for(progress.batch) - self.settings.steps_for(batch)
            raise self.checkpoints.diverged(
                f"The loss was not finite at step {progress.step - later} "
                f"(batch {batch} of epoch {progress.epoch})"
            )

    @contextlib.contextmanager
    def _locating_faults(self) -> Iterator[None]:
        """Goes back to the state before a fault, which comes out late, and names its batch."""
        progress = self.progress
        offset = int(self.state.step) - progress.step
        try:
            try:
                yield
            except Exception:
                self.step.check()  # A fault that has not come out yet came first.
                raise
        except JaxfluidError as error:
            if (state := getattr(error, "state", None)) is not None:
                undone = progress.step + offset - int(state.step)
                self.state = state
                size = self.settings.accumulate
                progress.step -= undone
                progress.batch = (self.settings.steps_for(progress.batch) - undone) * size
                first = progress.batch + 1
                where = f"batch {first}" if size == 1 else f"the batches from {first}"
                error.args = (
                    f"Training stopped at step {progress.step + 1} ({where} "
                    f"of epoch {progress.epoch}). {error}",
                )
            raise

    def _is_finished(self) -> bool:
        return self.settings.is_finished(self.progress.epoch, self.progress.best)


@dataclass
class _Throughput:
    samples: int = 0
    started: float = field(default_factory=lambda: time.perf_counter())


class StopFlag:
    """True once the run should stop. Several processes agree on the step at which it is.

    `asked` and `received`, a signal, are this process's own.
    """

    def __init__(self, asked: Callable[[], bool], received: Callable[[], int | None]) -> None:
        self._asked, self._received = asked, received
        self._vote = distributed.Vote() if distributed.process_count() > 1 else None
        self._verdict = 0

    def after_step(self) -> None:
        """Tells the other processes. They all call this after every step."""
        if self._vote is not None and not self._verdict:
            reason = self._received() or _NO_SIGNAL
            self._verdict = self._vote.cast(reason if self._asked() else 0)

    def __bool__(self) -> bool:
        return self._asked() if self._vote is None else bool(self._verdict)

    @property
    def signal(self) -> int | None:
        """The signal, in whichever process, that has stopped the run."""
        if self._verdict in (signal.SIGINT, signal.SIGTERM):
            return self._verdict
        return self._received()


def evaluate(
    loss: PartialProgram, state: TrainState, loader: Loader, epoch: int
) -> dict[str, float]:
    """The loss and the metrics over all of `loader`, in all processes."""
    totals = Accumulator()
    with contextlib.closing(loader.batches(Position(epoch))) as batches:
        for i, (batch, rows) in enumerate(batches):
            out, _ = loss(state.params, state.buffers, *batch, key=jax.random.fold_in(state.key, i))
            value, metrics = out if isinstance(out, tuple | list) else (out, None)
            totals.add(value, metrics, rows)
    return totals.read(period=False)
