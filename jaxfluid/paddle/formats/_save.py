"""Writing weights for Paddle: a pickle, a combined file, or a folder with a file for each."""

import functools
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np

from jaxfluid import _atomic, nn
from jaxfluid._files import as_path, head
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, FormatError, NotFoundError, StorageError
from jaxfluid.paddle._proto import DTYPES
from jaxfluid.paddle.formats import _pickle
from jaxfluid.paddle.formats._arrays import AnyTensor, host_arrays, host_tensors
from jaxfluid.paddle.formats._deferred import in_memory
from jaxfluid.paddle.formats._folder import CHECKPOINT_FILES, MAX_FOLDER_DEPTH
from jaxfluid.paddle.formats._pickle_values import NAME_TABLE, SPLIT_TABLE
from jaxfluid.paddle.formats._registry import format_of
from jaxfluid.paddle.formats._tensor import (
    is_named_as_combined,
    scan,
    starts_as_tensor,
    write_record,
)
from jaxfluid.paddle.program import as_in_program

T = TypeVar("T", bound=AnyTensor)

_WRITER = "save_params"
_MAX_NAME_BYTES = 255


def save(
    state_dict: Mapping[str, object],
    path: _atomic.PathLike,
    *,
    model: object = None,
    program_only: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes a state dict as one file for Paddle. A crash leaves the old or the new file whole.

    Args:
        state_dict: `params | buffers`, or any flat dict of arrays of any shape.
        path: With the suffix `.pdiparams`, a combined file: the tensors in the order of their
            names, without the names. With any other, such as `.pdparams`, a pickle.
            `jf.load` needs `names=` for the former: `list(state_dict)`, or with `model`,
            `jf.nn.automatic_names(model)`.
        model: Writes the arrays under this model's automatic names, as static programs have them.
            If it is or contains a program of Paddle's, they are that program's variables, all of
            them and in its dtypes.
        program_only: Leaves out the layers around that program, such as a new head. A combined
            file has no place for them, so it is refused without this.
        overwrite: Also replaces a file that is not weights in this format.

    Example:
        >>> model = nn.Linear(3, 2)
        >>> params, buffers = jf.init(model, jax.random.key(0))
        >>> jf.paddle.save(params | buffers, "model.pdparams")
        >>> list(jf.load("model.pdparams"))
        ['weight', 'bias']
        >>> jf.paddle.save(params | buffers, "static.pdparams", model=model)
        >>> list(jf.load("static.pdparams"))
        ['linear_0.w_0', 'linear_0.b_0']
    """
    combined = is_named_as_combined(as_path(path))
    dtypes = DTYPES.values() if combined else _pickle.PICKLED_DTYPES
    place = "a combined file" if combined else "a .pdparams file"
    arrays, around = _named(host_arrays(state_dict, dtypes, place), model)
    if combined:
        if around and not program_only:
            raise ArgumentError(
                f"{path} can hold only the variables of the Paddle program, so {len(around)} "
                f"arrays around it would be lost: {', '.join(list(around)[:5])}. Keep them with "
                "jf.save or in a .pdparams file, or pass program_only=True to leave them out."
            )
        _check_not_empty(arrays, path)
    else:
        arrays = arrays if program_only else around | arrays
        if reserved := arrays.keys() & {NAME_TABLE, SPLIT_TABLE}:
            raise ArgumentError(f"Paddle keeps the key {min(reserved)!r} for itself. Rename it.")
    if not overwrite:
        _check_same_format(as_path(path), combined)
    with _atomic.replace_file(path) as staging, staging.open("wb") as file:
        if combined:
            for name in sorted(arrays):
                write_record(arrays[name], file)
        else:
            _pickle.write(arrays, file)


def save_params(
    state_dict: Mapping[str, object],
    path: _atomic.PathLike,
    *,
    model: object = None,
    overwrite: bool = False,
) -> None:
    """Writes a file for each array, as Fluid's `save_params` does, and swaps the folder in whole.

    Args:
        state_dict: `params | buffers`, or any flat dict of arrays and `SelectedRows`. A key is its
            file's name, and a slash in it makes a subfolder.
        path: A new or empty folder, or an earlier save of this function's with no other keys.
        model: Names the files by this model's automatic names, such as `conv2d_0.w_0`.
        overwrite: Replaces all the tensor files in and below the folder, whoever wrote them, and
            so deletes an optimizer's moments. Other files, such as `__model__`, are kept.
    """
    arrays, around = _named(host_tensors(state_dict, DTYPES.values(), "a tensor file"), model)
    arrays = around | arrays
    _check_not_empty(arrays, path)
    for key in arrays:
        if problem := _problem_as_path(key, arrays):
            raise ArgumentError(
                f"The key {key!r} cannot name a file in {path}: {problem}. Rename it, or write "
                "a .pdparams file."
            )
    folder = _atomic.local_path(path)
    check = functools.partial(_check_others, keys=arrays, overwrite=overwrite)
    with _atomic.replace_directory(folder, check=check) as staging:
        for key, value in arrays.items():
            (staging / key).parent.mkdir(parents=True, exist_ok=True)
            # Exclusive, since some file systems take two keys for one name.
            with (staging / key).open("xb") as file:
                write_record(value, file)
            if not overwrite:
                _atomic.check_own(folder / key, _WRITER, staging / key)
            _atomic.sign(staging / key, _WRITER)
        for key in _file_keys(folder) if overwrite else ():
            if key not in arrays and not _is_one_tensor(folder / key):
                (staging / key).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / key, staging / key, follow_symlinks=False)


def _named(arrays: dict[str, T], model: object) -> tuple[dict[str, T], dict[str, T]]:
    """The arrays under Paddle's names, and those of the layers around a program of Paddle's."""
    if model is None:
        return arrays, {}
    arrays = in_memory(arrays, "The state dict")  # A program compares them with its own.
    module: Any = nn.model_of(model).module
    if (found := as_in_program(arrays, nn.model_of(model).unwrapped)) is not None:
        return found
    names = nn.automatic_names(module)
    known = set(names.values())
    for key in arrays:
        if key not in names and key not in known:
            raise ArgumentError(
                f"{key!r} is not in the model's state dict, so it has no automatic name. Leave "
                "out that key, or model=."
            )
    return renamed(arrays, names), {}


def renamed(arrays: Mapping[str, PyTree], names: Mapping[str, str]) -> dict[str, PyTree]:
    """The arrays under their automatic `names`. Keys that share one must have equal values."""
    keys: dict[str, str] = {}
    for key, value in arrays.items():
        first = keys.setdefault(name := names.get(key, key), key)
        if first != key and not np.array_equal(arrays[first], value, equal_nan=True):
            raise ArgumentError(
                f"{first!r} and {key!r} are both Paddle's {name}, but they differ. Keep one."
            )
    return {name: arrays[key] for name, key in keys.items()}


def _check_not_empty(arrays: Collection[str], path: _atomic.PathLike) -> None:
    if not arrays:
        raise ArgumentError(f"There are no arrays to write to {path}. Pass at least one.")


def _problem_as_path(key: str, keys: Collection[str]) -> str | None:
    parts = key.split("/")
    if "" in parts or ".." in parts or "\0" in key or "\\" in key:
        return "it is not a plain path within the folder"
    if any(part.startswith(".") or part == "__MACOSX" for part in parts):
        return "the file would be hidden, and skipped on loading"
    if len(parts) > MAX_FOLDER_DEPTH or any(len(p.encode()) > _MAX_NAME_BYTES for p in parts):
        return "it is too long"
    if not CHECKPOINT_FILES.isdisjoint(parts):
        return "its folder would be taken for a checkpoint, and skipped on loading"
    if is_named_as_combined(Path(key)):
        return "the file would be taken for a combined one"
    for parent in map(str, PurePosixPath(key).parents[:-1]):
        if parent in keys:
            return f"its subfolder {parent!r} is a key too"
    return None


def _check_same_format(path: Path, combined: bool) -> None:
    with _atomic.explaining_failure(path):
        start = head(path) if path.is_file() else b""
    pickled = _pickle.starts_as_pickle(start) and format_of(start) is None
    if start and not (starts_as_tensor(start) if combined else pickled):
        raise StorageError(
            f"{path} would be lost, and it is not a {'combined file' if combined else 'pickle'} "
            "of weights. Use another path, or pass overwrite=True."
        )


def _check_others(folder: Path, keys: Collection[str], overwrite: bool) -> None:
    """Refuses the files that a save of `keys` would delete unasked, or could not stand beside."""
    for key in _file_keys(folder):
        if key in keys:
            continue
        path = folder / key
        is_tensors = path.is_file() and starts_as_tensor(head(path))
        if path.name in CHECKPOINT_FILES or (is_tensors and not _is_one_tensor(path)):
            raise StorageError(
                f"{folder} holds {key}, which belongs to weights in another format. Move that "
                "away, or use another folder."
            )
        if not overwrite:
            raise StorageError(
                f"{folder} holds {key}, which is not part of this save. Use another folder, or "
                "pass overwrite=True (--force) to replace all its tensors and keep other files."
            )


def _file_keys(folder: Path) -> list[str]:
    """The relative path of each file and link in and below `folder`."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _is_one_tensor(path: Path) -> bool:
    try:
        return scan(path).count == 1 and not is_named_as_combined(path)
    except (FormatError, NotFoundError):
        return False
