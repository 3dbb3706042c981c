"""Reads and writes PaddleRec's four tree files."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxfluid import _atomic
from jaxfluid._files import opened, reading, watch
from jaxfluid.data.tables import parsing_npy
from jaxfluid.errors import FormatError, NotFoundError, StorageError

LAYERS, TRAVEL, INFO, EMBEDDINGS = (
    "layer_list.txt",
    "travel_list.npy",
    "tree_info.npy",
    "tree_emb.npy",
)

NAMES = (LAYERS, TRAVEL, INFO, EMBEDDINGS)
WRITER = "Tree.save"

_PREVIOUS, _LOCK = ".previous-tree", "whole-tree"
_NODE_ID = re.compile(r"[0-9]{1,10}")


def locate(folder: Path) -> tuple[Path, Path, Path, Path | None]:
    """The paths of the layer, travel, info and, if there is one, embedding file."""
    if not folder.is_dir():
        raise NotFoundError(
            f"{folder} is not a folder. Give the folder that holds {LAYERS}, {TRAVEL} and {INFO}."
        )
    embeddings = folder / EMBEDDINGS
    _watch_saves(folder / LAYERS)
    # A broken link is reported when it is read, rather than taken for "no embeddings".
    present = os.path.lexists(surviving(embeddings))
    return folder / LAYERS, folder / TRAVEL, folder / INFO, embeddings if present else None


def surviving(path: Path) -> Path:
    """Where to read a tree file: `path`, or its old copy if a save died between its renames."""
    is_aside = path.name in NAMES and _torn(path.parent)
    return path.parent / _PREVIOUS / path.name if is_aside else path


def saving(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Saves to one folder take turns."""
    return _atomic.taking_turns(folder / _LOCK)


def save_died(layer_path: Path) -> bool:
    """Whether a save stopped between its renames, as opposed to being there now."""
    is_torn = surviving(layer_path) != layer_path
    return is_torn and not _atomic.is_being_written(layer_path.with_name(_LOCK))


def read_layers(path: Path) -> tuple[tuple[np.ndarray, ...], tuple[int, ...]]:
    """Each layer's node ids, and the line that it is on."""
    _watch_saves(path)
    try:
        with reading(path):
            text = surviving(path).read_text(encoding="utf-8-sig")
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


def read_array(path: Path) -> np.ndarray:
    """Reads a `.npy` file into memory. Pickles, which can run code, are never opened."""
    source = surviving(path)
    with opened(source) as (file, _), parsing_npy(path):
        np.lib.format.open_memmap(source, mode="r")  # refuses a shape that the file cannot fill
        return np.lib.format.read_array(file, allow_pickle=False)


def write_tree(
    folder: Path,
    travel: np.ndarray,
    info: np.ndarray,
    layers: Sequence[np.ndarray],
    embeddings: np.ndarray | None,
    overwrite: bool,
) -> None:
    """Writes every file aside, then moves them in."""
    text = "".join(",".join(map(str, nodes.tolist())) + "\n" for nodes in layers)
    tables = {TRAVEL: travel, INFO: info, EMBEDDINGS: embeddings}
    with contextlib.ExitStack() as replacements:

        @contextlib.contextmanager
        def staged(name: str) -> Iterator[BinaryIO]:
            # Checked here, since a refusal between the renames would be too late.
            replacement = _atomic.replace_file(folder / name, writer=WRITER, overwrite=True)
            with (staging := replacements.enter_context(replacement)).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # A full disk must show while the old tree is still whole.
            if not overwrite:
                _atomic.check_own(folder / name, WRITER, staging)

        with staged(LAYERS) as file:
            file.write(text.encode())
        for name, table in tables.items():
            if table is not None:
                with staged(name) as file:
                    np.save(file, table if name == EMBEDDINGS else table.astype(np.int64))
            elif not overwrite:
                _atomic.check_own(folder / name, WRITER)
        # Four renames are not one atomic step. The layer list goes now and returns last, and while
        # it is missing, readers take the whole old tree from its copy.
        _keep_previous(folder)
        _atomic.local_path(folder / LAYERS).unlink(missing_ok=True)
        if embeddings is None:
            (folder / EMBEDDINGS).unlink(missing_ok=True)
    _atomic.remove_directory(folder / _PREVIOUS, check=_ours)


def _watch_saves(layer_path: Path) -> None:
    """A save changes no table before it has changed one of these two."""
    watch(layer_path)
    watch(surviving(layer_path))


def _torn(folder: Path) -> bool:
    return not os.path.exists(folder / LAYERS) and os.path.exists(folder / _PREVIOUS / LAYERS)  # noqa: PTH110 (never raises)


def _keep_previous(folder: Path) -> None:
    if not (folder / LAYERS).exists():  # no tree yet, or its copy is there already
        return
    with _atomic.replace_directory(folder / _PREVIOUS, check=_ours) as copy:
        for name in NAMES:
            if (old := _atomic.local_path(folder / name)).exists():
                try:
                    (copy / name).hardlink_to(old)
                except OSError:
                    shutil.copyfile(old, copy / name)


def _ours(previous: Path) -> None:
    if strays := sorted(path.name for path in previous.iterdir() if path.name not in NAMES):
        raise StorageError(f"{previous} holds {strays[0]}, which is no tree file. Move it away.")
