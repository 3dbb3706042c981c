"""The list of item ids in a tree's folder, which never stands beside another tree."""

import codecs
import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from jaxfluid import atomic
from jaxfluid._spreadsheet import protect
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning, StorageError
from jaxfluid.tdm._tree_files import LAYERS

_NAME, _PREVIOUS = "item_ids.csv", "item_ids.previous.csv"
_HEADER = codecs.BOM_UTF8 + b"item,id"


@contextlib.contextmanager
def replacing_ids(folder: Path, ids: Iterable[str | int] | None, n_items: int) -> Iterator[None]:
    """Around the writing of a tree: the old list goes before it, and the new one comes after."""
    listed, previous = folder / _NAME, folder / _PREVIOUS
    with atomic.explaining_failure(listed):
        if ids is not None:
            table = _table(ids, n_items)
            _refuse_foreign(listed)
            with _set_aside(listed, previous), atomic.replace_file(listed) as staging:
                _write(table, staging)
                yield
            if _is_ours(previous):
                previous.unlink()
            return
        with _set_aside(listed, previous) as moved:
            yield
    if moved:
        warnings.warn(
            f"The tree in {folder} was saved without ids, so the earlier tree's {_NAME} is now "
            f"{_PREVIOUS}. If the items are numbered as before, rename it back.",
            JaxfluidWarning,
            stacklevel=4,
        )


def _table(ids: Iterable[str | int], n_items: int) -> pa.Table:
    if isinstance(ids, str | bytes | Mapping | Set) or not isinstance(ids, Iterable):
        raise ArgumentTypeError(f"ids is {ids!r:.40}. Pass a list with item i's id at index i.")
    texts = pa.array(map(str, ids), pa.string())
    if len(texts) != n_items:
        raise ArgumentError(
            f"The tree has {n_items} items, but there are {len(texts)} ids. Give one for each item."
        )
    return pa.table({"item": range(n_items), "id": protect(texts)})


def _write(table: pa.Table, path: Path) -> None:
    with path.open("wb") as file:
        file.write(_HEADER + b"\n")
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(len(_HEADER) + 2).rstrip(b"\r\n") == _HEADER


def _refuse_foreign(path: Path) -> None:
    if path.exists() and not _is_ours(path):
        raise StorageError(f"{path} is not a tree's list of ids. Move it away.")


@contextlib.contextmanager
def _set_aside(listed: Path, previous: Path) -> Iterator[bool]:
    """Moves our list away, if there is one. It returns if a failure leaves its tree in place."""
    layers = listed.with_name(LAYERS)
    old_tree = _inode(layers)
    if moved := _is_ours(listed):
        _refuse_foreign(previous)
        listed.replace(previous)
    try:
        yield moved
    except BaseException:
        if moved and _inode(layers) == old_tree:
            previous.replace(listed)
        raise


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.is_file() else None
