"""A tree's folder: PaddleRec's four files, and the list that gives each item's own id."""

import codecs
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jaxfluid import _atomic
from jaxfluid._atomic import PathLike
from jaxfluid._files import as_path, opened, reading, watch, whole_version
from jaxfluid.data.tables import parsing_npy, protect
from jaxfluid.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    JaxfluidWarning,
    NotFoundError,
)
from jaxfluid.tdm.tree._tables import Sources

if TYPE_CHECKING:
    from jaxfluid.tdm.tree._tree import Tree

_LAYERS, _TRAVEL, _INFO = "layer_list.txt", "travel_list.npy", "tree_info.npy"
_EMBEDDINGS = "tree_emb.npy"
TREE_FILES = _atomic.FileSet("tree", (_LAYERS, _TRAVEL, _INFO, _EMBEDDINGS), writer="Tree.save")
ID_LIST, _PREVIOUS_ID_LIST = "item_ids.csv", "item_ids.previous.csv"

_ID_HEADER = codecs.BOM_UTF8 + b"item,id"
_NODE_ID = re.compile(r"[0-9]{1,10}")


class Saved(NamedTuple):
    """A tree as it was read. If its last `save_died`, the tables are those from before it."""

    tables: tuple[np.ndarray, np.ndarray, tuple[np.ndarray, ...], np.ndarray | None]
    sources: Sources
    save_died: bool


@whole_version
def read_folder(folder: Path) -> Saved:
    if not folder.is_dir():
        raise NotFoundError(
            f"{folder} is not a folder. Give the folder that holds {_LAYERS}, {_TRAVEL} and "
            f"{_INFO}."
        )
    _watch_saves(folder / _LAYERS)
    # A broken link is reported when it is read, rather than taken for "no embeddings".
    has_embeddings = os.path.lexists(TREE_FILES.locate(folder / _EMBEDDINGS))
    embeddings = folder / _EMBEDDINGS if has_embeddings else None
    return read_files(folder / _LAYERS, folder / _TRAVEL, folder / _INFO, embeddings)


@whole_version
def read_files(
    layers: PathLike, travel: PathLike, info: PathLike, embeddings: PathLike | None
) -> Saved:
    _watch_saves(layer_path := as_path(layers))
    nodes, lines = _read_layers(layer_path)
    tables = (
        _read_array(as_path(travel)),
        _read_array(as_path(info)),
        nodes,
        None if embeddings is None else _read_array(as_path(embeddings)),
    )
    sources = Sources(str(travel), str(info), str(layers), str(embeddings), lines)
    return Saved(tables, sources, TREE_FILES.save_died(layer_path))


def write_folder(
    folder: Path, tree: "Tree", ids: Iterable[str | int] | None, overwrite: bool
) -> None:
    """Replaces the tree. The old list of ids goes before it, and the new one comes after."""
    text = "".join(",".join(map(str, nodes.tolist())) + "\n" for nodes in tree.layers)
    contents: dict[str, Callable[[BinaryIO], object]] = {
        _LAYERS: lambda file: file.write(text.encode()),
        _TRAVEL: lambda file: np.save(file, tree.travel.astype(np.int64)),
        _INFO: lambda file: np.save(file, tree.info.astype(np.int64)),
    }
    if (embeddings := tree.embeddings) is not None:
        contents[_EMBEDDINGS] = lambda file: np.save(file, embeddings)
    if ids is not None:
        contents[ID_LIST] = functools.partial(_write_ids, _id_table(ids, len(tree.travel)))

    listed, previous = folder / ID_LIST, folder / _PREVIOUS_ID_LIST
    with TREE_FILES.stage(folder, contents, overwrite=overwrite) as commit:
        if moved := _is_id_list(listed):
            if not overwrite:
                _atomic.check_own(previous, TREE_FILES.writer)
            listed.replace(previous)
        commit()
        if ids is not None and (moved or _atomic.is_signed(previous, TREE_FILES.writer)):
            previous.unlink()
    if moved and ids is None:
        warnings.warn(
            f"The tree in {folder} was saved without ids, so the earlier tree's {ID_LIST} is now "
            f"{_PREVIOUS_ID_LIST}. If the items are numbered as before, rename it back.",
            JaxfluidWarning,
            stacklevel=3,
        )


def _watch_saves(layer_path: Path) -> None:
    """A save changes no table before it has changed one of these two."""
    watch(layer_path)
    watch(TREE_FILES.locate(layer_path))


def _read_layers(path: Path) -> tuple[tuple[np.ndarray, ...], tuple[int, ...]]:
    """Each layer's node ids, and the line that it is on."""
    try:
        with reading(path):
            text = TREE_FILES.locate(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    layers, lines = [], []
    for number, line in enumerate(text.split("\n"), 1):
        words = line.replace(",", " ").split()
        if (word := next((w for w in words if not _NODE_ID.fullmatch(w)), None)) is not None:
            raise FormatError(
                f"{path}, line {number}: {word[:40]!r} is not a node id. "
                "Each line lists one layer's nodes as whole numbers with commas between them."
            )
        if words:
            layers.append(np.array(words, np.int64))
            lines.append(number)
    return tuple(layers), tuple(lines)


def _read_array(path: Path) -> np.ndarray:
    """Reads a `.npy` file into memory. Pickles, which can run code, are never opened."""
    source = TREE_FILES.locate(path)
    with opened(source) as (file, _), parsing_npy(path):
        np.lib.format.open_memmap(source, mode="r")  # refuses a shape that the file cannot fill
        return np.lib.format.read_array(file, allow_pickle=False)


def _id_table(ids: Iterable[str | int], n_items: int) -> pa.Table:
    if isinstance(ids, str | bytes | Mapping | Set) or not isinstance(ids, Iterable):
        raise ArgumentTypeError(f"ids is {ids!r:.40}. Pass a list with item i's id at index i.")
    texts = pa.array(map(str, ids), pa.string())
    if len(texts) != n_items:
        raise ArgumentError(
            f"The tree has {n_items} items, but there are {len(texts)} ids. Give one for each item."
        )
    return pa.table({"item": range(n_items), "id": protect(texts)})


def _write_ids(table: pa.Table, file: BinaryIO) -> None:
    file.write(_ID_HEADER + b"\n")
    pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))


def _is_id_list(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(len(_ID_HEADER) + 2).rstrip(b"\r\n") == _ID_HEADER
