"""The manifest: the tree, the checksum of every other file, and a checksum of itself."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from jaxfluid.checkpoint import _files
from jaxfluid.checkpoint._zarr import StoredArray
from jaxfluid.errors import FormatError

NAME = "jaxfluid.json"
VERSION = 1

# The file is JSON that opens with the checksum of all the bytes after this prefix.
_OPENING = b'{"checksum": "'
_PREFIX = _OPENING + b'%s", '
_PREFIX_BYTES = len(_PREFIX % _files.checksum(b"").encode())


@dataclasses.dataclass(frozen=True)
class Manifest:
    metadata: dict[str, Any]
    entry: dict[str, Any] | None  # A manager's step, metric and sequence.
    tree: Any
    arrays: dict[str, StoredArray]
    files: dict[str, str]  # The checksums of Orbax's own files.
    attachment: Any = None  # A second tree, which `load` passes over.


def is_in(folder: Path) -> bool:
    """Whether `folder` has a manifest, as opposed to somebody's file of the same name."""
    try:
        with (folder / NAME).open("rb") as file:
            start = file.read(len(_OPENING))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False
    except OSError:  # It may be one, and reading it will say what is wrong.
        return os.path.lexists(folder / NAME)
    # Cut short or with one wrong byte, it is still a manifest: a damaged one.
    return sum(a != b for a, b in zip(start, _OPENING, strict=False)) <= 1


def write(folder: Path, manifest: Manifest) -> None:
    arrays = {name: stored.to_json() for name, stored in manifest.arrays.items()}
    body = json.dumps({"version": VERSION, **vars(manifest), "arrays": arrays}).encode()[1:]
    (folder / NAME).write_bytes(_seal(body))


def read(folder: Path) -> Manifest:
    path = folder / NAME
    data = _files.read(path)
    intact = data == _seal(data[_PREFIX_BYTES:])
    try:
        record = json.loads(data)
        if record["version"] > VERSION:
            raise FormatError(
                f"{path} has format version {record['version']}, newer than the version {VERSION} "
                f"that this jaxfluid reads{'' if intact else ', or is damaged'}. Upgrade jaxfluid."
            )
        if not intact:
            raise _files.damaged(path, "does not match its checksum")
        for name in (*record["arrays"], *record["files"]):
            _files.check_name(name)
        arrays = {name: StoredArray.from_json(a) for name, a in record["arrays"].items()}
        metadata, files = dict(record["metadata"]), dict(record["files"])
        attached = record.get("attachment")
        return Manifest(metadata, record["entry"], record["tree"], arrays, files, attached)
    except FormatError:
        raise
    except RecursionError:
        raise _files.too_deep(path) from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _files.damaged(path, f"is not a manifest ({error})") from error


def _seal(body: bytes) -> bytes:
    return _PREFIX % _files.checksum(body).encode() + body
