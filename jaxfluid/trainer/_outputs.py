"""Where a run writes: its lock on those places, its exports, and its initial model.

A run destroys nothing of another's. What it finds in its way is moved aside, by `RunFolder`.
"""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxfluid import _atomic, _buckets, _storage, checkpoint
from jaxfluid._checks import check_writable
from jaxfluid._files import first_unused
from jaxfluid._storage import Location
from jaxfluid.checkpoint import ProcessGroup, check_replaceable
from jaxfluid.data import tree_digest
from jaxfluid.distributed import is_first
from jaxfluid.errors import FormatError, JaxfluidError, NotFoundError, StorageError
from jaxfluid.export import InputSpec, export_program
from jaxfluid.io import write_program
from jaxfluid.jit import PartialProgram
from jaxfluid.optimizer import has_average
from jaxfluid.trainer._settings import Settings
from jaxfluid.training import TrainState

_NUMBERED = re.compile(r"(step_)?\d+(_new)?")


@contextlib.contextmanager
def locked(settings: Settings) -> Iterator[None]:
    """Keeps other trainers out of this one's outputs. Of several processes, the first does."""
    folders = ("save_dir", "step_save_dir", "save_inference_path", "tensorboard_dir")
    locks: dict[Location, str] = {}
    for name in (*folders, "history_csv"):
        if (path := getattr(settings, name)) is not None:
            place = _storage.location(path)
            lock = place / "trainer" if name in folders else Path(f"{place}.trainer")
            locks.setdefault(lock, f"{name} {path}")
    with contextlib.ExitStack() as stack:
        group = ProcessGroup(together=True)
        with group.sharing_failure():
            for lock, what in locks.items() if group.leads else ():
                _acquire(lock, what, stack)
            group.exchange()
        yield


def _acquire(lock: Location, what: str, stack: contextlib.ExitStack) -> None:
    with _atomic.explaining_failure(lock.parent):
        if isinstance(lock, Path):
            check_writable(lock.parent, what)
            for folder in (folder for folder in reversed(lock.parents) if not folder.exists()):
                folder.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            holding = _atomic.lock(lock, wait=False)
        else:
            holding = _buckets.lease(lock.parent / ".jaxfluid-lease")
        try:
            stack.enter_context(holding)
        except BlockingIOError:
            raise StorageError(
                f"Another trainer is running with {what}, and they would replace each other's "
                "files. Wait for it to end, or use another path."
            ) from None


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


class RunFolder:
    """A folder of one run's checkpoints or exports, in which other runs have left `foreign`.

    Those move to `aside` before this run writes anything. `source`, the name of its warm start if
    that is in the folder and none of its `own`, stays.
    """

    def __init__(
        self,
        path: Location,
        foreign: Collection[Location],
        own: Collection[Location],
        source: str | None,
    ) -> None:
        is_here = source is not None and (path / source).exists() and path / source not in own
        self.path, self.source = path, source if is_here else None
        self.to_move = [child for child in foreign if child.name != self.source]
        self.aside = first_unused(lambda n: path / f"earlier_{n}")

    def set_aside(self) -> None:
        while self.to_move:
            child = self.to_move.pop(0)
            if is_first() and _storage.locate(child).exists():
                checkpoint.move(child, self.aside / child.name)

    def name_for(self, name: str) -> str:
        """`name`, unless the warm start has it."""
        return f"{name}_new" if name == self.source else name


def numbered_in(folder: Location) -> list[Location]:
    """The checkpoints and exports in `folder` with names such as a run gives its own."""
    paths = _storage.children(folder) if folder.is_dir() else []
    return [p for p in paths if _NUMBERED.fullmatch(p.name) and checkpoint.is_checkpoint(p)]


def metadata_of(path: Location) -> dict[str, Any]:
    """A checkpoint's metadata; none for what is damaged or no checkpoint."""
    with contextlib.suppress(FormatError, NotFoundError):
        return checkpoint.read_metadata(path)
    return {}


@dataclass(frozen=True)
class Inference:
    """What a trainer exports: the `jf.save_program` arguments of the same names.

    A subclass of `Trainer` returns one from `inference`, to export something other than the model.
    """

    program: PartialProgram
    input_spec: Sequence[InputSpec] | None
    fetch_names: Sequence[str] | None = None
    gradient: bool = True


def export_folder(path: Location, run: str | None, source: str | None, epochs: int) -> RunFolder:
    """The folder of exports for the run `run`, which has made `epochs` epochs."""

    def is_own(export: Location) -> bool:
        # Of a run that has no id, only the numbers tell.
        is_past = export.name.isdecimal() and int(export.name) < epochs
        return metadata_of(export).get("run") == run and (run is not None or is_past)

    found = numbered_in(path)
    own = set(filter(is_own, found))
    return RunFolder(path, [p for p in found if p not in own], own, source)


def for_inference(state: TrainState) -> TrainState:
    """`state` with the average of its weights, if the optimizer keeps one."""
    return state.averaged() if has_average(state.opt_state) else state


class Exports:
    """Traces the program once, before training, and writes it with each epoch's weights.

    `metadata` goes into each export, and its "run" tells this run's exports from others.
    """

    def __init__(
        self, folder: RunFolder, what: Inference, state: TrainState, metadata: Mapping[str, object]
    ) -> None:
        self._folder, self._metadata = folder, metadata
        inputs, outputs = what.input_spec, what.fetch_names
        self._record = export_program(
            what.program, state.params, state.buffers, inputs, outputs, what.gradient
        )
        self.written: list[Location] = []

    def write(self, state: TrainState, epoch: int) -> None:
        """Writes `<folder>/<epoch>`."""
        self._folder.set_aside()
        path = self._folder.path / self._folder.name_for(str(epoch))
        state = for_inference(state)
        write_program(self._record, state.params, state.buffers, path, self._metadata)
        self.written.append(path)


def save_initial(
    state: TrainState, folder: Location, model: dict[str, object], *, overwrite: bool, resume: bool
) -> Location | None:
    """Saves `state` as persistables, and returns where an earlier run's were kept, if anywhere.

    Anything else in `folder` is refused, unless it is these very weights or the run is a `resume`.
    """
    weights = state.params | state.buffers
    metadata = {"model": model, "initial_model": tree_digest(weights)}
    group, kept, saves = ProcessGroup(together=True), None, True
    with group.sharing_failure():
        if group.leads and not overwrite and _holds_something(folder):
            earlier = metadata_of(folder)
            if "initial_model" not in earlier:
                saves = False
                if not (resume or _weights_in(folder) == metadata["initial_model"]):
                    raise StorageError(
                        f"init_model_dir is {folder}, which holds something other than a trainer's "
                        "initial model. Use another path, or pass overwrite=True (--force)."
                    )
            elif earlier != metadata:
                check_replaceable(place := _storage.location(folder))
                kept = first_unused(lambda n: place.parent / f"{place.name}.{n}")
                checkpoint.move(place, kept)
        saves = group.exchange(saves)[0]
    if saves:
        tree = {"state_dict": weights, "optimizers": {"optimizer": state.opt_state}}
        checkpoint.save(tree, folder, metadata=metadata)
    return kept


def _holds_something(folder: Location) -> bool:
    if isinstance(folder, Path):
        return folder.is_dir() and any(folder.iterdir())
    return checkpoint.is_checkpoint(folder)  # A save clears its own leftovers, and refuses others.


def _weights_in(path: Location) -> str | None:
    with contextlib.suppress(JaxfluidError):
        return tree_digest(checkpoint.load(path, keys=["state_dict"])["state_dict"])
    return None
