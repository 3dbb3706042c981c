"""Files that are hashed as they are written and checked as they are read."""

import os
from pathlib import Path

import numpy as np
import xxhash

from jaxfluid.errors import FormatError, StorageError

_FLUSH_EARLY_BYTES = 1 << 20


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def damaged(path: Path, cause: str) -> FormatError:
    return FormatError(f"{path} {cause}. The checkpoint is damaged: use another copy of it.")


def unreadable(path: Path, error: OSError) -> FormatError | StorageError:
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return damaged(path, "is missing")
    return StorageError(f"Cannot read {path}: {error.strerror}. Check the disk and permissions.")


def write(path: Path, data: memoryview | bytes, padding: int = 0) -> str:
    """Writes `data` and then `padding` zeros to a new file, and returns the file's checksum."""
    digest = xxhash.xxh3_64()
    with path.open("xb") as file:
        for part in (data, bytes(padding)):
            digest.update(part)
            file.write(part)
        if len(data) >= _FLUSH_EARLY_BYTES:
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


def read_into(path: Path, expected: str, out: memoryview, padding: int = 0) -> None:
    """Fills `out` from a file that `write` made."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != len(out) + padding:
                raise damaged(path, f"has {size} bytes instead of {len(out) + padding}")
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
