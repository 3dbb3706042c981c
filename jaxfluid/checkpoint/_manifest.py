"""The manifest: the tree, the checksum of every other file, and a checksum of itself."""

import dataclasses
import json
import os
from typing import Any

from jaxfluid._storage import Location
from jaxfluid.checkpoint import _files, _version1
from jaxfluid.checkpoint._chunks import StoredArray
from jaxfluid.errors import FormatError, StorageError

NAME = "jaxfluid.json"
VERSION = 2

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
    subfolder: str = ""  # Where the arrays are.
    version: int = VERSION

    def all_files(self) -> set[str]:
        """The checkpoint's files, besides the manifest."""
        start = f"{self.subfolder}/" if self.subfolder else ""
        return {*self.files, *(start + f for n, a in self.arrays.items() for f in a.files(n))}

    def to_bytes(self) -> bytes:
        arrays = {name: stored.to_json() for name, stored in self.arrays.items()}
        return _seal(json.dumps({"version": VERSION, **vars(self), "arrays": arrays}).encode()[1:])


def is_in(folder: Location) -> bool:
    """Whether `folder` has a manifest, as opposed to somebody's file of the same name."""
    try:
        with (folder / NAME).open("rb") as file:
            start = file.read(len(_OPENING))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False
    except StorageError:
        raise
    except OSError:  # It may be one, and reading it will say what is wrong.
        return os.path.lexists(folder / NAME)
    # Cut short or with one wrong byte, it is still a manifest: a damaged one.
    return sum(a != b for a, b in zip(start, _OPENING, strict=False)) <= 1


def read(folder: Location) -> Manifest:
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
        if subfolder := record.get("subfolder", ""):
            _files.check_name(subfolder)
        kind = _version1.Array if record["version"] == 1 else StoredArray
        arrays = {name: kind.from_json(a) for name, a in record["arrays"].items()}
        metadata, files = dict(record["metadata"]), dict(record["files"])
        rest = record.get("attachment"), subfolder, record["version"]
        return Manifest(metadata, record["entry"], record["tree"], arrays, files, *rest)
    except FormatError:
        raise
    except RecursionError:
        raise _files.too_deep(path) from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _files.damaged(path, f"is not a manifest ({error})") from error


def _seal(body: bytes) -> bytes:
    return _PREFIX % _files.checksum(body).encode() + body
