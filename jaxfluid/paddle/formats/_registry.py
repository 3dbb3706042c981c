"""The formats besides Paddle's own that hold named arrays in one file.

To add one, write a module like `_npz.py` and list it in `FILE_FORMATS`. `jf.load`,
`jf.load_persistables`, `jf.load_program(weights=)`, `inspect` and `convert` then all take it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

from jaxfluid.paddle.formats import _npz, _safetensors
from jaxfluid.paddle.formats._arrays import AnyArray


@dataclasses.dataclass(frozen=True)
class FileFormat:
    """How to tell, read and write one format.

    Attributes:
        name: What `inspect` calls it.
        recognises: Whether a file with these first 64 bytes is of this format.
        read: Opens the file with `_files.opened`. Damage is a `FormatError`. It gives a dict of
            arrays or, so that `inspect` and `convert` need not hold them all, of `Deferred`s.
        write: Checks the values with `host_arrays`, and writes with `_atomic.replace_file`.
        has_checksums: Whether reading the arrays verifies every byte.
    """

    name: str
    recognises: Callable[[bytes], bool]
    read: Callable[[Path], Mapping[str, AnyArray]]
    write: Callable[[Mapping[str, object], Path], None]
    has_checksums: bool = False


# By suffix, which is also the format's name in `convert`. Reading goes by content, in this order.
FILE_FORMATS = {
    "safetensors": FileFormat(
        "safetensors", _safetensors.recognises, _safetensors.read, _safetensors.write
    ),
    "npz": FileFormat("NumPy .npz", _npz.recognises, _npz.read, _npz.write, has_checksums=True),
}


def format_of(start: bytes) -> FileFormat | None:
    """The format of a file that begins with `start`, if it is one of these."""
    return next((found for found in FILE_FORMATS.values() if found.recognises(start)), None)
