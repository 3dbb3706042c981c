"""Folders with one file for each variable, named after it."""

import logging
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxfluid.atomic import PathLike
from jaxfluid.errors import FormatError
from jaxfluid.paddle._combined import is_named_as_combined
from jaxfluid.paddle._files import as_path, head, reading
from jaxfluid.paddle._tensor import TensorFile, scan, starts_as_tensor

MAX_FOLDER_DEPTH = 64
_THREADS = 4
_log = logging.getLogger("jaxfluid.paddle")


def uncombined_weight_to_state_dict(weight_dir: PathLike) -> OrderedDict[str, Any]:
    """The tensors of a folder from Paddle's `save_params`, `save_persistables` or an export.

    A key is a file's path within the folder, and a value a NumPy array (or a `SelectedRows`).
    Hidden files and files that are not tensors are skipped, and logged at level INFO.
    """
    folder = as_path(weight_dir)
    if folder.is_file():
        raise FormatError(f"{folder} is a file, not a folder of tensors. Open it with jf.load.")
    return read_tensors(folder, scan_folder(folder))


def scan_folder(folder: Path) -> dict[str, TensorFile]:
    """The tensor files in and below `folder`, by their keys."""
    found = {}
    for path in _files(folder, ()):
        if starts_as_tensor(head(path)):
            found[path.relative_to(folder).as_posix()] = scan(path)
        else:
            _log.info("Skipped %s, which is not a tensor.", path)
    return dict(sorted(found.items()))


def read_tensors(folder: Path, files: dict[str, TensorFile]) -> OrderedDict[str, Any]:
    if not files:
        raise FormatError(f"{folder} holds no Paddle tensor files. Check the path.")
    for file in files.values():
        if file.count > 1 or is_named_as_combined(file.path):
            raise FormatError(
                f"{file.path} is a combined file, not one variable. Open it with jf.load, beside "
                "its program or with names=[...]."
            )
    with ThreadPoolExecutor(_THREADS) as pool:
        values = pool.map(lambda file: file.read()[0], files.values())
        return OrderedDict(zip(files, values, strict=True))


def _files(folder: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
    with reading(folder):
        children, real = sorted(folder.iterdir()), folder.resolve()
    if len(parents) > MAX_FOLDER_DEPTH:
        raise FormatError(f"{folder} lies more than {MAX_FOLDER_DEPTH} folders deep.")
    if real in parents:
        _log.info("Skipped %s, a link to a folder around it.", folder)
        return
    for path in children:
        if path.name.startswith(".") or path.name == "__MACOSX":
            _log.info("Skipped %s, which is hidden.", path)
        elif path.is_dir():
            yield from _files(path, (*parents, real))
        elif path.is_file() or not path.exists():  # a broken link may be a lost weight
            yield path
