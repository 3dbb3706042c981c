"""Writes the key-value index (OCDBT) through which stock Orbax finds our bytes.

TensorStore's own writer can only index data that it has copied into files of its own. An index
that points into existing files is small: one version, whose B+tree is one uncompressed leaf. The
layout is the "Storage format" of TensorStore's OCDBT driver. jaxfluid never parses it.
"""

import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxfluid.checkpoint import _files

MANIFEST = "manifest.ocdbt"
LEAF = "keys.ocdbt"

_MANIFEST_MAGIC, _NODE_MAGIC = 0x0CDB3A2A, 0x0CDB20DE
# Settings for later writers, of which there are none. These are Orbax's.
_MAX_INLINE_BYTES, _MAX_NODE_BYTES, _VERSION_ARITY_LOG2 = 1024, 100_000_000, 4


class Span(NamedTuple):
    """A run of bytes in a file, named relative to the checkpoint."""

    file: str
    offset: int
    length: int


def write(folder: Path, entries: Mapping[str, bytes | Span]) -> None:
    leaf = _frame(_NODE_MAGIC, _leaf(entries))
    outside = sum(value.length for value in entries.values() if isinstance(value, Span))
    manifest = [
        uuid.uuid4().bytes,
        _varints([0]),  # The manifest is a single file.
        _varints([_MAX_INLINE_BYTES, _MAX_NODE_BYTES, _VERSION_ARITY_LOG2, 0]),  # 0: uncompressed.
        _file_table([LEAF]),
        _varints([1, 1, 0]),  # One version: generation 1, with a root of height 0.
        _varints([0, 0, len(leaf)]),  # The root's file, offset and length.
        _varints([len(entries), len(leaf), outside]),  # Statistics.
        time.time_ns().to_bytes(8, "little"),
        _varints([0]),  # No older versions.
    ]
    _files.write(folder / LEAF, leaf)
    _files.write(folder / MANIFEST, _frame(_MANIFEST_MAGIC, manifest))


def _leaf(entries: Mapping[str, bytes | Span]) -> list[bytes]:
    keys = sorted(key.encode() for key in entries)
    values = [entries[key.decode()] for key in keys]
    spans = [value for value in values if isinstance(value, Span)]
    files = {file: i for i, file in enumerate(sorted({span.file for span in spans}))}
    return [
        _varints([0]),  # Height.
        _file_table(list(files)),
        _varints([len(keys)]),
        bytes(len(keys) - 1),  # No key shares a prefix with the one before it.
        _varints(map(len, keys)),
        *keys,
        _varints(value.length if isinstance(value, Span) else len(value) for value in values),
        bytes(isinstance(value, Span) for value in values),
        _varints(files[span.file] for span in spans),
        _varints(span.offset for span in spans),
        *(value for value in values if isinstance(value, bytes)),
    ]


def _file_table(files: list[str]) -> bytes:
    paths = [file.encode() for file in files]
    shared_prefixes, base_paths = bytes(len(paths) - 1), bytes(len(paths))
    lengths = _varints(map(len, paths))
    return b"".join([_varints([len(paths)]), shared_prefixes, lengths, base_paths, *paths])


def _frame(magic: int, parts: list[bytes]) -> bytes:
    body = b"".join([_varints([0, 0]), *parts])  # Format version 0, uncompressed.
    data = magic.to_bytes(4, "big") + (4 + 8 + len(body) + 4).to_bytes(8, "little") + body
    return data + _crc32c(data).to_bytes(4, "little")


def _varints(numbers: Iterable[int]) -> bytes:
    out = bytearray()
    for number in numbers:
        while number >= 0x80:
            out.append(number & 0x7F | 0x80)
            number >>= 7
        out.append(number)
    return bytes(out)


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF
