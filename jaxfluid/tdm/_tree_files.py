"""Reads and writes PaddleRec's four tree files."""

import contextlib
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxfluid import atomic
from jaxfluid._files import reading
from jaxfluid.errors import FormatError, JaxfluidWarning, NotFoundError, StorageError
from jaxfluid.tdm._decoding import parsing_npy

LAYERS, TRAVEL, INFO, EMBEDDINGS = (
    "layer_list.txt",
    "travel_list.npy",
    "tree_info.npy",
    "tree_emb.npy",
)

_NAMES = (LAYERS, TRAVEL, INFO, EMBEDDINGS)
_PREVIOUS = ".previous-tree"
_NODE_ID = re.compile(r"[0-9]{1,10}")


def locate(folder: Path) -> tuple[Path, Path, Path, Path | None]:
    """The paths of the layer, travel, info and, if there is one, embedding file."""
    if not folder.is_dir():
        raise NotFoundError(
            f"{folder} is not a folder. Give the folder that holds {LAYERS}, {TRAVEL} and {INFO}."
        )
    embeddings = folder / EMBEDDINGS
    # A broken link is reported when it is read, rather than taken for "no embeddings".
    present = os.path.lexists(surviving(embeddings))
    return folder / LAYERS, folder / TRAVEL, folder / INFO, embeddings if present else None


def surviving(path: Path) -> Path:
    """Where to read a tree file: `path`, or its old copy if a save died between its renames."""
    return (
        path.parent / _PREVIOUS / path.name if path.name in _NAMES and _torn(path.parent) else path
    )


def read_layers(path: Path) -> tuple[tuple[np.ndarray, ...], tuple[int, ...]]:
    """Each layer's node ids, and the line that it is on."""
    if (source := surviving(path)) != path:
        warnings.warn(
            f"A save to {path.parent} did not finish, so the tree from before it is used. "
            "Save the tree again.",
            JaxfluidWarning,
            stacklevel=2,
        )
    try:
        with reading(path):
            text = source.read_text(encoding="utf-8-sig")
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
    """Maps a `.npy` file read-only. Pickles, which can run code, are never opened."""
    with reading(path), parsing_npy(path):
        return np.lib.format.open_memmap(surviving(path), mode="r")


def write_tree(
    folder: Path,
    travel: np.ndarray,
    info: np.ndarray,
    layers: Sequence[np.ndarray],
    embeddings: np.ndarray | None,
) -> None:
    """Writes every file aside, then moves them in."""
    text = "".join(",".join(map(str, nodes.tolist())) + "\n" for nodes in layers)
    tables = {TRAVEL: travel, INFO: info, EMBEDDINGS: embeddings}
    with contextlib.ExitStack() as replacements:

        @contextlib.contextmanager
        def staged(name: str) -> Iterator[BinaryIO]:
            with replacements.enter_context(atomic.replace_file(folder / name)).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # A full disk must show while the old tree is still whole.

        with staged(LAYERS) as file:
            file.write(text.encode())
        for name, table in tables.items():
            if table is not None:
                with staged(name) as file:
                    np.save(file, table if name == EMBEDDINGS else table.astype(np.int64))
        # Four renames are not one atomic step. The layer list goes now and returns last, and while
        # it is missing, readers take the whole old tree from its copy.
        _keep_previous(folder)
        atomic.local_path(folder / LAYERS).unlink(missing_ok=True)
        if embeddings is None:
            (folder / EMBEDDINGS).unlink(missing_ok=True)
    atomic.remove_directory(folder / _PREVIOUS, check=_ours)


def _torn(folder: Path) -> bool:
    return not os.path.exists(folder / LAYERS) and os.path.exists(folder / _PREVIOUS / LAYERS)  # noqa: PTH110 (never raises)


def _keep_previous(folder: Path) -> None:
    if not (folder / LAYERS).exists():  # no tree yet, or its copy is there already
        return
    with atomic.replace_directory(folder / _PREVIOUS, check=_ours) as copy:
        for name in _NAMES:
            if (old := atomic.local_path(folder / name)).exists():
                try:
                    (copy / name).hardlink_to(old)
                except OSError:
                    shutil.copyfile(old, copy / name)


def _ours(previous: Path) -> None:
    if strays := sorted(path.name for path in previous.iterdir() if path.name not in _NAMES):
        raise StorageError(f"{previous} holds {strays[0]}, which is no tree file. Move it away.")
