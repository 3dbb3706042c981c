"""Options that mean the same in several commands."""

from typing import Annotated

import typer

Resume = Annotated[bool, typer.Option("--resume", help="Continue from the newest checkpoint.")]
Force = Annotated[
    bool, typer.Option("--force", help="Also replace files that this command did not write.")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print no progress.")]
