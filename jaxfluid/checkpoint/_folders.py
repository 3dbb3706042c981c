"""Telling what a folder is: a checkpoint, a folder of them, or somebody else's."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxfluid import _atomic
from jaxfluid.checkpoint import _files, _manifest, _orbax, _zarr
from jaxfluid.errors import FormatError, JaxfluidError, NotFoundError, StorageError

_OURS = {_manifest.NAME, _zarr.LARGE, _zarr.SMALL, *_orbax.FILES}
_DATA_FILE = re.compile(r"([\d.]+-)?[0-9a-f]{32}")
_PLAIN = "checkpoint"
# File browsers leave these in any folder that they show.
_LITTER = {".DS_Store", ".directory", "Thumbs.db"}


def is_checkpoint(path: _atomic.PathLike) -> bool:
    """Whether `path` is a checkpoint that jaxfluid wrote, sound or not."""
    folder = _atomic.locate(path)
    return _manifest.is_in(folder) or _orbax.has_our_index(folder)


def can_load(path: _atomic.PathLike) -> bool:
    """Whether `path` is a checkpoint of ours or of stock Orbax, sound or not."""
    folder = _atomic.locate(path)
    try:
        return folder.is_dir() and (is_checkpoint(folder) or _orbax.find(folder) is not None)
    except OSError:
        return False


def holds_checkpoints(path: _atomic.PathLike) -> bool:
    """Whether `path` is a folder with checkpoints in it, which `load` refuses by naming them."""
    try:
        return any(map(can_load, _atomic.children(_atomic.locate(path))))
    except OSError:
        return False


def check_replaceable(folder: Path) -> None:
    """Raises `StorageError` if `folder`, which exists, holds what `save` did not put there."""
    names = {child.name for child in folder.iterdir()} - _LITTER
    if names and not is_checkpoint(folder):
        raise StorageError(
            f"{folder} is not a jaxfluid checkpoint, and replacing it would delete what it holds "
            f"({min(names)}, for one). Use another path, or delete the folder yourself."
        )
    foreign = names - _OURS or {
        os.path.relpath(Path(at, name), folder)
        for data in (_zarr.LARGE, _zarr.SMALL, _zarr.INDEX)
        for at, _, files in os.walk(folder / data)
        for name in files
        if name not in _LITTER and not _DATA_FILE.fullmatch(name)
    }
    if foreign:
        raise StorageError(
            f"{folder} holds {min(foreign)}, which is not part of the checkpoint and would be "
            "deleted with it. Move it out, or use another path."
        )


def kind_of(metadata: Mapping[str, Any], attachment: Any) -> str:
    """Such as "program": what has an attachment gives its format as `<kind>_version`."""
    kinds = (key.removesuffix("_version") for key in metadata if key.endswith("_version"))
    return _PLAIN if attachment is None else next(kinds, _PLAIN)


def check_same_kind(path: Path, kind: str) -> None:
    """Raises `StorageError` if `path` is a sound checkpoint of another kind."""
    try:
        manifest = _manifest.read(_atomic.locate(path))
    except JaxfluidError:
        return
    if (old := kind_of(manifest.metadata, manifest.attachment)) != kind:
        raise StorageError(
            f"{path} holds a {old}, which saving a {kind} there would destroy. "
            "Use another path, or delete the folder yourself."
        )


def not_a_checkpoint(folder: Path) -> JaxfluidError:
    """The error that says what `folder` is instead."""
    try:
        inside = [child for child in _atomic.children(folder) if is_checkpoint(child)]
    except FileNotFoundError:
        return NotFoundError(f"There is no checkpoint at {folder}. Check the path.")
    except NotADirectoryError:
        return FormatError(f"{folder} is not a folder, so not a checkpoint. Check the path.")
    except OSError as error:
        return _files.unreadable(folder, error)
    advice = f"Name one of those in it, such as {inside[-1]}" if inside else "Check the path"
    return FormatError(f"{folder} is not a checkpoint: it has no {_manifest.NAME}. {advice}.")
