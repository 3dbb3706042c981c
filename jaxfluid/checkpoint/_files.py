"""Files that are hashed as they are written and checked as they are read."""

import os
from pathlib import Path

import numpy as np
import xxhash

from jaxfluid.errors import FormatError, StorageError

_FLUSH_EARLY_BYTES = 1 << 20


def checksum(data: memoryview | bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def damaged(path: Path, cause: str) -> FormatError:
    return FormatError(f"{path} {cause}. The checkpoint is damaged: use another copy of it.")


def unreadable(path: Path, error: OSError) -> FormatError | StorageError:
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return damaged(path, "is missing")
    return StorageError(f"Cannot read {path}: {error.strerror}. Check the disk and permissions.")


def write(path: Path, *parts: memoryview | bytes) -> str:
    """Writes a new file, and returns its checksum."""
    digest = xxhash.xxh3_64()
    with path.open("xb") as file:
        for part in parts:
            digest.update(part)
            file.write(part)
        if file.tell() >= _FLUSH_EARLY_BYTES:
            # Keeps the disk busy while other threads are still copying and hashing.
            file.flush()
            os.fsync(file.fileno())
    return digest.hexdigest()


def read(path: Path, expected: str | None = None) -> bytes:
    """The bytes of a small file, checked if its checksum is given."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    if expected is not None and checksum(data) != expected:
        raise damaged(path, "does not match its checksum")
    return data


def read_into(
    path: Path, expected: str, out: memoryview, *, file_size: int, offset: int, padding: int
) -> None:
    """Fills `out` from `offset` on. The checksum covers those bytes and the next `padding`."""
    try:
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) != file_size:
                raise damaged(path, f"has {size} bytes instead of {file_size}")
            file.seek(offset)
            file.readinto(out)
            digest = xxhash.xxh3_64(out)
            digest.update(file.read(padding))
    except OSError as error:
        raise unreadable(path, error) from error
    if digest.hexdigest() != expected:
        raise damaged(path, "does not match its checksum")


def bytes_of(array: np.ndarray) -> memoryview:
    """The memory of a contiguous array, of any dtype."""
    return array.reshape(-1).view(np.uint8).data
