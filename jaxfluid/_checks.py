"""Refuses counts and output paths that cannot work, before any work is done."""

import contextlib
import operator
import os
from pathlib import Path
from typing import Any

from jaxfluid.errors import ArgumentError, StorageError


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python int, refused unless it is a whole number of at least `least`."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    raise ArgumentError(f"{name} is {value!r}. Give a whole number of at least {least}.")


def optional_number(name: str, value: Any) -> int | None:
    """Like `whole_number`, for a setting that None switches off."""
    return None if value is None else whole_number(name, value)


def check_writable(folder: Path, what: str) -> None:
    """Refuses a `folder` that can be neither written in nor made. `what` is meant to go there."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise StorageError(
            f"Cannot write {what}: {nearest} is not a folder that you may write in. "
            "Use another path."
        )
