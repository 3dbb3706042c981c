"""The user's own text on its way in and out, whatever the terminal and the locale."""

import io
import sys


def printable(text: str) -> str:
    """`text` with each control character as its escape."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def typed(argument: str) -> str:
    """A name from the command line. An ASCII locale hands over other characters undecoded."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def escape_what_the_terminal_lacks() -> None:
    """Makes standard output print, as standard error does, the escape of a character it lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
