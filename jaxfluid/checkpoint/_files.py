"""Checksums, and files that are checked against them as they are read."""

import os
import re
from pathlib import Path

import xxhash

from jaxfluid.errors import FormatError, StorageError

_NAME = re.compile(r"[^/\0.][^/\0]*(/[^/\0.][^/\0]*)*")


def digest(*parts: memoryview | bytes) -> xxhash.xxh3_64:
    result = xxhash.xxh3_64()
    for part in parts:
        result.update(part)
    return result


def checksum(*parts: memoryview | bytes) -> str:
    return digest(*parts).hexdigest()


def check_name(name: str) -> None:
    """Refuses a path that could lead out of the checkpoint."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a file of the checkpoint")


def damaged(path: Path, cause: str) -> FormatError:
    return FormatError(f"{path} {cause}. The checkpoint is damaged: use another copy of it.")


def too_deep(path: Path) -> FormatError:
    return FormatError(
        f"{path} is nested deeper than Python's recursion limit allows. Use another copy of it, "
        "or save a flatter tree."
    )


def unreadable(path: Path, error: OSError) -> FormatError | StorageError:
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return damaged(path, "is missing")
    return StorageError(f"Cannot read {path}: {error.strerror}. Check the disk and permissions.")


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def read(path: Path, expected: str | None = None) -> bytes:
    """The bytes of a small file, checked if its checksum is given."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    if expected is not None and checksum(data) != expected:
        raise damaged(path, "does not match its checksum")
    return data


def check_length(path: Path, expected: int) -> None:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise unreadable(path, error) from error
    if size != expected:
        raise damaged(path, f"has {size} bytes instead of {expected}")


def read_into(
    path: Path, expected: str, out: memoryview, *, file_size: int, offset: int, padding: int
) -> None:
    """Fills `out` from `offset` on. The checksum covers those bytes and the next `padding`."""
    check_length(path, file_size)
    try:
        with path.open("rb") as file:
            file.seek(offset)
            file.readinto(out)
            actual = checksum(out, file.read(padding))
    except OSError as error:
        raise unreadable(path, error) from error
    if actual != expected:
        raise damaged(path, "does not match its checksum")
