"""Finding and reading the checkpoints in a manager's folder."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from jaxfluid import atomic
from jaxfluid.checkpoint import _files, _folders, _load, _manifest
from jaxfluid.checkpoint._team import Team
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


def scan_together(directory: Path, team: Team) -> tuple[list[CheckpointEntry], list[str]]:
    """What `scan` finds in the first process, so that all try the same ones in turn."""
    entries, failures = scan(directory) if team.leads else ([], [])
    records = [{k: v for k, v in vars(entry).items() if k != "path"} for entry in entries]
    records, failures = team.exchange([records, failures])[0]
    return [CheckpointEntry(directory / r["name"], **r) for r in records], failures


def scan(directory: Path) -> tuple[list[CheckpointEntry], list[str]]:
    """The entries in order, and why each checkpoint with an unreadable manifest is not one."""
    try:
        paths = atomic.children(directory)
    except FileNotFoundError:
        return [], []
    except OSError as error:
        raise StorageError(
            f"Cannot list {directory}: {error.strerror}. Name a folder that you can read."
        ) from error
    entries, failures = [], []
    # A link, such as "best", is the user's own name for a checkpoint, not another one.
    for path in (p for p in paths if not p.is_symlink() and _folders.is_checkpoint(p)):
        try:
            entry = _entry(path, _load.reading(path, lambda _, manifest: manifest))
        except JaxfluidError as error:
            failures.append(str(error))
        else:
            entries += [entry] if entry else []
    return sorted(entries, key=lambda entry: (entry.sequence, entry.step)), failures


def try_to_read(path: Path, like: Any, team: Team) -> tuple[Any, str | None]:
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
