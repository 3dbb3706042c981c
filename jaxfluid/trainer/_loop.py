"""The training loop."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from jaxfluid.errors import ArgumentError, JaxfluidError
from jaxfluid.optimizer import current_lr, report_metric, schedules_in
from jaxfluid.trainer._exports import Exports
from jaxfluid.trainer._position import Position, Record
from jaxfluid.trainer._report import Reporter
from jaxfluid.trainer._saves import Checkpoints
from jaxfluid.trainer._settings import Settings
from jaxfluid.trainer._shares import Feed
from jaxfluid.trainer._stopping import Stopping
from jaxfluid.training import TrainState, TrainStep


@dataclass
class Loop:
    """Trains `state` from `position` to the last epoch, or until `stopping`."""

    step: TrainStep
    state: TrainState
    position: Position
    data: Feed
    settings: Settings
    checkpoints: Checkpoints
    reporter: Reporter
    stopping: Stopping
    record: Callable[[Record], None]
    evaluate: Callable[[TrainState], Record] | None
    exports: Exports | None
    _compiled: bool = field(default=False, init=False)

    def run(self) -> None:
        position, settings = self.position, self.settings
        batches = self.data.size()["batches"]
        position.best = settings.best_of(position.history) if settings.patience else []
        total = None if batches is None else batches * settings.epochs
        try:
            with self._locating_faults(), self.reporter.training(position.step, total):
                while not (self._is_finished() or self.stopping):
                    self._epoch()
                self._check_loss()
            if self.stopping or (settings.save_last and settings.save_dir is None):
                self.checkpoints.save_step(self.state, position)
            if self.checkpoints.latest is None or self.checkpoints.latest[0] != position.step:
                self.checkpoints.check_finite(self.state, position)
        finally:
            self.checkpoints.wait()

    @contextlib.contextmanager
    def _locating_faults(self) -> Iterator[None]:
        """Goes back to the state before a fault, which comes out late, and names its batch."""
        position = self.position
        offset = int(self.state.step) - position.step
        try:
            try:
                yield
            except Exception:
                self.step.check()  # A fault that has not come out yet came first.
                raise
        except JaxfluidError as error:
            if (state := getattr(error, "state", None)) is not None:
                undone = position.step + offset - int(state.step)
                self.state = state
                position.step, position.batch = position.step - undone, position.batch - undone
                error.args = (
                    f"Training stopped at step {position.step + 1} (batch {position.batch + 1} "
                    f"of epoch {position.epoch}). {error}",
                )
            raise

    def _is_finished(self) -> bool:
        return self.settings.is_finished(self.position.epoch, self.position.best)

    def _epoch(self) -> None:
        position, settings = self.position, self.settings
        period, epoch = _Speed(), _Speed()
        with contextlib.closing(self.data.batches(position.epoch, position.batch)) as batches:
            for batch, rows in batches:
                called = time.perf_counter()
                self.state, (loss, metrics) = self.step(self.state, *batch)
                position.meter.add(loss, metrics, rows)
                if not self._compiled:  # The first call's time is compilation, not training.
                    self.checkpoints.note_start(self.state)
                    self._compiled, compiling = True, time.perf_counter() - called
                    period.started += compiling
                    epoch.started += compiling
                position.step += 1
                position.batch += 1
                period.samples += rows
                epoch.samples += rows
                self.reporter.advance(rows)
                if position.step % settings.print_interval == 0:
                    self._record("step", period)
                    period = _Speed()
                if settings.save_step_interval and position.step % settings.save_step_interval == 0:
                    self._check_loss()
                    self.checkpoints.save_step(self.state, position)
                self.stopping.after_step()
                if self.stopping:
                    return
        self._finish_epoch(self._record("epoch", epoch))

    def _finish_epoch(self, record: Record) -> None:
        settings, epoch = self.settings, self.position.epoch
        self.position.next_epoch()
        ranking = bool(settings.keep_best) and settings.saves_epoch(epoch, self._is_finished())
        due = settings.eval_interval is not None and epoch % settings.eval_interval == 0
        plateau = any(state.plateau is not None for state in schedules_in(self.state.opt_state))
        if self.evaluate is not None and (ranking or due or plateau or settings.patience):
            record = self.evaluate(self.state)
        if settings.patience:
            self.position.best = settings.best_of([*self.position.best, record])
        if plateau and settings.monitor in record:
            opt_state = report_metric(self.state.opt_state, record[settings.monitor])
            self.state = self.state.replace(opt_state=opt_state)
        # Before the checkpoint, since a resume from that would never come back to this epoch.
        if self.exports is not None and settings.exports_epoch(epoch, self._is_finished()):
            self.checkpoints.check_finite(self.state, self.position)
            self.exports.write(self.state, epoch)
        if settings.saves_epoch(epoch, self._is_finished()):
            is_ranked = settings.keep_best or settings.patience
            metric = record.get(settings.monitor) if is_ranked else None
            self.checkpoints.save_epoch(self.state, self.position, metric)
        # Refused after the save, so that a misspelt name does not cost the epoch.
        if (ranking or plateau or settings.patience) and settings.monitor not in record:
            raise ArgumentError(
                f"monitor is {settings.monitor!r}, which loss_fn does not report. "
                "Use 'loss' or the name of one of its metrics, and resume."
            )

    def _record(self, kind: str, speed: "_Speed") -> Record:
        position = self.position
        self._check_loss()
        record: Record = {"kind": kind, "epoch": position.epoch, "step": position.step}
        record |= position.meter.read(period=kind == "step")
        with contextlib.suppress(JaxfluidError):  # stock optax states do not hold their rate
            record["lr"] = float(current_lr(self.state.opt_state))
        record["samples_per_s"] = speed.samples / (time.perf_counter() - speed.started)
        self.record(record)
        return record

    def _check_loss(self) -> None:
        position = self.position
        self.step.check()  # first, since a fault also makes the loss NaN
        if batch := position.meter.first_bad_step():
            raise self.checkpoints.diverged(
                f"The loss was not finite at step {position.step - position.batch + batch} "
                f"(batch {batch} of epoch {position.epoch})"
            )


class _Speed:
    def __init__(self) -> None:
        self.samples = 0
        self.started = time.perf_counter()
