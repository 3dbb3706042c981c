"""What every file format needs: our errors on opening, one whole version, sizes and raw bytes."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, ParamSpec, TypeVar

import numpy as np

from jaxfluid._atomic import PathLike, local_path
from jaxfluid._buckets import BucketPath
from jaxfluid.errors import FormatError, NotFoundError, StorageError

P = ParamSpec("P")
T = TypeVar("T")
L = TypeVar("L", bound=Path | BucketPath)

_MAX_EXPANSION = 40_000  # Zstandard, which packs zeros best, stays under 32,768.
_ATTEMPTS, _PAUSE_SECONDS = 100, 0.002
Stamp = tuple[int, ...] | None
_watched = contextvars.ContextVar[dict[Path, Stamp] | None]("watched", default=None)


def as_path(path: PathLike) -> Path:
    """Absolute, but with links left in place: a linked file's siblings lie beside the link."""
    local_path(path)
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (keeps "~unknown")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an `OSError` in the block into a `NotFoundError` or a `StorageError` about `path`."""
    try:
        yield
    except (NotFoundError, StorageError):
        raise
    except FileNotFoundError:
        cause = "is a link to nothing" if path.is_symlink() else "does not exist"
        raise NotFoundError(f"{path} {cause}. Check the path.") from None
    except OSError as error:
        raise StorageError(
            f"Cannot read {path}: {error.strerror or error}. Check the disk and permissions."
        ) from error


@contextlib.contextmanager
def opened(path: Path, *, watched: bool = True) -> Iterator[tuple[BinaryIO, int]]:
    """The file and its size. If `watched`, `whole_version` starts again should it change."""
    if watched:
        watch(path)
    with reading(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise FormatError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            yield file, status.st_size


def head(path: Path) -> bytes:
    """Enough of a file's start to tell its format."""
    with opened(path, watched=False) as (file, _):
        return file.read(64)


def whole_version(read: Callable[P, T]) -> Callable[P, T]:
    """Makes `read` start again if a file that it opened or watched has changed meanwhile."""

    @functools.wraps(read)
    def again(*args: P.args, **kwargs: P.kwargs) -> T:
        if _watched.get() is not None:  # The outermost call starts again for all.
            return read(*args, **kwargs)
        for _ in range(_ATTEMPTS):
            stamps: dict[Path, Stamp] = {}
            token = _watched.set(stamps)
            try:
                result = read(*args, **kwargs)
                if (changed := _first_changed(stamps, failed=False)) is None:
                    return result
                del result
            except (FormatError, NotFoundError):
                if (changed := _first_changed(stamps, failed=True)) is None:
                    raise
            finally:
                _watched.reset(token)
            time.sleep(_PAUSE_SECONDS)
        raise StorageError(
            f"{changed} changed during each of {_ATTEMPTS} tries to read it. Save it less often."
        )

    return again


def watch(path: Path) -> None:
    """Tells `whole_version` that the result depends on `path`, which need not exist."""
    if (stamps := _watched.get()) is not None and path not in stamps:
        stamps[path] = stamp(path)


def watched_files() -> list[Path]:
    """The files that the enclosing `whole_version` call has read so far."""
    return [path for path in _watched.get() or () if path.is_file()]


def stamp(path: Path) -> Stamp:
    """What changes when the file `path` does, or the list of names in the folder `path`."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _first_changed(stamps: dict[Path, Stamp], *, failed: bool) -> Path | None:
    for path, before in stamps.items():
        if (now := stamp(path)) != before:
            # Other files, such as logs, may come and go in a folder that was read well.
            same_folder = now and before and now[0] == before[0] and path.is_dir()
            if failed or not same_folder:
                return path
    return None


def check_size(
    what: object, claimed: int, stored: int | None = None, *, at_once: bool = True
) -> None:
    """Refuses more bytes of arrays than memory holds, or than `stored` bytes can unpack to."""
    if stored is not None and claimed > _MAX_EXPANSION * stored:
        raise FormatError(
            f"{what} claims {claimed:,} bytes of arrays, over the limit of {_MAX_EXPANSION:,} "
            f"times its own {stored:,}. It is damaged: use another copy of it."
        )
    if at_once and claimed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise StorageError(
            f"{what} needs {claimed:,} bytes of memory at once, and this machine has {memory:,}. "
            "Use a larger machine or, for a checkpoint, load it in shards with like=."
        )


def first_unused(numbered: Callable[[int], L]) -> L:
    """The first of `numbered(1)`, `numbered(2)`, ... that does not exist."""
    paths = map(numbered, itertools.count(1))
    return next(path for path in paths if not (path.is_symlink() or path.exists()))


def bytes_of(array: np.ndarray) -> memoryview:
    """The bytes in C order, for any dtype. It is a view if they lie so, and otherwise a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """An array that stays in its file. Each `np.asarray` of it reads it anew, on the host."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray] = dataclasses.field(repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)
