"""Folders that may be on a disk or in a bucket."""

import os
from pathlib import Path

from jaxfluid import _atomic
from jaxfluid._buckets import BucketPath

Location = Path | BucketPath


def location(path: _atomic.PathLike) -> Location:
    """The bucket's path for a URL, and otherwise `_atomic.local_path`."""
    return BucketPath.parse(path) or _atomic.local_path(path)


def locate(path: _atomic.PathLike) -> Location:
    """Where to read `path`; see `_atomic.locate`."""
    return BucketPath.parse(path) or _atomic.locate(path)


def children(folder: Location) -> list[Location]:
    """What is in `folder`, in order, without the hidden files of writers."""
    is_local = isinstance(folder, Path)
    return [*(_atomic.children(Path(folder)) if is_local else sorted(folder.iterdir()))]


def sizes(folder: Location) -> dict[str, int]:
    """The size of each file below `folder`, by its relative name. A link to a folder is a file."""
    if isinstance(folder, BucketPath):
        return folder.sizes()
    found: dict[str, int] = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                found |= {f"{entry.name}/{name}": n for name, n in sizes(Path(entry)).items()}
            else:
                found[entry.name] = entry.stat(follow_symlinks=entry.is_file()).st_size
    return found
