"""Telling a checkpoint from other folders, and reading and verifying it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxfluid import _atomic, _storage
from jaxfluid._files import Deferred, stamp, watch, whole_version
from jaxfluid._pytrees import PyTree
from jaxfluid._storage import Location
from jaxfluid.checkpoint import (
    _arrays,
    _encode,
    _files,
    _manifest,
    _nodes,
    _orbax,
    _stock,
    _version1,
)
from jaxfluid.checkpoint._arrays import Request
from jaxfluid.checkpoint._decode import Decoder
from jaxfluid.checkpoint._manifest import Manifest
from jaxfluid.checkpoint._nodes import KeyPath, Node
from jaxfluid.checkpoint._process_group import ProcessGroup
from jaxfluid.errors import (
    ArgumentTypeError,
    FormatError,
    JaxfluidError,
    NotFoundError,
    StorageError,
)

T = TypeVar("T")

_ATTEMPTS = 100


def is_checkpoint(path: _atomic.PathLike) -> bool:
    """Whether `path` is a checkpoint that jaxfluid wrote, sound or not."""
    if _manifest.is_in(folder := _storage.locate(path)):
        return True
    if not isinstance(folder, Path):  # where only a committed save has this file
        return (folder / _orbax.FINISHED).is_file() and _orbax.is_marked(folder / _orbax.STEP_INDEX)
    if folder.name == _orbax.ITEM and _orbax.is_marked(folder.parent / _orbax.STEP_INDEX):
        return False  # It is part of a step.
    return any(_orbax.is_marked(folder / name) for name in (_orbax.INDEX, _orbax.STEP_INDEX))


def can_load(path: _atomic.PathLike) -> bool:
    """Whether `path` is a checkpoint of ours or of stock Orbax, sound or not."""
    folder = _storage.locate(path)
    with _ignoring_disk_errors():
        return is_checkpoint(folder) or _stock.find(folder) is not None
    return False


def holds_checkpoints(path: _atomic.PathLike) -> bool:
    """Whether `path` is a folder with checkpoints in it, which `load` refuses by naming them."""
    with _ignoring_disk_errors():
        return any(map(can_load, _storage.children(_storage.locate(path))))
    return False


@contextlib.contextmanager
def _ignoring_disk_errors() -> Iterator[None]:
    """Reading the path will say what is wrong. A bucket that does not answer is raised here."""
    try:
        yield
    except StorageError:
        raise
    except OSError:
        pass


def load(
    path: _atomic.PathLike, *, like: PyTree = None, keys: Iterable[Hashable] | None = None
) -> PyTree:
    """Returns the tree that was saved at `path`, checking every byte that it reads.

    A checkpoint of stock Orbax opens too, as NumPy arrays; it has no checksums to check. Of the
    folder of Orbax's manager it is the highest step, and a step's named items come as a dict.

    Args:
        path: The checkpoint's folder.
        like: A tree with the same keys, shapes and dtypes, which gives the result its classes and
            shardings. Its leaves may be `jax.ShapeDtypeStruct`s, or arrays that were donated.
            If they span several processes, all call this together, and each reads its shards.
        keys: Reads only these parts, and returns them in nested dicts. Each is a top-level key,
            field name or index, or a tuple of them: `["step", ("params", "fc.weight")]`.
    """
    group = ProcessGroup.holding(like)
    with group.sharing_failure():
        wanted = _key_paths(keys)
        if not is_checkpoint(path) and (stock := _stock.find(_storage.locate(path))):
            tree = _read_stock(stock, like, wanted)
        else:
            tree = with_manifest(path, functools.partial(read_tree, like=like, wanted=wanted))
        group.exchange()
    return tree


def read_shapes(path: _atomic.PathLike, *, keys: Iterable[Hashable] | None = None) -> PyTree:
    """What `load` returns, with a `jax.ShapeDtypeStruct` for each array. No array is read.

    Give the leaves shardings, and it is a `like` that restores a tree too large for one device.
    """
    wanted = _key_paths(keys)

    def read(folder: Location, manifest: Manifest) -> PyTree:
        def describe(node: Node, *_: object) -> PyTree:
            return _arrays.describe(node, manifest.arrays[node["name"]])

        with _reading(folder, manifest, None):
            return _decode(Decoder(folder, describe), manifest.tree, None, wanted)

    return with_manifest(path, read)


def load_with_attachment(path: _atomic.PathLike) -> tuple[PyTree, PyTree, dict[str, Any]]:
    """The tree, the attachment or None, and the metadata, all from one `save_with_attachment`."""

    def read(folder: Location, manifest: Manifest) -> tuple[PyTree, PyTree, dict[str, Any]]:
        tree = read_tree(folder, manifest, like=None)
        attached = dataclasses.replace(manifest, tree=manifest.attachment)
        return tree, read_tree(folder, attached, like=None), manifest.metadata

    return with_manifest(path, read)


def load_deferred(path: _atomic.PathLike) -> tuple[PyTree, PyTree, dict[str, Any]]:
    """As `load_with_attachment`, for stock Orbax too, but with a `Deferred` for each array."""
    if not is_checkpoint(path) and (stock := _stock.find(_storage.locate(path))):
        return _stock.Reader(stock).tree, None, {}

    def read(folder: Location, manifest: Manifest) -> tuple[PyTree, PyTree, dict[str, Any]]:
        arrays = deferred_arrays(folder, manifest)

        def defer(node: Node, *_: object) -> Deferred:
            if "key_impl" not in node:
                return arrays[node["name"]]
            keys = _arrays.describe(node, arrays[node["name"]])
            return dataclasses.replace(arrays[node["name"]], shape=keys.shape, dtype=keys.dtype)

        with _reading(folder, manifest, None):
            trees = (manifest.tree, manifest.attachment)
            tree, attachment = (_decode(Decoder(folder, defer), node, None, None) for node in trees)
        return tree, attachment, manifest.metadata

    return with_manifest(path, read)


def deferred_arrays(folder: Location, manifest: Manifest) -> dict[str, Deferred]:
    """The stored arrays by name, once their files are seen to have the right sizes."""
    reader = _reader(folder, manifest)

    def read(name: str) -> np.ndarray:
        request = Request({"kind": "numpy"}, manifest.arrays[name], None, on_device=False)
        return _arrays.restore(reader, {name: request})[name]

    for name in manifest.arrays:
        reader.check_files(name)
    arrays = manifest.arrays.items()
    return {name: Deferred(a.shape, a.dtype, functools.partial(read, name)) for name, a in arrays}


def read_metadata(path: _atomic.PathLike) -> dict[str, Any]:
    """The `metadata` that a checkpoint was saved with, or `{}`. No array is read."""
    return with_manifest(path, lambda _, manifest: manifest.metadata)


def read_checksums(path: _atomic.PathLike) -> list[str]:
    """The sorted checksums of a checkpoint's array data, which stand for it. No array is read."""
    arrays = with_manifest(path, lambda _, manifest: manifest.arrays.values())
    return sorted(checksum for array in arrays for checksum in array.checksums)


def is_managed(path: _atomic.PathLike) -> bool:
    """Whether a `CheckpointManager` saved the checkpoint at `path`."""
    return with_manifest(path, lambda _, manifest: manifest.entry is not None)


def verify(path: _atomic.PathLike) -> None:
    """Checks every file of a checkpoint in little memory; a `FormatError` names a damaged one."""

    def check(folder: Location, manifest: Manifest) -> None:
        _check_orbax_files(folder, manifest)
        reader = _reader(folder, manifest)
        for name in manifest.arrays:
            reader.check_files(name)
            reader.verify(name)

    with_manifest(path, check)


def with_manifest(path: _atomic.PathLike, read: Callable[[Location, Manifest], T]) -> T:
    """Calls `read`, again if it failed because a writer replaced the checkpoint meanwhile."""
    attempts = 0
    while True:
        folder = _storage.locate(path)
        before = folder, version_of(folder)
        try:
            if not is_checkpoint(folder):
                raise _not_a_checkpoint(folder)
            return read(folder, _manifest.read(folder))
        except (FormatError, NotFoundError):
            attempts += 1
            if attempts == _ATTEMPTS or (now := _storage.locate(path), version_of(now)) == before:
                raise


def version_of(folder: Location) -> object:
    """What changes when the checkpoint is replaced."""
    manifest = folder / _manifest.NAME
    return (
        (stamp(Path(folder)), stamp(manifest)) if isinstance(manifest, Path) else manifest.version()
    )


def _not_a_checkpoint(folder: Location) -> JaxfluidError:
    """The error that says what `folder` is instead."""
    try:
        inside = [child for child in _storage.children(folder) if is_checkpoint(child)]
        if not (inside or isinstance(folder, Path)):
            raise FileNotFoundError
    except FileNotFoundError:
        return NotFoundError(f"There is no checkpoint at {folder}. Check the path.")
    except NotADirectoryError:
        return FormatError(f"{folder} is not a folder, so not a checkpoint. Check the path.")
    except OSError as error:
        return _files.unreadable(folder, error)
    advice = f"Name one of those in it, such as {inside[-1]}" if inside else "Check the path"
    return FormatError(f"{folder} is not a checkpoint: it has no {_manifest.NAME}. {advice}.")


def read_tree(
    folder: Location, manifest: Manifest, *, like: PyTree, wanted: list[KeyPath] | None = None
) -> PyTree:
    with _reading(folder, manifest, like):
        reader = _reader(folder, manifest)
        return _restore(folder, reader, manifest.arrays, manifest.tree, like, wanted)


def _reader(folder: Location, manifest: Manifest) -> _orbax.Reader | _version1.Reader:
    folder = folder / manifest.subfolder
    try:
        sizes = _storage.sizes(folder)
    except FileNotFoundError:
        sizes = {}
    except OSError as error:
        raise _files.unreadable(folder, error) from error
    kind = _version1.Reader if manifest.version == 1 else _orbax.Reader
    return kind(folder, manifest.arrays, sizes)


@contextlib.contextmanager
def _reading(folder: Location, manifest: Manifest, like: PyTree) -> Iterator[None]:
    """Checks Orbax's own files, and blames the manifest for a tree that makes no sense."""
    _check_orbax_files(folder, manifest)
    try:
        _nodes.check_arrays_used_once(manifest.tree)
        yield
    except JaxfluidError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        if like is not None:  # The template may be at fault, and a sound file must not be blamed.
            raise
        raise _files.damaged(folder / _manifest.NAME, f"describes no tree ({error!r})") from error


@whole_version
def _read_stock(folder: Location, like: PyTree, wanted: list[KeyPath] | None) -> PyTree:
    if isinstance(folder, Path):
        watch(folder)
        watch(folder / _orbax.INDEX)
    reader = _stock.Reader(folder)
    node, _, leaves = _encode.encode(reader.tree, max_depth=math.inf)
    reader.arrays = {name: leaf.array for name, leaf in leaves.items()}
    return _restore(folder, reader, reader.arrays, node, like, wanted)


def _restore(
    folder: Location,
    reader: _arrays.Reader,
    stored: Mapping[str, Any],
    tree: Node,
    like: PyTree,
    wanted: list[KeyPath] | None,
) -> PyTree:
    """Decodes twice: to check the template and find the arrays, and then with those arrays."""
    requests: dict[str, Request] = {}

    def request(node: Node, like: PyTree, where: str) -> PyTree:
        requests[node["name"]] = Request.of(node, stored[node["name"]], like, where)
        return like

    _decode(Decoder(folder, request), tree, like, wanted)
    arrays = _arrays.restore(reader, requests)
    return _decode(Decoder(folder, lambda node, *_: arrays[node["name"]]), tree, like, wanted)


def _decode(decoder: Decoder, node: Node, like: PyTree, wanted: list[KeyPath] | None) -> PyTree:
    try:
        if wanted is not None:
            node = decoder.select(node, wanted)
        return decoder.decode(node) if like is None else decoder.decode_like(node, like)
    except RecursionError:
        raise _files.too_deep(decoder.folder) from None


def _key_paths(keys: Iterable[Hashable] | None) -> list[KeyPath] | None:
    if keys is None:
        return None
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise ArgumentTypeError(f"keys must be a list of keys. Write keys=[{keys!r}].")
    return [tuple(key) if isinstance(key, tuple | list) else (key,) for key in keys]


def _check_orbax_files(folder: Location, manifest: Manifest) -> None:
    for name, checksum in manifest.files.items():
        _files.check(folder / name, checksum)
