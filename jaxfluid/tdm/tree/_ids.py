"""The list of item ids in a tree's folder, which never stands beside another tree."""

import codecs
import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from jaxfluid import _atomic
from jaxfluid.data.tables import protect
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.tdm.tree._files import LAYERS, WRITER

IDS, _PREVIOUS = "item_ids.csv", "item_ids.previous.csv"
_HEADER = codecs.BOM_UTF8 + b"item,id"


@contextlib.contextmanager
def replacing_ids(folder: Path, table: pa.Table | None, overwrite: bool) -> Iterator[None]:
    """Around the writing of a tree: the old list goes before it, and the new one comes after."""
    listed, previous = folder / IDS, folder / _PREVIOUS
    with _atomic.explaining_failure(listed):
        if table is not None:
            with _atomic.replace_file(listed, writer=WRITER, overwrite=True) as staging:
                _write(table, staging)
                if not overwrite:
                    _atomic.check_own(listed, WRITER, staging)
                with _set_aside(listed, previous, overwrite) as moved:
                    yield
            if moved or _atomic.is_signed(previous, WRITER):
                previous.unlink()
            return
        with _set_aside(listed, previous, overwrite) as moved:
            yield
    if moved:
        warnings.warn(
            f"The tree in {folder} was saved without ids, so the earlier tree's {IDS} is now "
            f"{_PREVIOUS}. If the items are numbered as before, rename it back.",
            JaxfluidWarning,
            stacklevel=4,
        )


def id_table(ids: Iterable[str | int], n_items: int) -> pa.Table:
    """The rows of the list."""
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


def _is_list(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(len(_HEADER) + 2).rstrip(b"\r\n") == _HEADER


@contextlib.contextmanager
def _set_aside(listed: Path, previous: Path, overwrite: bool) -> Iterator[bool]:
    """Moves the list away, if there is one. It returns if a failure leaves its tree in place."""
    layers = listed.with_name(LAYERS)
    old_tree = _inode(layers)
    if moved := _is_list(listed):
        if not overwrite:
            _atomic.check_own(previous, WRITER)
        listed.replace(previous)
    try:
        yield moved
    except BaseException:
        if moved and _inode(layers) == old_tree:
            previous.replace(listed)
        raise


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.is_file() else None
