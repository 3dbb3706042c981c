"""What the readers share: the caller's options, and events before they are checked and sorted."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import pyarrow as pa

Column = str | int
Layout = Literal["events", "histories"]


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `read_log`."""

    user_column: Column | None
    item_column: Column | None
    time_column: Column | Literal[False] | None
    day_first: bool | None
    layout: Layout | None
    header: bool | None
    delimiter: str | None
    encoding: str | None

    @property
    def names_columns(self) -> bool:
        return bool(self.user_column or self.item_column or self.time_column)


@dataclasses.dataclass(frozen=True)
class Events:
    """Columns of one length, as the source has them.

    Attributes:
        name: The source, for messages.
        users: Text, with null or "" where it is missing.
        items: The same.
        times: None, one column, or a date and a time of day.
        where: A row's place in the source, such as "line 7". May be slow.
    """

    name: str
    users: pa.Array
    items: pa.Array
    times: list[pa.Array]
    where: Callable[[int], str]

    def place(self, row: int) -> str:
        return f"{self.name}, {self.where(row)}"


def option(name: str, value: object) -> str:
    """An option as Python and the command line spell it."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"{name}={value} (--{'' if value else 'no-'}{flag})"
    return f"{name}={value!r} (--{flag} {value})"


FILE_ORDER = "time_column=False (--file-order)"
