"""Saves a tree together with the ids of its items."""

import codecs
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from jaxfluid import atomic
from jaxfluid.errors import ArgumentError, StorageError
from jaxfluid.tdm._tree import Tree
from jaxfluid.tdm.log._spreadsheet import protect

_NAME = "item_ids.csv"
_HEADER = codecs.BOM_UTF8 + b"item,id\n"


def save_tree(tree: Tree, folder: atomic.PathLike, ids: Sequence[str] | None = None) -> Path | None:
    """`tree.save(folder)`, with `item_ids.csv` beside it to say that item i is `ids[i]`.

    An apostrophe precedes ids that a spreadsheet would run or rewrite. Without `ids`, the list of
    an earlier tree is removed. Returns the list's path, if there is one.
    """
    path = atomic.local_path(folder) / _NAME
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_HEADER)) != _HEADER:
                raise StorageError(f"{path} is not a tree's list of ids. Move it away.")
    if ids is None:
        tree.save(folder)
        path.unlink(missing_ok=True)
        return None
    if len(ids) != tree.n_items:
        raise ArgumentError(f"The tree has {tree.n_items} items, but there are {len(ids)} ids.")
    table = pa.table({"item": range(len(ids)), "id": protect(pa.array(map(str, ids), pa.string()))})
    with atomic.replace_file(path) as staging:
        with staging.open("wb") as output:
            output.write(_HEADER)
            pyarrow.csv.write_csv(table, output, pyarrow.csv.WriteOptions(include_header=False))
        tree.save(folder)
    return path
