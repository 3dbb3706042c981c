"""The keyword arguments of `read_log`, and how messages spell them."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from jaxfluid.errors import ArgumentError

Column = str | int
Layout = Literal["events", "histories"]
FILE_ORDER = "time_column=False (--file-order)"


@dataclasses.dataclass(frozen=True)
class Options:
    user_column: Column | None
    item_column: Column | None
    time_column: Column | Literal[False] | None
    day_first: bool | None
    layout: Layout | None
    header: bool | None
    delimiter: str | None
    encoding: str | None
    na_values: Sequence[str] | None
    event_column: Column | Literal[False] | None = None

    @property
    def names_columns(self) -> bool:
        return bool(self.user_column or self.item_column or self.time_column)

    def __post_init__(self) -> None:
        if self.layout not in {None, "events", "histories"}:
            raise ArgumentError(f"layout (--layout) is {self.layout!r}. Use events or histories.")
        words = self.na_values or ()
        if not isinstance(words, list | tuple | set) or not all(isinstance(w, str) for w in words):
            raise ArgumentError(f"na_values is {words!r}. Give a list of text, as in ['0', 'NA'].")
        if self.delimiter is not None and set(self.delimiter) <= set('"\r\n\0'):
            raise ArgumentError(f"delimiter (--delimiter) is {self.delimiter!r}. Use another.")
        for role in ("user", "item", "time", "event"):
            given = getattr(self, f"{role}_column")
            if given is None or (given is False and role in {"time", "event"}):
                continue
            if type(given) not in {int, str} or given == "" or (type(given) is int and given < 1):
                raise ArgumentError(
                    f"{role}_column (--{role}-column) is {given!r}. Give a name or a number from 1."
                )


def option(name: str, value: object) -> str:
    """An option as Python and the command line spell it."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"{name}={value} (--{'' if value else 'no-'}{flag})"
    return f"{name}={value!r} (--{flag} {value})"
