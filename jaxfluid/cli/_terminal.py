"""The command's dealings with its user: shared options, text in and out, and Ctrl-C.

A user's own text stays text, whatever the terminal and the locale: no markup is read from it, and
no control character in it reaches the terminal.
"""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.cells import cell_len

import jaxfluid as jf

Resume = Annotated[bool, typer.Option("--resume", help="Continue from the newest checkpoint.")]
Force = Annotated[
    bool, typer.Option("--force", help="Also replace files that this command did not write.")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print no progress.")]


def printable(text: str) -> str:
    """`text` with each control character as its escape."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def typed(argument: str) -> str:
    """A name from the command line. An ASCII locale hands over other characters undecoded."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def aligned(rows: list[list[str]]) -> Iterator[str]:
    """A line for each row, with its cells printable and in columns."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        yield "  ".join(cells).rstrip()


@contextlib.contextmanager
def resumable(advice: str = "") -> Iterator[None]:
    """Ends the command on SIGINT or SIGTERM with `advice`, and the status that a shell gives."""
    number = signal.SIGINT

    def interrupt(*_: object) -> None:
        nonlocal number
        number = signal.SIGTERM
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        if jf.distributed.is_first():
            print(f"Interrupted. {advice}".strip(), file=sys.stderr)
        raise typer.Exit(128 + number) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
