"""Tables and inspections as plain text, in which a file's own names cannot steer the terminal."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.filesize import decimal

from jaxfluid.cli._text import printable

if TYPE_CHECKING:
    from jaxfluid.io import Inspection
    from jaxfluid.paddle.program import ProgramSummary


def aligned(rows: list[list[str]]) -> Iterator[str]:
    """A line for each row, with its cells printable and in columns."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        yield "  ".join(cells).rstrip()


def listing(found: "Inspection") -> Iterator[str]:
    """The lines. An entry has exactly one, however long, so that names can be searched for."""
    yield f"format: {found.format}"
    if found.metadata:
        yield f"metadata: {json.dumps(found.metadata)}"
    if found.program is not None:
        yield from map(printable, _program(found.program))
    rows = [["name", "shape", "dtype", "size", ""]]
    for entry in found.entries:
        shape, size = "", ""
        if entry.shape is not None:
            shape, size = str(list(entry.shape)), decimal(entry.bytes)
        note = entry.value or entry.automatic_name or ""
        rows.append([entry.name, shape, entry.dtype, size, note])
    yield from aligned(rows)
    count = len(found.entries)
    yield f"{count} {'entry' if count == 1 else 'entries'}, {decimal(found.total_bytes)}"


def _program(program: "ProgramSummary") -> Iterator[str]:
    yield from (f"feed: {name} {kind}" for name, kind in program.feeds.items())
    yield from (f"fetch: {name} {kind}" for name, kind in program.fetches.items())
    if program.ops:
        yield "ops: " + ", ".join(f"{name} {count}" for name, count in program.ops.items())
    yield from (f"unsupported: {problem}" for problem in program.unsupported)
