"""`Table`, which every source of columns becomes, and the sources that are in memory."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfluid.data.tables._cells import as_array, as_ids, is_list, keys_of, unprotect


@dataclasses.dataclass(eq=False)
class Table:
    """Columns that are fetched only when they are needed, so the others may hold anything.

    Attributes:
        name: The source, for messages.
        names: The columns' names. Without a `header`, the first row, which only describes them.
        fetch: A column as the source has it, by position.
        where: A row's place in the source, such as "line 7". May be slow.
        typed: False if the cells are text from a file, which may be padded.
    """

    name: str
    names: Sequence[str]
    fetch: Callable[[int], object]
    where: Callable[[int], str] = "row {} (from 0)".format
    header: bool = True
    typed: bool = True

    def __post_init__(self) -> None:
        self.fetch = functools.cache(self.fetch)
        self._columns: dict[int, pa.Array] = {}
        self._ids: dict[int, pa.Array] = {}

    def column(self, index: int) -> pa.Array:
        if index not in self._columns:
            self._columns[index] = as_array(self.fetch(index), self.label(index))
        return self._columns[index]

    def ids(self, index: int) -> pa.Array:
        if index not in self._ids:
            ids = as_ids(self.column(index), self.label(index))
            self._ids[index] = ids if self.typed else unprotect(ids)
        return self._ids[index]

    def title(self, index: int) -> str | int:
        """What an option calls the column: its name, or its number from 1."""
        return self.names[index] if self.header and self.names[index] else index + 1

    def label(self, index: int) -> str:
        return f"{self.name}, column {self.title(index)!r}"

    def listing(self) -> str:
        return ", ".join(f"{i} ({name[:40]!r})" for i, name in enumerate(self.names[:20], 1))


def frame_keys(source: Any) -> list[Hashable] | None:
    """The keys of the columns of a dict or of any library's data frame. None for other things."""
    if isinstance(source, pa.Table | pa.RecordBatch):
        return source.column_names
    if isinstance(source, Mapping):
        return list(source)
    if all(hasattr(source, attribute) for attribute in ("__len__", "__getitem__", "columns")):
        return list(source.columns)
    return None


def from_frame(name: str, frame: Any, keys: list[Hashable], *, header: bool) -> Table:
    """The table of a source that has `frame_keys`."""
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return Table(name, frame.column_names, frame.column)
    # pandas keeps some columns, often the time, in an index.
    depth = getattr(getattr(frame, "index", None), "nlevels", 0)
    levels = [frame.index.get_level_values(i) for i in range(depth)]
    levels = [v for v in levels if v.name not in keys and (v.name or v.dtype.kind == "M")]
    names = [*map(str, keys), *(str(level.name or "index") for level in levels)]

    def fetch(i: int) -> object:
        return frame[keys[i]] if i < len(keys) else levels[i - len(keys)]

    return Table(name, names, fetch, header=header)


def from_records(
    name: str, records: Sequence[Mapping[Hashable, object]], lines: Sequence[int] = ()
) -> Table:
    """A row for each record and a column for each key. `lines` places the records in a file."""
    keys = keys_of(records, name)
    table = Table(name, list(map(str, keys)), lambda i: [row.get(keys[i]) for row in records])
    return dataclasses.replace(table, where=lambda row: f"line {lines[row]}") if lines else table


def unnest(table: Table, index: int, clear: Callable[[str], bool]) -> Table:
    """With a column for each field of the records in column `index`, and a row for each record.

    A field goes by its own name if that is `clear` or the records come in lists. Otherwise, and
    if the name is taken or is just "id", the column's name comes before it.
    """
    records, prefix = table.column(index), f"{table.names[index].removesuffix('s')}."
    rows = np.arange(len(records))
    if listed := is_list(records.type):
        rows = np.repeat(rows, pc.list_value_length(records).fill_null(0))
        records = records.flatten()
    fields = records.flatten()
    kept = [i for i in range(len(table.names)) if i != index]
    names = [table.names[i] for i in kept]
    for name in (field.name for field in records.type):
        own = (listed or clear(name)) and name not in {"id", *names}
        names.append(name if own else prefix + name)

    def fetch(i: int) -> pa.Array:
        return table.column(kept[i]).take(rows) if i < len(kept) else fields[i - len(kept)]

    return Table(table.name, names, fetch, lambda row: table.where(int(rows[row])))
