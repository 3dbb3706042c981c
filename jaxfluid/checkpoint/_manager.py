"""A folder of checkpoints from one training job."""

import copy
import math
import operator
import warnings
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex

from jaxfluid import _atomic, _compat
from jaxfluid._repr import keywords
from jaxfluid.checkpoint import _entries, _folders, _save
from jaxfluid.checkpoint._entries import CheckpointEntry
from jaxfluid.checkpoint._team import ProcessGroup
from jaxfluid.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    JaxfluidWarning,
    StorageError,
)


class CheckpointManager:
    """Saves numbered checkpoints in one folder, prunes old ones, and finds the newest sound one.

    Use it from one thread. Folders in `directory` that no manager saved are left alone.
    Once `jax.distributed` has started, all processes call `save` and `restore_latest` together.

    Args:
        directory: Holds a subfolder per checkpoint. The first save creates it.
        keep_last: Keeps this many of the most recently saved checkpoints.
        keep_best: Also keeps this many with the best `metric`. With neither limit, all are kept.
            The newest is always kept.
        mode: Whether the best metric is the lowest, `"min"`, or the highest, `"max"`.
        background: `save` copies the arrays to host memory and a thread writes them. A failure is
            raised by the next call to the manager, or on leaving its `with` block.
        ignore: Names of subfolders that the manager neither lists, restores nor prunes.
    """

    def __init__(
        self,
        directory: _atomic.PathLike,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        mode: Literal["min", "max"] = "min",
        background: bool = False,
        ignore: Collection[str] = (),
    ) -> None:
        for option, count in (("keep_last", keep_last), ("keep_best", keep_best)):
            if count is not None and _integer(option, count) < 1:
                raise ArgumentError(f"{option} is {count}. Pass 1 or more, or None.")
        if mode not in ("min", "max"):
            raise ArgumentError(f"mode is {mode!r}. Pass 'min' or 'max'.")
        self.directory = _atomic.local_path(directory)
        self.keep_last = keep_last
        self.keep_best = keep_best
        self.mode = mode
        self.background = background
        self.ignore = ignore
        self._pending: Future[None] | None = None
        self._listing = _entries.Listing(self.directory)
        self._last_save: tuple[object, int] | None = None  # the folder's stamp, and the sequence

    def save(
        self,
        step: SupportsIndex,
        tree: Any,
        *,
        name: str | None = None,
        metric: SupportsFloat | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Path:
        """Saves `tree` as `<directory>/<name or step>`, and returns that path.

        Once this returns, the caller may donate or change the arrays.

        Args:
            step: The training step, or any whole number.
            tree: Any pytree that `jf.save` takes.
            name: The checkpoint's folder name, in place of the step.
            metric: A scalar, by which `keep_best` ranks the checkpoints.
            metadata: A small JSON dict, which the checkpoint's entry gives back.
        """
        team = ProcessGroup(together=True)
        with team.sharing_failure():
            step = _integer("step", step)
            path = self.directory / _folder_name(str(step) if name is None else name)
            entry = {"step": step, "metric": None if metric is None else _number(metric)}
            self.wait()
            contents = _save.prepare(tree, metadata, copy=self.background)
            team.exchange()  # A refusal is raised by this call everywhere, not by a later one.
        if self.background:
            pool = ThreadPoolExecutor(1, thread_name_prefix="jaxfluid-save")
            self._pending = pool.submit(self._write, path, contents, entry, team)
            pool.shutdown(wait=False)
            _unfinished[self._pending] = path
            self._pending.add_done_callback(_forget_if_saved)
        else:
            self._write(path, contents, entry, team)
        return path

    def wait(self) -> None:
        """Returns when the last save is on disk, or raises its failure, once."""
        if (pending := self._pending) is not None:
            failure = pending.exception()  # If this is interrupted, the save is still pending.
            self._pending = None
            _unfinished.pop(pending, None)
            if failure is not None:
                raise failure

    def entries(self) -> list[CheckpointEntry]:
        """The checkpoints whose manifest is sound, from the first saved to the last."""
        self.wait()
        return copy.deepcopy(self._listing.scan(self.ignore)[0])

    def best(self) -> list[CheckpointEntry]:
        """The `entries` that have a metric, from the best to the worst; of equals, oldest first."""
        return self._ranked(self.entries())

    def restore_latest(self, *, like: Any = None) -> tuple[CheckpointEntry, Any] | None:
        """`(entry, tree)` of the last saved checkpoint that verifies, or None if there is none.

        Each damaged checkpoint that is passed over gives a warning, and if all are damaged the
        result is a `FormatError`. A `like` that does not fit is an error, not a reason to go back.

        Args:
            like: As for `jf.load`: a tree with the saved keys, shapes and dtypes.
        """
        team = ProcessGroup(together=True)
        with team.sharing_failure():
            self.wait()
            entries, failures = self._listing.scan_together(team, self.ignore)
        for entry in reversed(entries):
            tree, damage = _entries.try_to_read(entry.path, like, team)
            if damage is not None:
                failures.append(damage)
                continue
            for failure in failures:
                message = f"Restoring {entry.path}, the newest checkpoint that verifies. {failure}"
                warnings.warn(message, JaxfluidWarning, stacklevel=2)
            return copy.deepcopy(entry), tree
        if failures:
            raise FormatError(
                f"No checkpoint in {self.directory} verifies. Restore one from a backup, or start "
                "again in another folder.\n" + "\n".join(failures)
            )
        return None

    def __repr__(self) -> str:
        defaults = {"keep_last": None, "keep_best": None, "mode": "min", "background": False}
        options = keywords({name: getattr(self, name) for name in defaults}, defaults)
        return f"CheckpointManager({', '.join([repr(str(self.directory)), *options])})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def _write(
        self, path: Path, contents: _save.Contents, entry: dict[str, Any], team: ProcessGroup
    ) -> None:
        with team.sharing_failure():
            sequence = self._next_sequence() if team.leads else 0
            _save.write(path, contents, team, {**entry, "sequence": sequence})
            if team.leads and (self.keep_last is not None or self.keep_best is not None):
                self._prune()
            self._last_save = _entries.stamp(self.directory), sequence
            team.exchange()

    def _next_sequence(self) -> int:
        """Looks through the folder only if something else has changed it since the last save."""
        if self._last_save and self._last_save[0] == _entries.stamp(self.directory):
            return self._last_save[1] + 1
        if self.directory.is_dir():
            _atomic.clean(self.directory)  # First, as the leftovers may be filling the disk.
        entries = self._listing.scan()[0]
        return entries[-1].sequence + 1 if entries else 0

    def _ranked(self, entries: list[CheckpointEntry]) -> list[CheckpointEntry]:
        sign = 1 if self.mode == "min" else -1
        rated = (e for e in entries if e.metric is not None and not math.isnan(e.metric))
        return sorted(rated, key=lambda entry: sign * (entry.metric or 0))

    def _prune(self) -> None:
        entries = self._listing.scan(self.ignore)[0]
        kept = {entry.name for entry in entries[-(self.keep_last or 1) :]}
        kept |= {entry.name for entry in self._ranked(entries)[: self.keep_best or 0]}
        for entry in entries:
            if entry.name not in kept:
                try:
                    _atomic.remove_directory(entry.path, check=_folders.check_replaceable)
                except StorageError as error:
                    message = f"An old checkpoint was kept. {error}"
                    warnings.warn(message, JaxfluidWarning, stacklevel=4)


def _folder_name(name: Any) -> str:
    if not isinstance(name, str) or not name or name[0] == "." or set(name) & {"/", "\0"}:
        raise ArgumentError(f"name is {name!r}. Pass a plain folder name, such as 'step_120'.")
    return name


def _integer(option: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{option} is a {type(value).__name__}. Pass an integer.") from None


def _number(metric: Any) -> float:
    try:
        return float(metric)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"metric is {metric!r}. Pass one number, or None.") from None


# Background saves that are running, or whose failure nobody has been told about.
_unfinished: dict[Future[None], Path] = {}


def _forget_if_saved(pending: Future[None]) -> None:
    if pending.exception() is None:
        _unfinished.pop(pending, None)


def _finish_saves() -> None:
    for pending, path in list(_unfinished.items()):
        if (failure := pending.exception()) is not None:
            warnings.warn(f"{path} was not saved. {failure}", JaxfluidWarning, stacklevel=1)


_compat.before_exit(_finish_saves)
