"""A folder of checkpoints from one training job."""

import copy
import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex

from jaxfluid import _atomic, _compat, _storage
from jaxfluid._buckets import BucketPath
from jaxfluid._files import Stamp, stamp
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import keywords
from jaxfluid._storage import Location
from jaxfluid.checkpoint import _files, _folders, _load, _manifest, _save
from jaxfluid.checkpoint._process_group import ProcessGroup
from jaxfluid.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    NotFoundError,
    StorageError,
)


@dataclasses.dataclass(frozen=True)
class CheckpointEntry:
    """One checkpoint of a manager: where it is, and what its `save` was given.

    A higher `sequence` means saved later, whatever the step.
    """

    path: Location
    name: str
    step: int
    metric: float | None
    metadata: dict[str, Any]
    sequence: int


class CheckpointManager:
    """Saves numbered checkpoints in one folder, prunes old ones, and finds the newest sound one.

    Use it from one thread. Folders in `directory` that no manager saved are left alone.
    Once `jax.distributed` has started, all processes call `save` and `restore_latest` together.

    Args:
        directory: Holds a subfolder per checkpoint. The first save creates it. It may be in a
            bucket, as `gs://` or `s3://`.
        keep_last: Keeps this many of the most recently saved checkpoints.
        keep_best: Also keeps this many with the best `metric`. With neither limit, all are kept.
            The newest is always kept.
        mode: Whether the best metric is the lowest, `"min"`, or the highest, `"max"`.
        background: `save` copies the arrays to host memory and a thread writes them. A failure is
            raised by the next call to the manager, or on leaving its `with` block.
        ignore: Names of subfolders that the manager neither lists, restores nor prunes.

    Example:
        >>> manager = jf.checkpoint.CheckpointManager("run", keep_last=1, keep_best=1)
        >>> for step, loss in enumerate([0.9, 0.2, 0.4]):
        ...     path = manager.save(step, {"w": np.full(2, step)}, metric=loss)
        >>> [entry.step for entry in manager.entries()]
        [1, 2]
        >>> entry, tree = manager.restore_latest()
        >>> tree
        {'w': array([2, 2])}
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
        self.directory = _storage.location(directory)
        self.keep_last = keep_last
        self.keep_best = keep_best
        self.mode = mode
        self.background = background
        self.ignore = ignore
        self._pending: Future[None] | None = None
        self._listing = _Listing(self.directory)
        self._last_save: tuple[Stamp, int] | None = None  # the folder's stamp, and the sequence

    def save(
        self,
        step: SupportsIndex,
        tree: PyTree,
        *,
        name: str | None = None,
        metric: SupportsFloat | None = None,
        metadata: Mapping[str, object] | None = None,
    ) -> Location:
        """Saves `tree` as `<directory>/<name or step>`, and returns that path.

        Once this returns, the caller may donate or change the arrays.

        Args:
            step: The training step, or any whole number.
            tree: Any pytree that `jf.save` takes.
            name: The checkpoint's folder name, in place of the step.
            metric: A scalar, by which `keep_best` ranks the checkpoints.
            metadata: A small JSON dict, which the checkpoint's entry gives back.
        """
        group = ProcessGroup(together=True)
        with group.sharing_failure():
            step = _integer("step", step)
            name, folder = _folder_name(str(step) if name is None else name), self.directory
            path = folder.joined(name) if isinstance(folder, BucketPath) else folder / name
            entry = {"step": step, "metric": None if metric is None else _number(metric)}
            self.wait()
            contents = _save.prepare(tree, metadata, copy=self.background)
            group.exchange()  # A refusal is raised by this call everywhere, not by a later one.
        if self.background:
            pool = ThreadPoolExecutor(1, thread_name_prefix="jaxfluid-save")
            self._pending = pool.submit(self._write, path, contents, entry, group)
            pool.shutdown(wait=False)
            _unfinished[self._pending] = path
            self._pending.add_done_callback(_forget_if_saved)
        else:
            self._write(path, contents, entry, group)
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

    def restore_latest(self, *, like: PyTree = None) -> tuple[CheckpointEntry, PyTree] | None:
        """`(entry, tree)` of the last saved checkpoint that verifies, or None if there is none.

        Each damaged checkpoint that is passed over gives a warning, and if all are damaged the
        result is a `FormatError`. A `like` that does not fit is an error, not a reason to go back.

        Args:
            like: As for `jf.load`: a tree with the saved keys, shapes and dtypes.
        """
        group = ProcessGroup(together=True)
        with group.sharing_failure():
            self.wait()
            entries, failures = self._listing.scan_together(group, self.ignore)
        for entry in reversed(entries):
            tree, damage = _try_to_read(entry.path, like, group)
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
        self,
        path: Location,
        contents: _save.Contents,
        entry: Mapping[str, object],
        group: ProcessGroup,
    ) -> None:
        with group.sharing_failure():
            sequence = self._next_sequence() if group.leads else 0
            _save.write(path, contents, group, {**entry, "sequence": sequence})
            if group.leads and (self.keep_last is not None or self.keep_best is not None):
                self._prune()
            if isinstance(self.directory, Path):
                self._last_save = stamp(self.directory), sequence
            group.exchange()

    def _next_sequence(self) -> int:
        """Looks through the folder only if something else has changed it since the last save."""
        if self._last_save and self._last_save[0] == stamp(Path(self.directory)):
            return self._last_save[1] + 1
        if isinstance(self.directory, Path) and self.directory.is_dir():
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
                    _folders.remove(entry.path)
                except StorageError as error:
                    message = f"An old checkpoint was kept. {error}"
                    warnings.warn(message, JaxfluidWarning, stacklevel=4)


def _folder_name(name: object) -> str:
    if not isinstance(name, str) or not name or name[0] == "." or set(name) & {"/", "\0"}:
        raise ArgumentError(f"name is {name!r}. Pass a plain folder name, such as 'step_120'.")
    return name


def _integer(option: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{option} is a {type(value).__name__}. Pass an integer.") from None


def _number(metric: SupportsFloat) -> float:
    try:
        return float(metric)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"metric is {metric!r}. Pass one number, or None.") from None


# Finding the checkpoints in a folder

_Found = tuple[list[CheckpointEntry], list[str]]


class _Listing:
    """The checkpoints in a folder. A manifest is read again only if its file has changed."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._known: dict[str, tuple[object, CheckpointEntry | None]] = {}

    def scan_together(self, group: ProcessGroup, ignore: Collection[str]) -> _Found:
        """What `scan` finds in the first process, so that all try the same ones in turn."""
        entries, failures = self.scan(ignore) if group.leads else ([], [])
        records = [{k: v for k, v in vars(entry).items() if k != "path"} for entry in entries]
        records, failures = group.exchange([records, failures])[0]
        return [CheckpointEntry(self._directory / r["name"], **r) for r in records], failures

    def scan(self, ignore: Collection[str] = ()) -> _Found:
        """The entries in order, and why each checkpoint with an unreadable manifest is not one."""
        try:
            paths = _storage.children(self._directory)
        except FileNotFoundError:
            return [], []
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"Cannot list {self._directory}: {error.strerror}. Name a folder that you can read."
            ) from error
        known, self._known, failures = self._known, {}, []
        # A link, such as "best", is the user's own name for a checkpoint, not another one.
        for path in (p for p in paths if p.name not in ignore and not p.is_symlink()):
            now = _load.version_of(path)
            if path.name in known and known[path.name][0] == now:
                self._known[path.name] = known[path.name]
            elif _load.is_checkpoint(path):
                try:
                    entry = _entry(path, _load.with_manifest(path, lambda _, manifest: manifest))
                except JaxfluidError as error:
                    _raise_if_unreachable(path, error)
                    failures.append(str(error))
                else:
                    self._known[path.name] = now, entry
        entries = (entry for _, entry in self._known.values() if entry)
        return sorted(entries, key=lambda entry: (entry.sequence, entry.step)), failures


def _try_to_read(path: Location, like: PyTree, group: ProcessGroup) -> tuple[PyTree, str | None]:
    """The tree, or the damage that any process found in the shards that it read."""
    tree = damage = None
    with group.sharing_failure():
        try:
            tree = _load.with_manifest(path, functools.partial(_load.read_tree, like=like))
        except (FormatError, NotFoundError, StorageError) as error:
            _raise_if_unreachable(path, error)
            damage = str(error)
        found = [report for report in group.exchange(damage) if report is not None]
    return (None, found[0]) if found else (tree, None)


def _raise_if_unreachable(path: Location, error: JaxfluidError) -> None:
    """A bucket that does not answer is no reason to go back to an older checkpoint."""
    if isinstance(path, BucketPath) and isinstance(error, StorageError):
        raise error


def _entry(path: Location, manifest: _manifest.Manifest) -> CheckpointEntry | None:
    if manifest.entry is None:
        return None
    try:
        return CheckpointEntry(
            path=path, name=path.name, metadata=manifest.metadata, **manifest.entry
        )
    except TypeError as error:
        raise _files.damaged(path / _manifest.NAME, "has no step or sequence") from error


# Background saves that are running, or whose failure nobody has been told about.
_unfinished: dict[Future[None], Location] = {}


def _forget_if_saved(pending: Future[None]) -> None:
    if pending.exception() is None:
        _unfinished.pop(pending, None)


def _finish_saves() -> None:
    for pending, path in list(_unfinished.items()):
        if (failure := pending.exception()) is not None:
            warnings.warn(f"{path} was not saved. {failure}", JaxfluidWarning, stacklevel=1)


_compat.before_exit(_finish_saves)
