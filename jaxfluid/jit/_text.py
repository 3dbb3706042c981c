"""The wording that reprs and messages about programs share."""

from collections.abc import Iterable
from typing import Any


def array_type(array: Any) -> str:
    """Such as "float32[2, 3]", for anything with a dtype and a shape."""
    return f"{array.dtype}[{', '.join(map(str, array.shape))}]"


def counted(number: int, noun: str) -> str:
    """Such as "1 op" or "1,200 ops"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def outline(title: str, rows: Iterable[tuple[str, str]] = ()) -> str:
    """`title` in angle brackets, with an aligned line for each label and its text."""
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0)
    return "<" + "\n".join([title, *(f"  {label:{width}}  {text}" for label, text in rows)]) + ">"
