"""Finding and reading the checkpoints in a manager's folder."""

import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxfluid import _atomic
from jaxfluid.checkpoint import _files, _folders, _load, _manifest
from jaxfluid.checkpoint._team import ProcessGroup
from jaxfluid.errors import FormatError, JaxfluidError, NotFoundError, StorageError


@dataclasses.dataclass(frozen=True)
class CheckpointEntry:
    """One checkpoint of a manager: where it is, and what its `save` was given.

    A higher `sequence` means saved later, whatever the step.
    """

    path: Path
    name: str
    step: int
    metric: float | None
    metadata: dict[str, Any]
    sequence: int


Found = tuple[list[CheckpointEntry], list[str]]
_Stamp = tuple[int, int, int] | None


class Listing:
    """The checkpoints in a folder. A manifest is read again only if its file has changed."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._known: dict[str, tuple[_Stamp, CheckpointEntry | None]] = {}

    def scan_together(self, team: ProcessGroup, ignore: Collection[str]) -> Found:
        """What `scan` finds in the first process, so that all try the same ones in turn."""
        entries, failures = self.scan(ignore) if team.leads else ([], [])
        records = [{k: v for k, v in vars(entry).items() if k != "path"} for entry in entries]
        records, failures = team.exchange([records, failures])[0]
        return [CheckpointEntry(self._directory / r["name"], **r) for r in records], failures

    def scan(self, ignore: Collection[str] = ()) -> Found:
        """The entries in order, and why each checkpoint with an unreadable manifest is not one."""
        try:
            paths = _atomic.children(self._directory)
        except FileNotFoundError:
            return [], []
        except OSError as error:
            raise StorageError(
                f"Cannot list {self._directory}: {error.strerror}. Name a folder that you can read."
            ) from error
        known, self._known, failures = self._known, {}, []
        # A link, such as "best", is the user's own name for a checkpoint, not another one.
        for path in (p for p in paths if p.name not in ignore and not p.is_symlink()):
            now = stamp(path / _manifest.NAME)
            if now is not None and path.name in known and known[path.name][0] == now:
                self._known[path.name] = known[path.name]
            elif _folders.is_checkpoint(path):
                try:
                    entry = _entry(path, _load.reading(path, lambda _, manifest: manifest))
                except JaxfluidError as error:
                    failures.append(str(error))
                else:
                    self._known[path.name] = now, entry
        entries = (entry for _, entry in self._known.values() if entry)
        return sorted(entries, key=lambda entry: (entry.sequence, entry.step)), failures


def stamp(path: Path) -> _Stamp:
    """What changes when the file `path` does, or the list of names in the folder `path`."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def try_to_read(path: Path, like: Any, team: ProcessGroup) -> tuple[Any, str | None]:
    """The tree, or the damage that any process found in the shards that it read."""
    tree = damage = None
    with team.sharing_failure():
        try:
            tree = _load.reading(path, functools.partial(_load.read_tree, like=like))
        except (FormatError, NotFoundError, StorageError) as error:
            damage = str(error)
        found = [report for report in team.exchange(damage) if report is not None]
    return (None, found[0]) if found else (tree, None)


def _entry(path: Path, manifest: _manifest.Manifest) -> CheckpointEntry | None:
    if manifest.entry is None:
        return None
    try:
        return CheckpointEntry(
            path=path, name=path.name, metadata=manifest.metadata, **manifest.entry
        )
    except TypeError as error:
        raise _files.damaged(path / _manifest.NAME, "has no step or sequence") from error
