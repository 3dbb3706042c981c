"""Reads and writes PaddleRec's four tree files."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxfluid import atomic
from jaxfluid.errors import FormatError, NotFoundError, StorageError

LAYERS, TRAVEL, INFO, EMBEDDINGS = (
    "layer_list.txt",
    "travel_list.npy",
    "tree_info.npy",
    "tree_emb.npy",
)

_NODE_ID = re.compile(r"[0-9]{1,10}")


def locate(folder: Path) -> tuple[Path, Path, Path, Path | None]:
    """The paths of the layer, travel, info and, if there is one, embedding file."""
    if not folder.is_dir():
        raise NotFoundError(
            f"{folder} is not a folder. Give the folder that holds {LAYERS}, {TRAVEL} and {INFO}."
        )
    embeddings = folder / EMBEDDINGS
    # A broken link is reported when it is read, rather than taken for "no embeddings".
    present = os.path.lexists(embeddings)
    return folder / LAYERS, folder / TRAVEL, folder / INFO, embeddings if present else None


def read_layers(path: Path) -> tuple[tuple[np.ndarray, ...], tuple[int, ...]]:
    """Each layer's node ids, and the line that it is on."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _unreadable(path, error) from error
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
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise _unreadable(path, error) from error
    except Exception as error:  # a damaged header raises whatever NumPy's parser trips over
        raise FormatError(
            f"{path} is not a whole .npy file of numbers ({error}). "
            "Write it with numpy.save, from an array whose rows have one length."
        ) from error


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
        # Four renames are not one atomic step. No tree loads without its layer list, so that goes
        # now and returns last: a process killed in between leaves nothing that loads as a mixture.
        atomic.local_path(folder / LAYERS).unlink(missing_ok=True)
        if embeddings is None:
            (folder / EMBEDDINGS).unlink(missing_ok=True)


def _unreadable(path: Path, error: OSError) -> NotFoundError | StorageError:
    if isinstance(error, FileNotFoundError):
        return NotFoundError(f"The tree file {path} does not exist. Check the path.")
    return StorageError(f"Cannot read the tree file {path}: {error.strerror}. Check the path.")
