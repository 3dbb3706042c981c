"""What every file format needs: opening so that a failure is one of our errors, and raw bytes."""

import contextlib
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxfluid.atomic import PathLike, local_path
from jaxfluid.errors import FormatError, NotFoundError, StorageError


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
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """The file and its size."""
    with reading(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise FormatError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            yield file, status.st_size


def head(path: Path) -> bytes:
    """Enough of a file's start to tell its format."""
    with opened(path) as (file, _):
        return file.read(64)


def first_unused(numbered: Callable[[int], Path]) -> Path:
    """The first of `numbered(1)`, `numbered(2)`, ... that does not exist."""
    return next(path for path in map(numbered, itertools.count(1)) if not os.path.lexists(path))


def bytes_of(array: np.ndarray) -> memoryview:
    """The bytes in C order, for any dtype. It is a view if they lie so, and otherwise a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
