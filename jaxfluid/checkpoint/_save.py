"""Writing a checkpoint.

`prepare` checks the tree and splits it into JSON and arrays (`_encode`). `write` has Orbax put the
arrays in a draft (`_writer`), adds the `_manifest`, and commits: on a disk `_atomic` swaps the
folder in, and in a bucket `_generations` replaces the manifest.
"""

import contextlib
import dataclasses
import json
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid import _atomic, _storage
from jaxfluid._buckets import BucketPath
from jaxfluid._files import check_size
from jaxfluid._pytrees import PyTree
from jaxfluid._storage import Location
from jaxfluid.checkpoint import _encode, _files, _generations, _manifest, _nodes, _orbax
from jaxfluid.checkpoint._encode import Leaf
from jaxfluid.checkpoint._folders import check_replaceable
from jaxfluid.checkpoint._generations import Draft
from jaxfluid.checkpoint._load import deferred_arrays, with_manifest
from jaxfluid.checkpoint._nodes import Node
from jaxfluid.checkpoint._process_group import ProcessGroup
from jaxfluid.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    JaxfluidWarning,
    StorageError,
)

_OTHER_FORMATS = (".pdparams", ".pdiparams", ".pdopt", ".safetensors", ".npz")
_PLAIN = "checkpoint"
_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_STEP_INDEX = json.dumps(
    {"item_handlers": {_orbax.ITEM: _HANDLER}, "custom_metadata": _orbax.MARK}
).encode()
_RETRIES = 10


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
            as an exported program. It may be in a bucket, as `gs://` or `s3://`.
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
        write(_storage.location(path), contents, group, any_kind=any_kind)
        group.exchange()  # Nobody returns before the checkpoint is in place.


def copy(source: _atomic.PathLike, target: _atomic.PathLike) -> None:
    """Saves a checkpoint of any kind anew, in the present format, a few arrays at a time."""

    def read(folder: Location, old: _manifest.Manifest) -> None:
        arrays = {name: Leaf(a, a.shape) for name, a in deferred_arrays(folder, old).items()}
        tree, attachment, leaves = _encode.renamed(old.tree, old.attachment, arrays)
        contents = Contents(tree, leaves, old.metadata, attachment)
        write(_storage.location(target), contents, ProcessGroup(), any_kind=True)

    with_manifest(source, read)


@dataclasses.dataclass(frozen=True)
class Contents:
    """A tree that is known to be storable."""

    tree: Node
    arrays: Mapping[str, Leaf]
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
        whole = (array for array in arrays.values() if not array.is_split)
        check_size("A save in the background", sum(array.nbytes for array in whole))
        arrays = {name: array.copy() for name, array in arrays.items()}
    return Contents(node, arrays, plain, attached)


def write(
    path: Location,
    contents: Contents,
    group: ProcessGroup,
    entry: dict[str, object] | None = None,
    *,
    any_kind: bool = False,
) -> None:
    """Writes this process's share. The first process alone goes on to commit."""
    if group.size > 1:
        _check_agreement(path, contents.arrays, group)
    for _ in range(_RETRIES if group.size == 1 else 0):
        with contextlib.suppress(_generations.Overtaken):
            return _write_once(path, contents, group, entry, any_kind)
    _write_once(path, contents, group, entry, any_kind)


def _write_once(
    path: Location,
    contents: Contents,
    group: ProcessGroup,
    entry: dict[str, object] | None,
    any_kind: bool,
) -> None:
    if group.leads and not any_kind:
        check_same_kind(path, _kind_of(contents.metadata, contents.attachment))
    with _drafting(path, group, _orbax.ITEM if entry else "") as (root, subfolder, commit):
        if group.leads and isinstance(path, Path):
            _check_room(path, contents.arrays)
        with _orbax.opening(folder := root / subfolder) as (_, orbax_path):
            from jaxfluid.checkpoint import _writer

            arrays = _writer.write(folder, orbax_path, contents.arrays, group)
        if not group.leads:
            return
        files = {}
        if any(array.nbytes for array in arrays.values()):
            name = f"{subfolder}/{_orbax.INDEX}".removeprefix("/")
            files[name] = _files.checksum(_files.read(root / name))
        if subfolder:  # by which Orbax's manager knows how to read the step
            (root / _orbax.STEP_INDEX).write_bytes(_STEP_INDEX)
            files[_orbax.STEP_INDEX] = _files.checksum(_STEP_INDEX)
        manifest = _manifest.Manifest(
            contents.metadata, entry, contents.tree, arrays, files, contents.attachment, subfolder
        )
        commit(manifest.to_bytes(), manifest.all_files())


@contextlib.contextmanager
def _drafting(path: Location, group: ProcessGroup, subfolder: str) -> Iterator[Draft]:
    """What all processes fill, and what replaces `path` if none of them fails."""
    if group.leads:
        with contextlib.ExitStack() as stack:
            if isinstance(path, BucketPath):
                draft = stack.enter_context(_generations.drafting(path, check_replaceable))
            else:
                root = stack.enter_context(_atomic.replace_directory(path, check=check_replaceable))
                (root / subfolder).mkdir(exist_ok=True)
                draft = Draft(root, subfolder, lambda x, _: (root / _manifest.NAME).write_bytes(x))
            with group.sharing_failure(), _atomic.explaining_failure(path):
                group.exchange([draft.root.name, draft.subfolder])
                yield draft
        return
    # By name, because each machine may mount the shared disk at a place of its own.
    name, subfolder = group.exchange()[0]
    with _atomic.explaining_failure(path):
        if isinstance(path, Path) and not (path.parent / name).is_dir():
            raise StorageError(
                f"Cannot write {path}: it is not the place where process 0 writes. Give every "
                "process the same path, in a bucket or on a disk that they share."
            )
        yield Draft(path.parent / name, subfolder, lambda *_: None)


def check_same_kind(path: Location, kind: str) -> None:
    """Raises `StorageError` if `path` is a sound checkpoint of another kind."""
    try:
        manifest = _manifest.read(_storage.locate(path))
    except FormatError:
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


def _check_room(path: Path, arrays: Mapping[str, Leaf]) -> None:
    size = sum(array.nbytes for array in arrays.values())
    disk = shutil.disk_usage(path.parent)
    if disk.total and size > disk.total - disk.used:  # Some mounts report no size.
        raise StorageError(
            f"Cannot write {path}: its arrays have {size:,} bytes, and the disk has {disk.free:,} "
            "free. Nothing saved earlier is damaged. Make room, or use another disk."
        )


def _check_agreement(path: Location, arrays: Mapping[str, Leaf], group: ProcessGroup) -> None:
    layout = [
        (
            name,
            leaf.shape,
            str(leaf.dtype),
            leaf.is_split and leaf.array.sharding.shard_shape(leaf.array.shape),
        )
        for name, leaf in sorted(arrays.items())
    ]
    place = path.name if isinstance(path, Path) else str(path)
    summaries = group.exchange([place, _files.checksum(repr(layout).encode())])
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
