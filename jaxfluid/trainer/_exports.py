"""The programs that a run exports for inference."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxfluid._checks import check_writable
from jaxfluid.io._programs import write_program
from jaxfluid.jit import PartialProgram, TrainState
from jaxfluid.jit._export import export_program


@dataclass(frozen=True)
class Inference:
    """What a trainer exports: the `jf.save_program` arguments of the same names."""

    program: PartialProgram
    input_spec: Sequence[Any] | None
    fetch_names: Sequence[str] | None = None
    gradient: bool = True


class Exports:
    """Traces the program once, before training, and writes it with each epoch's weights."""

    def __init__(self, folder: Path, what: Inference, state: TrainState) -> None:
        check_writable(folder, f"programs in {folder}")
        self._folder = folder
        self._record = export_program(
            what.program,
            state.params,
            state.buffers,
            what.input_spec,
            what.fetch_names,
            what.gradient,
        )
        self.written: list[Path] = []

    def write(self, state: TrainState, epoch: int) -> None:
        """Writes `<folder>/<epoch>`."""
        path = self._folder / str(epoch)
        write_program(self._record, state.params, state.buffers, path)
        self.written.append(path)
