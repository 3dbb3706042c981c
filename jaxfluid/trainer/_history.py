"""Keeps a run's history files equal to its history.

A checkpoint holds the history up to its step. So a run begins by writing the files anew from what
it has restored, which drops whatever a killed run wrote after that checkpoint, and then appends.
"""

import importlib.util
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from jaxfluid import _atomic, distributed
from jaxfluid.errors import ArgumentError, JaxfluidWarning, StorageError
from jaxfluid.trainer._history_csv import CsvFile
from jaxfluid.trainer._position import Position, Record


class Output(Protocol):
    """One format of the history. Making one checks its `path`, and writes nothing."""

    path: Path

    def starts_with(self, records: Sequence[Record], when: float) -> bool:
        """Whether it holds, unedited, the run that began with `records` at the time `when`."""

    def set_aside(self) -> Path | None:
        """Keeps another run's records, if there are any, and says where."""

    def write(self, records: Sequence[Record], times: Sequence[float], done: int) -> None:
        """Makes the output hold `records`, of which it has the first `done`. 0 starts it anew."""


def open_outputs(csv: Path | None, tensorboard: Path | None) -> list[Output]:
    """The outputs that were asked for. Of several processes, only the first has any."""
    if tensorboard is not None and importlib.util.find_spec("tensorboard") is None:
        raise ArgumentError(
            "tensorboard_dir is set, but TensorBoard is not installed. Run pip install "
            '"jaxfluid[tensorboard]", or in a checkout pip install ".[tensorboard]".'
        )
    outputs: list[Output] = []
    if csv is not None and distributed.is_first():
        outputs.append(CsvFile(csv))
    if tensorboard is not None and distributed.is_first():
        from jaxfluid.trainer._history_events import EventFolder  # needs the extra

        outputs.append(EventFolder(tensorboard))
    return outputs


class HistoryFiles:
    """Writes the history of `position` to `outputs`, now and at each `update`."""

    def __init__(
        self, outputs: Sequence[Output], position: Position, say: Callable[[str], None]
    ) -> None:
        self._position = position
        self._done = dict.fromkeys(outputs, 0)
        self._failed: set[Output] = set()
        position.stamp()
        for output in outputs:
            with _atomic.explaining_failure(output.path):
                is_ours = position.history and output.starts_with(
                    position.history, position.times[0]
                )
                if not is_ours and (kept := output.set_aside()):
                    say(f"Kept another run's history as {kept}")
            self._write(output)

    def update(self) -> None:
        """Adds the new records. A failure does not stop training, and the next call catches up."""
        self._position.stamp()
        for output in self._done:
            try:
                self._write(output)
            except StorageError as error:
                if output not in self._failed:
                    self._failed.add(output)
                    warnings.warn(f"{error} Training goes on.", JaxfluidWarning, stacklevel=2)

    def _write(self, output: Output) -> None:
        history = self._position.history
        done, self._done[output] = self._done[output], 0  # a failure may leave half a record
        with _atomic.explaining_failure(output.path):
            output.write(history, self._position.times, done)
        self._done[output] = len(history)
