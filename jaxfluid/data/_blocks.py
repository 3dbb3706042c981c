"""Finds data files and cuts them into blocks of rows that can be read in any order.

A block is a fixed number of rows rather than of bytes, so line endings, blank lines and padding
cannot change which rows are shuffled together.
"""

import codecs
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from jaxfluid._files import reading
from jaxfluid.errors import FormatError, NotFoundError

BLOCK_ROWS = 256
_BLANK = b" \t\r\n,;"  # with the separators that make up a spreadsheet's empty row


class Block(NamedTuple):
    """Where a block lies, and a digest that shows whether it has changed since."""

    file: int
    offset: int
    size: int
    rows: int
    digest: int


class Rows(NamedTuple):
    """Non-blank lines of one file, with their line numbers. `top`: none precedes them."""

    path: Path
    lines: list[bytes]
    numbers: list[int]
    top: bool = False


def list_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Files as given, and the visible files under each folder, in name order."""
    for path in paths:
        with reading(path):
            if path.is_dir():
                yield from list_files(sorted(p for p in path.iterdir() if p.name[0] != "."))
            elif path.is_file():
                yield path
            elif path.exists():
                raise FormatError(
                    f"{path} is a pipe or a device, which cannot be read twice. "
                    "Write the data to a file first."
                )
            else:
                raise NotFoundError(f"No data at {path}: it does not exist. Check the path.")


def cut(path: Path, index: int, header: bool) -> Iterator[tuple[Block, Rows]]:
    """Reads file number `index` once, from start to end. `header` skips its first row."""
    with reading(path), path.open("rb", buffering=1 << 20) as file:
        _skip_bom(path, file)
        lines = enumerate(file, 1)
        if header:
            next((line for _, line in lines if line.lstrip(_BLANK)), None)
        start, rows = file.tell(), Rows(path, [], [], top=not header)
        for number, line in lines:
            if line.lstrip(_BLANK):
                rows.lines.append(line)
                rows.numbers.append(number)
                if len(rows.lines) == BLOCK_ROWS:
                    yield _block(index, start, file.tell(), rows.lines), rows
                    start, rows = file.tell(), Rows(path, [], [])
        if rows.lines:
            yield _block(index, start, file.tell(), rows.lines), rows


def read(path: Path, block: Block) -> list[bytes]:
    """The lines that `cut` found in this block."""
    with reading(path), path.open("rb", buffering=0) as file:
        file.seek(block.offset)
        # BytesIO finds line ends several times faster than bytes.split.
        lines = [line for line in io.BytesIO(file.read(block.size)) if line.lstrip(_BLANK)]
    if len(lines) != block.rows or _digest(lines) != block.digest:
        raise changed(str(path))
    return lines


def changed(data: str) -> FormatError:
    return FormatError(
        f"{data} has changed since it was checked. "
        "Leave data files alone while they are in use, and make a new Dataset."
    )


def stamps(files: Iterable[Path]) -> list[tuple[Path, int, int]]:
    """Each file's size and the time of its last change, which any write alters."""
    found = []
    for path in files:
        with reading(path):
            status = path.stat()
        found.append((path, status.st_size, status.st_ctime_ns))
    return found


def _block(index: int, start: int, end: int, lines: list[bytes]) -> Block:
    return Block(index, start, end - start, len(lines), _digest(lines))


def _digest(lines: list[bytes]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(lines)) >> 1  # fits the index's int64


def _skip_bom(path: Path, file: BinaryIO) -> None:
    head = file.read(1024)
    if b"\0" in head:
        raise FormatError(
            f"{path} is not UTF-8 text: it looks binary, compressed or UTF-16. "
            "Save it as plain UTF-8, or move it out of the data folder."
        )
    if b"\r" in head.rstrip(b"\r") and b"\n" not in head:
        raise FormatError(
            f"{path} ends its lines with a bare carriage return. Save it with LF or CRLF endings."
        )
    file.seek(len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0)
