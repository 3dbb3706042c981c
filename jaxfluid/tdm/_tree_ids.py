"""Saves a tree together with the ids of its items."""

import codecs
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from jaxfluid import atomic
from jaxfluid._spreadsheet import protect
from jaxfluid.errors import ArgumentError, StorageError
from jaxfluid.tdm._tree import Tree
from jaxfluid.tdm._tree_files import LAYERS

_NAME, _PREVIOUS = "item_ids.csv", "item_ids.previous.csv"
_HEADER = codecs.BOM_UTF8 + b"item,id\n"


def save_tree(tree: Tree, path: atomic.PathLike, ids: Sequence[str] | None = None) -> Path | None:
    """`tree.save(path)`, with `item_ids.csv` beside it to say that item i is `ids[i]`.

    An apostrophe precedes ids that a spreadsheet would run or rewrite. Without `ids`, the list of
    an earlier tree is removed. Returns the list's path, if there is one.

    The list is never that of another tree: a save that is killed leaves none, and the earlier one
    as `item_ids.previous.csv`.
    """
    listed = atomic.local_path(path) / _NAME
    for earlier in filter(Path.is_file, (listed, listed.with_name(_PREVIOUS))):
        with earlier.open("rb") as file:
            if file.read(len(_HEADER)) != _HEADER:
                raise StorageError(f"{earlier} is not a tree's list of ids. Move it away.")
    if ids is None:
        with _set_aside(listed):
            tree.save(path)
        return None
    if len(ids) != tree.n_items:
        raise ArgumentError(f"The tree has {tree.n_items} items, but there are {len(ids)} ids.")
    table = pa.table({"item": range(len(ids)), "id": protect(pa.array(map(str, ids), pa.string()))})
    with _set_aside(listed), atomic.replace_file(listed) as staging:
        with staging.open("wb") as output:
            output.write(_HEADER)
            pyarrow.csv.write_csv(table, output, pyarrow.csv.WriteOptions(include_header=False))
        tree.save(path)
    return listed


@contextlib.contextmanager
def _set_aside(path: Path) -> Iterator[None]:
    """Moves a list away while its tree is replaced. It returns if a failure left that in place."""
    previous, layers = path.with_name(_PREVIOUS), path.with_name(LAYERS)
    old_tree = layers.stat().st_ino if layers.is_file() else None
    if moved := path.is_file():
        try:
            path.replace(previous)
        except OSError as error:
            raise StorageError(
                f"Cannot replace {path}: {error.strerror}. Save to another folder."
            ) from None
    try:
        yield
    except BaseException:
        if moved and old_tree == (layers.stat().st_ino if layers.is_file() else None):
            previous.replace(path)
        raise
    previous.unlink(missing_ok=True)
