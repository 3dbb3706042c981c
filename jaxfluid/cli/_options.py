"""Options that mean the same in several commands."""

from typing import Annotated

import typer

Resume = Annotated[bool, typer.Option("--resume", help="Continue from the newest checkpoint.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print no progress.")]
