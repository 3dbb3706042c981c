"""Refuses unusable outputs before the work starts, and clears a finished fit's progress."""

import contextlib
import os
from pathlib import Path

import jaxfluid as jf
from jaxfluid import _atomic
from jaxfluid._checks import check_writable
from jaxfluid.errors import FormatError, StorageError


def check_recommendations(path: str, *others: str | Path | None, force: bool) -> None:
    """`others` are the command's other inputs and outputs, which `path` must stay out of."""
    if _writable(path, others).is_dir():
        raise StorageError(f"Cannot write the file {path}: it is a folder. Use another path.")
    jf.tdm.log.check_recommendations(path, overwrite=force)


def check_apart(path: str, other: str) -> None:
    _writable(path, (other,))


def check_tree(folder: Path, source: Path, *, force: bool) -> None:
    """Refuses a folder in which the new tree would take the place of `source` or a foreign file."""
    from jaxfluid.tdm.tree import ID_LIST, TREE_FILES

    place = _atomic.local_path(folder)
    check_writable(place, str(folder))
    for name in (*TREE_FILES.names, ID_LIST):
        _writable(str(place / name), (source,))
        if name != ID_LIST and not force:
            _atomic.check_own(place / name, TREE_FILES.writer)


def check_model(path: str) -> None:
    place = _writable(path, ())
    if place.is_dir() and not place.samefile(os.curdir):
        jf.checkpoint.check_replaceable(place)
        jf.checkpoint.check_same_kind(place, "recommender")
    elif place.exists():
        raise StorageError(
            f"Cannot save the model as {path}: it is a file or the current folder. "
            "Name a new folder, or an earlier model."
        )


def progress_folder(model: str, *, resume: bool) -> Path:
    """Where the fit of `model` keeps what `--resume` needs."""
    folder = _atomic.local_path(f"{_atomic.local_path(model)}.fitting")
    if folder.exists() and not folder.is_dir():
        raise StorageError(f"{folder} is a file, where the fit would keep its progress. Move it.")
    if not resume and folder.is_dir() and _atomic.children(folder):
        raise StorageError(
            f"{folder} is left from an unfinished fit. Continue it with --resume, "
            "or delete the folder to start again."
        )
    return folder


def clear_progress(folder: Path) -> None:
    """Removes the fit's checkpoints, and the folder unless someone has put other things in it."""
    with contextlib.suppress(OSError, FormatError):  # The model is saved, so this must not fail.
        if jf.checkpoint.is_checkpoint(folder):
            if folder.name.isdigit() or jf.checkpoint.is_managed(folder):
                _atomic.remove_directory(folder, check=jf.checkpoint.check_replaceable)
            return
        _atomic.clean(folder)
        for child in folder.iterdir():
            if child.is_dir() and not child.is_symlink():
                clear_progress(child)
            elif child.name.startswith(".jaxfluid-"):  # the trainer's records
                child.unlink()
        folder.rmdir()


def _writable(path: str, others: tuple[str | Path | None, ...]) -> Path:
    place = _atomic.local_path(path)
    for other in filter(None, others):
        if place.is_relative_to(_atomic.local_path(other)):
            raise StorageError(f"Writing {path} would change {other}. Use another path.")
    check_writable(place.parent, path)
    return place
