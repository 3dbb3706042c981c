"""Opening files so that every failure is one of our errors."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxfluid.atomic import PathLike, local_path
from jaxfluid.errors import FormatError, NotFoundError, StorageError


def as_path(path: PathLike) -> Path:
    """Absolute, but with links left in place: a linked file's siblings lie beside the link."""
    local_path(path)
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (keeps "~unknown")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (NotFoundError, StorageError):
        raise
    except FileNotFoundError:
        cause = "is a link to nothing" if path.is_symlink() else "does not exist"
        raise NotFoundError(f"{path} {cause}. Check the path.") from None
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from error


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
