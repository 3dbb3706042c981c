"""Reading uncombined folders, which have one file for each variable, named after it."""

import logging
import os
import re
import stat
from collections import Counter, OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxfluid import _atomic
from jaxfluid._atomic import PathLike
from jaxfluid._files import as_path, head, reading, watch, whole_version
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import FormatError
from jaxfluid.paddle.formats._arrays import Tensor
from jaxfluid.paddle.formats._deferred import in_memory
from jaxfluid.paddle.formats._tensor import TensorFile, is_named_as_combined, scan, starts_as_tensor

MAX_FOLDER_DEPTH = 64
MAX_PATHS_TO_A_FOLDER = 16  # links that fan out would otherwise multiply the work at each level
_THREADS = 4
# A checkpoint's chunks are raw numbers, so one that opens with a zero looks like a tensor.
CHECKPOINT_FILES = {"jaxfluid.json", "_METADATA", "_CHECKPOINT_METADATA"}
_LFS_POINTER = b"version https://git-lfs"
_AUTOMATIC_NAME = re.compile(r".+\.[wb]_\d+(_\w+)?")
# A variable can have any name, so only these are known not to be a tensor that lost its bytes.
_NOTE_OR_MARKER = re.compile(
    r".*\.(txt|log|md|rst|py|sh|json|jsonl|ya?ml|toml|cfg|ini|csv|tsv|html|png|jpe?g|pdf|npy|npz"
    r"|zip|gz|tar|onnx|lock|pid|tmp|done|ok)|_*(success|done|finished|ready|lock|readme|license)"
    r"|notes?|(worker)?log(\.\d+)?|std(out|err)|(nohup|slurm-.*)\.(out|err)|events\.out\..*",
    re.IGNORECASE,
)
_log = logging.getLogger("jaxfluid.paddle")


@whole_version
def uncombined_weight_to_state_dict(weight_dir: PathLike) -> OrderedDict[str, Tensor]:
    """The tensors of a folder from Paddle's `save_params`, `save_persistables` or an export.

    A key is a file's path within the folder, and a value a NumPy array of the saved shape (or a
    `SelectedRows`). Hidden files and files that are not tensors are skipped, and logged at INFO.
    An empty file is an error, unless its name is that of a note or a marker, such as `_SUCCESS`.
    """
    folder = locate(weight_dir)
    with reading(folder):
        if folder.is_file():
            raise FormatError(f"{folder} is a file, not a folder of tensors. Open it with jf.load.")
    return read_tensors(folder, *scan_folder(folder))


def locate(path: PathLike) -> Path:
    """`path`, or the old copy of a folder while a save is between two renames, or died there."""
    watch(given := as_path(path))
    old = _atomic.locate(given)
    return old if not os.path.lexists(given) and os.path.lexists(old) else given


def scan_folder(folder: Path) -> tuple[dict[str, TensorFile], list[Path]]:
    """The tensor files in and below `folder` by their keys, and those that should be but aren't."""
    found, broken = {}, []
    watch(folder)
    for path in _files(folder, (), Counter()):
        if starts_as_tensor(start := head(path)):
            found[path.relative_to(folder).as_posix()] = scan(path)
        elif _is_lost_tensor(path.name, start):
            watch(path)
            broken.append(path)
        else:
            _log.info("Skipped %s, which is not a tensor.", path)
    return dict(sorted(found.items())), broken


def refuse_lfs_pointer(path: Path) -> None:
    if head(path).startswith(_LFS_POINTER):
        raise FormatError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")


def holds_weights(path: PathLike) -> bool:
    """Whether the folder `path` has tensor files or a `.pdparams`, outside any checkpoint in it."""
    files = _files(as_path(path), (), Counter())
    return any(file.suffix == ".pdparams" or starts_as_tensor(head(file)) for file in files)


def read_tensors(
    folder: Path, files: dict[str, TensorFile], broken: list[Path], *, deferred: bool = False
) -> OrderedDict[str, PyTree]:
    if broken:
        refuse_lfs_pointer(path := broken[0])
        raise FormatError(
            f"{path} is {'not a tensor' if head(path) else 'empty'}, so a weight seems to be lost. "
            "Copy or save the folder again, or remove the file if it is no weight."
        )
    if not files:
        raise FormatError(
            f"{folder} holds no Paddle tensor files. Check the path; jf.load opens checkpoints and "
            "single files."
        )
    for file in files.values():
        if file.count > 1 or is_named_as_combined(file.path):
            raise FormatError(
                f"{file.path} is a combined file, not one variable. Open it with jf.load, beside "
                "its program or with names=[...]."
            )
    if deferred:
        return OrderedDict((key, file.deferred()[0]) for key, file in files.items())
    with ThreadPoolExecutor(_THREADS) as pool:
        values = pool.map(lambda file: in_memory(file.deferred()[0], file.path), files.values())
        return OrderedDict(zip(files, values, strict=True))


def _is_lost_tensor(name: str, start: bytes) -> bool:
    if not start or start.startswith(_LFS_POINTER):
        return not _NOTE_OR_MARKER.fullmatch(name)
    return bool(_AUTOMATIC_NAME.fullmatch(name))


def _files(folder: Path, parents: tuple[Path, ...], visits: Counter[Path]) -> Iterator[Path]:
    with reading(folder):
        children, real = sorted(folder.iterdir()), folder.resolve()
    if any(parent.is_relative_to(real) for parent in parents):
        _log.info("Skipped %s, a link to a folder around it.", folder)
        return
    if any(path.name in CHECKPOINT_FILES for path in children):
        _log.info("Skipped %s, which is a checkpoint.", folder)
        return
    visits[real] += 1
    if len(parents) > MAX_FOLDER_DEPTH:
        raise FormatError(f"{folder} lies over {MAX_FOLDER_DEPTH} folders deep. Check the path.")
    if visits[real] > MAX_PATHS_TO_A_FOLDER:
        raise FormatError(f"Over {MAX_PATHS_TO_A_FOLDER} paths lead to {real}. Remove some links.")
    for path in children:
        if path.name.startswith(".") or path.name == "__MACOSX":
            _log.info("Skipped %s, which is hidden.", path)
            continue
        with reading(path):  # a broken link fails here, since it may be a lost weight
            mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            yield from _files(path, (*parents, real), visits)
        elif stat.S_ISREG(mode):
            yield path
        else:
            _log.info("Skipped %s, which is not a regular file.", path)
