"""Writing a checkpoint."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid import atomic
from jaxfluid.checkpoint import _encode, _files, _load, _manifest, _orbax, _zarr
from jaxfluid.checkpoint._nodes import Node
from jaxfluid.errors import ArgumentTypeError, StorageError

_OURS = {_manifest.NAME, _zarr.LARGE, _zarr.SMALL, *_orbax.FILES}
# File browsers leave these in any folder that they show.
_LITTER = {".DS_Store", ".directory", "Thumbs.db"}


def save(
    tree: Any,
    path: atomic.PathLike,
    *,
    metadata: Mapping[str, Any] | None = None,
    attachment: Any = None,
) -> None:
    """Saves a pytree as the folder `path`, atomically and durably.

    Whenever the process dies or the disk fills, `path` holds the old checkpoint or the new one,
    whole. Arrays are not copied first, so do not change them during the call.

    Args:
        tree: Any pytree of arrays, PRNG keys, Python numbers, strings, bytes and None.
        path: A new or empty folder, or a checkpoint to replace. Anything else is refused.
        metadata: A small JSON dict, which `read_metadata` returns without reading any array.
        attachment: A second tree, which only `load_with_attachment` reads.
    """
    write(atomic.local_path(path), prepare(tree, metadata, attachment))


@dataclasses.dataclass(frozen=True)
class Contents:
    """A tree that is known to be storable."""

    tree: Node
    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]
    attachment: Node


def prepare(
    tree: Any, metadata: Mapping[str, Any] | None, attachment: Any = None, *, copy: bool = False
) -> Contents:
    """Checks what is to be saved. With `copy`, the result shares no memory with `tree`."""
    plain = _plain_metadata({} if metadata is None else metadata)
    node, attached, arrays = _encode.encode_with_attachment(tree, attachment)
    if copy:
        arrays = {name: array.copy() for name, array in arrays.items()}
    return Contents(node, arrays, plain, attached)


def write(path: Path, contents: Contents, entry: dict[str, Any] | None = None) -> None:
    with atomic.replace_directory(path, check=check_replaceable) as folder:
        arrays = _orbax.write(folder, contents.arrays)
        files = {
            file.relative_to(folder).as_posix(): _files.checksum(file.read_bytes())
            for file in _orbax.index_files(folder)
        }
        manifest = _manifest.Manifest(
            contents.metadata, entry, contents.tree, arrays, files, contents.attachment
        )
        _manifest.write(folder, manifest)


def check_replaceable(folder: Path) -> None:
    """Refuses a folder with anything in it that `save` did not put there."""
    names = {child.name for child in folder.iterdir()} - _LITTER
    if names and not _load.is_checkpoint(folder):
        raise StorageError(
            f"{folder} is not a jaxfluid checkpoint, and replacing it would delete what it holds "
            f"({min(names)}, for one). Use another path, or delete the folder yourself."
        )
    if foreign := names - _OURS:
        raise StorageError(
            f"{folder} holds {min(foreign)}, which is not part of the checkpoint and would be "
            "deleted with it. Move it out, or use another path."
        )


def _plain_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
            return value.item()
        raise TypeError(f"it holds a {type(value).__name__}")

    if not isinstance(metadata, Mapping):
        raise ArgumentTypeError(f"metadata is a {type(metadata).__name__}. Pass a dict.")
    result: dict[str, Any] = {}
    for key, value in metadata.items():
        try:
            result |= json.loads(json.dumps({key: value}, default=plain))
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(
                f"metadata[{key!r}] is not JSON: {error}. Convert it, or put it in the tree."
            ) from error
    return result
