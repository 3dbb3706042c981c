"""A file that holds its arrays with their names: a pickle, or a format of the registry."""

from pathlib import Path, PurePosixPath
from typing import Any

from jaxfluid._files import head, watch
from jaxfluid.errors import FormatError
from jaxfluid.paddle.formats import _foreign, _pickle
from jaxfluid.paddle.formats._folder import refuse_lfs_pointer
from jaxfluid.paddle.formats._loaded import Loaded
from jaxfluid.paddle.formats._registry import format_of


def read(path: Path, *, deferred: bool) -> Loaded:
    """Without `deferred`, a pickle's arrays are read in the same pass as its structure."""
    watch(path)
    start = head(path)
    if found := format_of(start):  # first, since the length in safetensors can look like a pickle
        return Loaded(found.name, found.read(path), has_checksums=found.has_checksums)
    if _pickle.starts_as_pickle(start):
        _foreign.refuse_torch_pickle(path, start)
        return Loaded("Paddle pickle", *_pickle.read(path, deferred=deferred))
    refuse_lfs_pointer(path)
    _foreign.refuse_archive(path)
    cause = "neither a checkpoint nor a Paddle weight file" if start else "empty"
    raise FormatError(f"{path} is {cause}. Check the path, or copy the file again.")


def part_path(listing: Path, name: Any) -> Path:
    """The file that `listing` calls `name`. It may be a link, as in a cache of downloads."""
    is_plain = isinstance(name, str) and name.isprintable() and "\\" not in name
    if not is_plain or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise FormatError(
            f"{listing} names the part {name!r}, which is not a file within its folder. Use "
            "another copy of it."
        )
    return listing.parent / name


def read_part(path: Path) -> Loaded:
    """One of the files of a checkpoint, with its arrays deferred."""
    part = read(path, deferred=True)
    if not isinstance(part.value, dict):
        raise FormatError(f"{path} does not hold arrays by name. Copy or save the folder again.")
    return part
