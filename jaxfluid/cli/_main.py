"""The entry point, which turns the library's refusals and warnings into plain lines."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

from jaxfluid.cli._commands import app
from jaxfluid.cli._text import escape_what_the_terminal_lacks, printable
from jaxfluid.errors import JaxfluidError, JaxfluidWarning


def main(args: Sequence[str] | None = None) -> None:
    """Runs the command with `args`, by default the process's own, and exits."""
    escape_what_the_terminal_lacks()
    with warnings.catch_warnings():
        warnings.simplefilter("default", JaxfluidWarning)
        warnings.showwarning = _show_warning
        try:
            app(args, prog_name="jaxfluid")
        except JaxfluidError as error:
            print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
            sys.exit(1)


def _show_warning(message: Warning | str, *_where: Any, **_more: Any) -> None:
    print("warning:", *map(printable, str(message).splitlines()), file=sys.stderr)
