"""Reading and verifying a checkpoint."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxfluid import _atomic
from jaxfluid.checkpoint import _boxes, _encode, _files, _manifest, _nodes, _orbax, _zarr
from jaxfluid.checkpoint._arrays import Source
from jaxfluid.checkpoint._decode import Decoder
from jaxfluid.checkpoint._folders import is_checkpoint, not_a_checkpoint
from jaxfluid.checkpoint._manifest import Manifest
from jaxfluid.checkpoint._nodes import KeyPath, Node
from jaxfluid.checkpoint._team import ProcessGroup
from jaxfluid.errors import ArgumentTypeError, FormatError, JaxfluidError, NotFoundError

T = TypeVar("T")

_ATTEMPTS = 100


def load(path: _atomic.PathLike, *, like: Any = None, keys: Iterable[Any] | None = None) -> Any:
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
    team = ProcessGroup.holding(like)
    with team.sharing_failure():
        wanted = _key_paths(keys)
        folder = _atomic.locate(path)
        if not is_checkpoint(path) and (plain := _orbax.find(folder)):
            tree = _read_stock_orbax(plain, like, wanted)
        else:
            tree = reading(path, functools.partial(read_tree, like=like, wanted=wanted))
        team.exchange()
    return tree


def read_shapes(path: _atomic.PathLike, *, keys: Iterable[Any] | None = None) -> Any:
    """What `load` returns, with a `jax.ShapeDtypeStruct` for each array. No array is read.

    Give the leaves shardings, and it is a `like` that restores a tree too large for one device.
    """
    read = functools.partial(read_tree, like=None, wanted=_key_paths(keys), abstract=True)
    return reading(path, read)


def load_with_attachment(path: _atomic.PathLike) -> tuple[Any, Any]:
    """The tree at `path` and the second one of `save_with_attachment`, or None."""

    def read(folder: Path, manifest: Manifest) -> tuple[Any, Any]:
        attached = dataclasses.replace(manifest, tree=manifest.attachment)
        return read_tree(folder, manifest, like=None), read_tree(folder, attached, like=None)

    return reading(path, read)


def read_metadata(path: _atomic.PathLike) -> dict[str, Any]:
    """The `metadata` that a checkpoint was saved with, or `{}`. No array is read."""
    return reading(path, lambda _, manifest: manifest.metadata)


def verify(path: _atomic.PathLike) -> None:
    """Checks every file of a checkpoint in little memory; a `FormatError` names a damaged one."""

    def check(folder: Path, manifest: Manifest) -> None:
        _check_orbax_files(folder, manifest)
        reader = _zarr.Reader(folder, manifest.arrays)
        for name in manifest.arrays:
            reader.read(name, None)

    reading(path, check)


def reading(path: _atomic.PathLike, read: Callable[[Path, Manifest], T]) -> T:
    """Calls `read`, again if it failed because a writer replaced the checkpoint meanwhile."""
    attempts = 0
    while True:
        folder = _atomic.locate(path)
        before = _identity(folder)
        try:
            if not is_checkpoint(folder):
                raise not_a_checkpoint(folder)
            return read(folder, _manifest.read(folder))
        except (FormatError, NotFoundError):
            attempts += 1
            if attempts == _ATTEMPTS or _identity(_atomic.locate(path)) == before:
                raise


def read_tree(
    folder: Path,
    manifest: Manifest,
    *,
    like: Any,
    wanted: list[KeyPath] | None = None,
    abstract: bool = False,
) -> Any:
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


def _read_stock_orbax(folder: Path, like: Any, wanted: list[KeyPath] | None) -> Any:
    node, _, arrays = _encode.encode(_orbax.read(folder), max_depth=math.inf)

    def move(name: str, out: np.ndarray) -> None:
        out[...] = arrays.pop(name)

    def copy_part(name: str, box: _boxes.Box, out: np.ndarray) -> None:
        out[...] = arrays[name][tuple(slice(*bounds) for bounds in box)]

    sources = {
        name: Source(
            a.shape, a.dtype, functools.partial(move, name), functools.partial(copy_part, name)
        )
        for name, a in arrays.items()
    }
    return _decode(Decoder(folder, sources), node, like, wanted)


def _decode(decoder: Decoder, node: Node, like: Any, wanted: list[KeyPath] | None) -> Any:
    try:
        if wanted is not None:
            node = decoder.select(node, wanted)
        return decoder.decode(node) if like is None else decoder.decode_like(node, like)
    except RecursionError:
        raise _files.too_deep(decoder.folder) from None


def _key_paths(keys: Iterable[Any] | None) -> list[KeyPath] | None:
    if keys is None:
        return None
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise ArgumentTypeError(f"keys must be a list of keys. Write keys=[{keys!r}].")
    return [tuple(key) if isinstance(key, tuple | list) else (key,) for key in keys]


def _check_orbax_files(folder: Path, manifest: Manifest) -> None:
    for name, checksum in manifest.files.items():
        _files.read(folder / name, checksum)


def _identity(folder: Path) -> tuple[Path, int, int] | None:
    try:
        status = folder.stat()
    except OSError:
        return None
    return folder, status.st_ino, status.st_ctime_ns
