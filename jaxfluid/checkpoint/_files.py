"""Checksums, and files that are checked against them as they are read."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import xxhash

from jaxfluid._storage import Location
from jaxfluid.errors import FormatError, StorageError

T = TypeVar("T")
R = TypeVar("R")

_NAME = re.compile(r"[^/\0.][^/\0]*(/[^/\0.][^/\0]*)*")
_BLOCK_BYTES = 1 << 20
_THREADS = 8


def checksum(data: memoryview | bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def file_checksum(path: Location) -> str:
    digest = xxhash.xxh3_64()
    try:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    except OSError as error:
        raise unreadable(path, error) from error
    return digest.hexdigest()


def check(path: Location, expected: str, actual: str | None = None) -> None:
    """`actual` is the checksum of what has been read from `path`. By default it is read here."""
    if (actual or file_checksum(path)) != expected:
        raise damaged(path, "does not match its checksum")


def check_size(path: Location, expected: int, actual: int | None) -> None:
    if actual != expected:
        cause = "is missing" if actual is None else f"has {actual} bytes instead of {expected}"
        raise damaged(path, cause)


def read(path: Location) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, for work that waits for a disk or a bucket, or that hashes."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))


def for_files(folder: Location, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, for work on small files of `folder`. Threads gain only in a bucket."""
    return list(map(function, items)) if isinstance(folder, Path) else in_threads(function, items)


def check_name(name: str) -> None:
    """Refuses a path that could lead out of the checkpoint."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a file of the checkpoint")


def damaged(path: Location, cause: str) -> FormatError:
    return FormatError(f"{path} {cause}. The checkpoint is damaged: use another copy of it.")


def too_deep(path: Location) -> FormatError:
    return FormatError(
        f"{path} is nested deeper than Python's recursion limit allows. Use another copy of it, "
        "or save a flatter tree."
    )


def unreadable(path: Location, error: OSError) -> FormatError | StorageError:
    if isinstance(error, StorageError):
        return error
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return damaged(path, "is missing")
    return StorageError(f"Cannot read {path}: {error.strerror}. Check the disk and permissions.")
