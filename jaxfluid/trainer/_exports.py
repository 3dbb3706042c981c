"""The programs that a run exports for inference."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxfluid.export import export_program
from jaxfluid.io import write_program
from jaxfluid.jit import PartialProgram
from jaxfluid.trainer._folders import RunFolder, metadata_of, numbered_in
from jaxfluid.training import TrainState


@dataclass(frozen=True)
class Inference:
    """What a trainer exports: the `jf.save_program` arguments of the same names."""

    program: PartialProgram
    input_spec: Sequence[Any] | None
    fetch_names: Sequence[str] | None = None
    gradient: bool = True


class Exports:
    """Traces the program once, before training, and writes it with each epoch's weights.

    `metadata` goes into each export, and its "run" tells this run's exports from others.
    """

    def __init__(
        self, folder: RunFolder, what: Inference, state: TrainState, metadata: dict[str, Any]
    ) -> None:
        self._folder, self._metadata = folder, metadata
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
        self._folder.set_aside()
        path = self._folder.path / self._folder.name_for(str(epoch))
        write_program(self._record, state.params, state.buffers, path, self._metadata)
        self.written.append(path)


def export_folder(path: Path, run: str | None, source: str | None, epochs: int) -> RunFolder:
    """The folder of exports for the run `run`, which has made `epochs` epochs."""

    def is_own(export: Path) -> bool:
        # Of a run that has no id, only the numbers tell.
        is_past = export.name.isdecimal() and int(export.name) < epochs
        return metadata_of(export).get("run") == run and (run is not None or is_past)

    found = numbered_in(path)
    own = set(filter(is_own, found))
    is_source = source is not None and (path / source).exists() and path / source not in own
    return RunFolder(path, [p for p in found if p not in own], source if is_source else None)
