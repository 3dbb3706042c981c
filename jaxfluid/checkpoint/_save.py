"""Writing a checkpoint, and refusing a folder whose contents it must not replace.

`prepare` checks the tree and splits it into JSON and arrays (`_encode`). `write` has `_orbax` put
the arrays in a hidden folder, adds the `_manifest`, and lets `_atomic` swap that folder in.
"""

import contextlib
import dataclasses
import json
import math
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid import _atomic
from jaxfluid._files import check_size
from jaxfluid._pytrees import PyTree
from jaxfluid.checkpoint import _encode, _files, _manifest, _nodes, _orbax, _zarr
from jaxfluid.checkpoint._load import is_checkpoint
from jaxfluid.checkpoint._nodes import Node
from jaxfluid.checkpoint._process_group import ProcessGroup
from jaxfluid.checkpoint._shards import Arrays, Shards
from jaxfluid.errors import (
    ArgumentError,
    ArgumentTypeError,
    JaxfluidError,
    JaxfluidWarning,
    StorageError,
)

_OTHER_FORMATS = (".pdparams", ".pdiparams", ".pdopt", ".safetensors", ".npz")
_OURS = {_manifest.NAME, _zarr.LARGE, _zarr.SMALL, *_orbax.FILES}
_DATA_FILE = re.compile(r"([\d.]+-)?[0-9a-f]{32}")
_PLAIN = "checkpoint"
# File browsers leave these in any folder that they show.
_LITTER = {".DS_Store", ".directory", "Thumbs.db"}


def save(
    tree: PyTree, path: _atomic.PathLike, *, metadata: Mapping[str, object] | None = None
) -> None:
    """Saves a pytree as the folder `path`, atomically and durably.

    Whenever the process dies or the disk fills, `path` holds the old checkpoint or the new one,
    whole. Arrays are not copied first, so do not change them during the call.

    If an array spans several processes, they all call this together, and each writes its shards.

    Args:
        tree: Any pytree of arrays of any shape, PRNG keys, Python numbers, strings, bytes and None.
        path: A new or empty folder, or a checkpoint to replace. Anything else is refused, such
            as an exported program.
        metadata: A small JSON dict, for `jf.checkpoint.read_metadata`.

    Example:
        >>> jf.save({"step": 7, "w": jnp.ones(2)}, "run", metadata={"note": "first try"})
        >>> jf.load("run")
        {'step': 7, 'w': Array([1., 1.], dtype=float32)}
        >>> jf.checkpoint.read_metadata("run")
        {'note': 'first try'}
    """
    save_with_attachment(tree, None, path, metadata=metadata)
    if (suffix := Path(path).suffix) in _OTHER_FORMATS:
        warnings.warn(
            f"{path} is now a jaxfluid checkpoint, which is a folder and not a {suffix} file. "
            "To write another format, use jf.paddle.save or jf.io.convert.",
            JaxfluidWarning,
            stacklevel=2,
        )


def save_with_attachment(
    tree: PyTree,
    attachment: PyTree,
    path: _atomic.PathLike,
    *,
    metadata: Mapping[str, object] | None,
    any_kind: bool = False,
) -> None:
    """Like `save`, with a second tree that only `load_with_attachment` reads.

    With `any_kind`, it replaces a checkpoint, an export or a recommender alike.
    """
    group = ProcessGroup.holding(tree, attachment)
    with group.sharing_failure():
        contents = prepare(tree, metadata, attachment)
        write(_atomic.local_path(path), contents, group, any_kind=any_kind)
        group.exchange()  # Nobody returns before the checkpoint is in place.


@dataclasses.dataclass(frozen=True)
class Contents:
    """A tree that is known to be storable."""

    tree: Node
    arrays: Arrays
    metadata: dict[str, Any]
    attachment: Node


def prepare(
    tree: PyTree,
    metadata: Mapping[str, object] | None,
    attachment: PyTree = None,
    *,
    copy: bool = False,
) -> Contents:
    """Checks what is to be saved. With `copy`, the result shares no memory with `tree`."""
    plain = _plain_metadata({} if metadata is None else metadata)
    node, attached, arrays = _encode.encode(tree, attachment)
    if copy:
        whole = (array for array in arrays.values() if not isinstance(array, Shards))
        check_size("A save in the background", sum(array.nbytes for array in whole))
        arrays = {name: array.copy() for name, array in arrays.items()}
    return Contents(node, arrays, plain, attached)


def write(
    path: Path,
    contents: Contents,
    group: ProcessGroup,
    entry: dict[str, object] | None = None,
    *,
    any_kind: bool = False,
) -> None:
    """Writes this process's share. The first process alone goes on to put the folder in place."""
    if group.size > 1:
        _check_agreement(path, contents.arrays, group)
    if group.leads and not any_kind:
        check_same_kind(path, _kind_of(contents.metadata, contents.attachment))
    with _staging(path, group) as folder:
        if group.leads:
            _check_room(path, contents.arrays)
        arrays = _orbax.write(folder, contents.arrays, group)
        if not group.leads:
            return
        files = {
            file.relative_to(folder).as_posix(): _files.checksum(file.read_bytes())
            for file in _orbax.index_files(folder)
        }
        manifest = _manifest.Manifest(
            contents.metadata, entry, contents.tree, arrays, files, contents.attachment
        )
        _manifest.write(folder, manifest)


@contextlib.contextmanager
def _staging(path: Path, group: ProcessGroup) -> Iterator[Path]:
    """The folder that all processes fill, and that replaces `path` if none of them fails."""
    if group.leads:
        with (
            _atomic.replace_directory(path, check=check_replaceable) as folder,
            group.sharing_failure(),
            _atomic.explaining_failure(path),
        ):
            group.exchange(folder.name)
            yield folder
        return
    # By name, because each machine may mount the shared disk at a place of its own.
    folder = path.parent / group.exchange()[0]
    with _atomic.explaining_failure(path):
        if not folder.is_dir():
            raise StorageError(
                f"Cannot write {path}: it is not the place where process 0 writes. Give every "
                "process the same path, on a disk that they share."
            )
        yield folder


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


def check_same_kind(path: Path, kind: str) -> None:
    """Raises `StorageError` if `path` is a sound checkpoint of another kind."""
    try:
        manifest = _manifest.read(_atomic.locate(path))
    except JaxfluidError:
        return
    if (old := _kind_of(manifest.metadata, manifest.attachment)) != kind:
        raise StorageError(
            f"{path} holds a {old}, which saving a {kind} there would destroy. "
            "Use another path, or delete the folder yourself."
        )


def _kind_of(metadata: Mapping[str, object], attachment: PyTree) -> str:
    """Such as "program": what has an attachment gives its format as `<kind>_version`."""
    kinds = (key.removesuffix("_version") for key in metadata if key.endswith("_version"))
    return _PLAIN if attachment is None else next(kinds, _PLAIN)


def _check_room(path: Path, arrays: Arrays) -> None:
    size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values())
    disk = shutil.disk_usage(path.parent)
    if disk.total and size > disk.total - disk.used:  # Some mounts report no size.
        raise StorageError(
            f"Cannot write {path}: its arrays have {size:,} bytes, and the disk has {disk.free:,} "
            "free. Nothing saved earlier is damaged. Make room, or use another disk."
        )


def _check_agreement(path: Path, arrays: Arrays, group: ProcessGroup) -> None:
    shared = [
        (n, a.shape, str(a.dtype), a.ranges) for n, a in arrays.items() if isinstance(a, Shards)
    ]
    layout = [(name, array.shape, str(array.dtype)) for name, array in sorted(arrays.items())]
    summaries = group.exchange(
        [path.name, _files.checksum(repr([sorted(shared), layout]).encode())]
    )
    for rank, (name, digest) in enumerate(summaries):
        if name != summaries[0][0]:
            problem = f"saves {name!r} and process 0 {summaries[0][0]!r}"
        elif digest != summaries[0][1]:
            problem = "has other keys, shapes, dtypes or shardings than process 0"
        else:
            continue
        raise ArgumentError(
            f"Cannot save {path}: process {rank} {problem}. Save the same tree to the same path "
            "in every process."
        )


def _plain_metadata(metadata: Mapping[str, object]) -> dict[str, Any]:
    def plain(value: object) -> object:
        if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
            return value.item()
        raise TypeError(f"it holds a {type(value).__name__}")

    if not isinstance(metadata, Mapping):
        raise ArgumentTypeError(f"metadata is a {type(metadata).__name__}. Pass a dict.")
    _check_depth(metadata)
    result: dict[str, Any] = {}
    for key, value in metadata.items():
        try:
            result |= json.loads(json.dumps({key: value}, default=plain))
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(
                f"metadata[{key!r}] is not JSON: {error}. Convert it, or put it in the tree."
            ) from error
    return result


def _check_depth(metadata: Mapping[str, object]) -> None:
    level: list[object] = [metadata]
    for _ in range(_nodes.MAX_DEPTH + 1):
        nested = {id(value): value for value in level if isinstance(value, Mapping | list | tuple)}
        if not nested:
            return
        level = [x for v in nested.values() for x in (v.values() if isinstance(v, Mapping) else v)]
    raise ArgumentError(
        f"metadata contains itself, or is nested deeper than the limit of {_nodes.MAX_DEPTH} "
        "levels. Flatten it."
    )
