"""Which folders a save may replace, and removing or moving a whole checkpoint."""

import contextlib
import re
from pathlib import Path

from jaxfluid import _atomic, _storage
from jaxfluid._buckets import BucketPath
from jaxfluid._storage import Location
from jaxfluid.checkpoint import _generations, _manifest, _version1
from jaxfluid.checkpoint._load import is_checkpoint
from jaxfluid.checkpoint._orbax import FINISHED, INDEX, ITEM
from jaxfluid.errors import FormatError, StorageError

# File browsers leave these in any folder that they show.
_LITTER = {".DS_Store", ".directory", "Thumbs.db"}
_MARKS = {FINISHED, _generations.CLAIM}
_ORBAX_FILE = re.compile(rf"({_generations.NAME.pattern})?/?({INDEX}|[^/]+/(\.zarray|[\d.]+))")


def check_replaceable(folder: Location) -> None:
    """Raises `StorageError` if `folder`, which exists, holds what `save` did not put there."""
    names = {child.name for child in folder.iterdir()} - _LITTER
    if in_bucket := isinstance(folder, BucketPath):  # What unfinished saves have left may go.
        foreign_item = (
            {ITEM} & names if not (folder / ITEM / _generations.CLAIM).is_file() else set()
        )
        names -= {*filter(_generations.NAME.fullmatch, names), *_generations.SHARED} - foreign_item
    if names and not is_checkpoint(folder):
        raise StorageError(
            f"{folder} is not a jaxfluid checkpoint, and replacing it would delete what it holds "
            f"({min(names)}, for one). Use another path, or delete the folder yourself."
        )
    listed = None
    with contextlib.suppress(FormatError):
        listed = _manifest.read(folder).all_files()

    def is_ours(name: str) -> bool:
        if name.rpartition("/")[2] in _LITTER | _MARKS:
            return True
        if name in (_manifest.NAME, *_generations.SHARED):
            return True
        if listed is not None and not (in_bucket and _generations.NAME.match(name)):
            return name in listed
        return bool(_ORBAX_FILE.fullmatch(name) or _version1.FILE_NAME.fullmatch(name))

    if foreign := [name for name in _storage.sizes(folder) if not is_ours(name)]:
        raise StorageError(
            f"{folder} holds {min(foreign)}, which is not part of the checkpoint and would be "
            "deleted with it. Move it out, or use another path."
        )


def remove(folder: Location) -> None:
    """Deletes a checkpoint, unless it holds something else too. A crash leaves it whole or gone."""
    if isinstance(folder, Path):
        _atomic.remove_directory(folder, check=check_replaceable)
    else:
        check_replaceable(folder)
        _generations.remove(folder)


def move(path: Location, target: Location) -> None:
    """Moves a checkpoint or a file to a new place on the same disk, or in a bucket."""
    if isinstance(path, BucketPath) and isinstance(target, BucketPath):
        _generations.move(path, target)
    else:
        _atomic.move(Path(path), Path(target))
