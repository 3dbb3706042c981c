"""Telling a checkpoint from other folders, and reading and verifying it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxfluid import _atomic
from jaxfluid._files import stamp
from jaxfluid._pytrees import PyTree
from jaxfluid.checkpoint import _encode, _files, _manifest, _nodes, _orbax, _zarr
from jaxfluid.checkpoint._arrays import Source
from jaxfluid.checkpoint._decode import Decoder
from jaxfluid.checkpoint._manifest import Manifest
from jaxfluid.checkpoint._nodes import KeyPath, Node
from jaxfluid.checkpoint._process_group import ProcessGroup
from jaxfluid.errors import ArgumentTypeError, FormatError, JaxfluidError, NotFoundError

T = TypeVar("T")

_ATTEMPTS = 100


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


def load(
    path: _atomic.PathLike, *, like: PyTree = None, keys: Iterable[Hashable] | None = None
) -> PyTree:
    """Returns the tree that was saved at `path`, checking every byte that it reads.

    A checkpoint of stock Orbax opens too, as NumPy arrays; it has no checksums to check.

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
        folder = _atomic.locate(path)
        if not is_checkpoint(path) and (plain := _orbax.find(folder)):
            tree = _read_stock_orbax(plain, like, wanted)
        else:
            tree = with_manifest(path, functools.partial(read_tree, like=like, wanted=wanted))
        group.exchange()
    return tree


def read_shapes(path: _atomic.PathLike, *, keys: Iterable[Hashable] | None = None) -> PyTree:
    """What `load` returns, with a `jax.ShapeDtypeStruct` for each array. No array is read.

    Give the leaves shardings, and it is a `like` that restores a tree too large for one device.
    """
    read = functools.partial(read_tree, like=None, wanted=_key_paths(keys), abstract=True)
    return with_manifest(path, read)


def load_with_attachment(path: _atomic.PathLike) -> tuple[PyTree, PyTree, dict[str, Any]]:
    """The tree, the attachment or None, and the metadata, all from one `save_with_attachment`."""

    def read(folder: Path, manifest: Manifest) -> tuple[PyTree, PyTree, dict[str, Any]]:
        tree = read_tree(folder, manifest, like=None)
        attached = dataclasses.replace(manifest, tree=manifest.attachment)
        return tree, read_tree(folder, attached, like=None), manifest.metadata

    return with_manifest(path, read)


def read_metadata(path: _atomic.PathLike) -> dict[str, Any]:
    """The `metadata` that a checkpoint was saved with, or `{}`. No array is read."""
    return with_manifest(path, lambda _, manifest: manifest.metadata)


def read_checksums(path: _atomic.PathLike) -> list[str]:
    """The sorted checksums of a checkpoint's array data, which stand for it. No array is read."""
    arrays = with_manifest(path, lambda _, manifest: manifest.arrays.values())
    return sorted(chunk.checksum for array in arrays for chunk in array.chunks)


def is_managed(path: _atomic.PathLike) -> bool:
    """Whether a `CheckpointManager` saved the checkpoint at `path`."""
    return with_manifest(path, lambda _, manifest: manifest.entry is not None)


def verify(path: _atomic.PathLike) -> None:
    """Checks every file of a checkpoint in little memory; a `FormatError` names a damaged one."""

    def check(folder: Path, manifest: Manifest) -> None:
        _check_orbax_files(folder, manifest)
        reader = _zarr.Reader(folder, manifest.arrays)
        for name in manifest.arrays:
            reader.read(name, None)

    with_manifest(path, check)


def with_manifest(path: _atomic.PathLike, read: Callable[[Path, Manifest], T]) -> T:
    """Calls `read`, again if it failed because a writer replaced the checkpoint meanwhile."""
    attempts = 0
    while True:
        folder = _atomic.locate(path)
        before = folder, stamp(folder)
        try:
            if not is_checkpoint(folder):
                raise _not_a_checkpoint(folder)
            return read(folder, _manifest.read(folder))
        except (FormatError, NotFoundError):
            attempts += 1
            if attempts == _ATTEMPTS or (now := _atomic.locate(path), stamp(now)) == before:
                raise


def _not_a_checkpoint(folder: Path) -> JaxfluidError:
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


def read_tree(
    folder: Path,
    manifest: Manifest,
    *,
    like: PyTree,
    wanted: list[KeyPath] | None = None,
    abstract: bool = False,
) -> PyTree:
    _check_orbax_files(folder, manifest)
    reader = _zarr.Reader(folder, manifest.arrays)
    sources = {
        name: Source(
            a.shape,
            a.dtype,
            functools.partial(reader.read, name),
            functools.partial(reader.read_part, name),
            functools.partial(reader.check_files, name),
        )
        for name, a in manifest.arrays.items()
    }
    try:
        _nodes.check_arrays_used_once(manifest.tree)
        return _decode(Decoder(folder, sources, abstract), manifest.tree, like, wanted)
    except JaxfluidError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        if like is not None:  # The template may be at fault, and a sound file must not be blamed.
            raise
        raise _files.damaged(folder / _manifest.NAME, f"describes no tree ({error!r})") from error


def _read_stock_orbax(folder: Path, like: PyTree, wanted: list[KeyPath] | None) -> PyTree:
    node, _, arrays = _encode.encode(_orbax.read(folder), max_depth=math.inf)

    def move(name: str, out: np.ndarray) -> None:
        out[...] = arrays.pop(name)

    def copy_part(name: str, bounds: _zarr.IndexRange, out: np.ndarray) -> None:
        out[...] = arrays[name][tuple(slice(*axis) for axis in bounds)]

    sources = {
        name: Source(
            a.shape, a.dtype, functools.partial(move, name), functools.partial(copy_part, name)
        )
        for name, a in arrays.items()
    }
    return _decode(Decoder(folder, sources), node, like, wanted)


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


def _check_orbax_files(folder: Path, manifest: Manifest) -> None:
    for name, checksum in manifest.files.items():
        _files.read(folder / name, checksum)
