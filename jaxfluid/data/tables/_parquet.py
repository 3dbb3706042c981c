"""Reads Parquet, in one file or in the parts that Spark and Hive write, within the size limit."""

import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxfluid.data.tables._decoding import check_size, parsing
from jaxfluid.errors import FormatError

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Parquet:
    """The columns of some files, one below the other. A folder `key=value` adds a column.

    Attributes:
        names: The columns. Those that only folders name come last.
    """

    def __init__(self, name: str, parts: dict[str, bytes]) -> None:
        self._name = name
        self._packed, self._unpacked = sum(map(len, parts.values())), 0
        if Path(name).is_file():  # Parquet inside an archive has no second allowance.
            self._packed = Path(name).stat().st_size
        with parsing(name):
            self._parts = [_Part(path, data) for path, data in parts.items()]
        widest = max(self._parts, key=lambda part: len(part.names))
        self.names = widest.names
        for part in self._parts:
            if not set(part.names) <= set(self.names):
                raise FormatError(
                    f"{name} holds different tables: {widest.path!r} has the columns "
                    f"{widest.names[:10]}, and {part.path!r} has {part.names[:10]}. Name the "
                    "file to read."
                )

    def read(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        # A run of equal values takes next to no room in the file, so count before reading.
        self._spend(sum(part.stored_bytes(names) for part in self._parts))
        with parsing(self._name):
            tables = [self._read_part(part, names) for part in self._parts]
        return [_joined([table[name] for table in tables]) for name in names]

    def _read_part(self, part: "_Part", names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        rows = part.metadata.num_rows
        table = part.file.read([name for name in names if name in part.types])
        columns = {}
        for name in names:
            if name not in part.types:
                value = part.partition.get(name)
                self._spend(rows * (8 + len(value or "")))
                columns[name] = pa.chunked_array([pa.repeat(value, rows)])
                continue
            column = table.column(table.column_names.index(name))
            self._spend(sum(map(_repeated_bytes, column.chunks)))
            kind = part.types[name]
            columns[name] = column.cast(kind.value_type if pa.types.is_dictionary(kind) else kind)
        return columns

    def _spend(self, size: int) -> None:
        self._unpacked += size
        check_size(self._name, self._unpacked, self._packed)


class _Part:
    def __init__(self, path: str, data: bytes) -> None:
        plain = pq.ParquetFile(pa.BufferReader(data))
        schema = plain.schema_arrow
        self.path, self.metadata = path, plain.metadata
        self.types = dict(zip(schema.names, schema.types, strict=True))
        self.partition = {
            key: None if value == _NULL_PARTITION else urllib.parse.unquote(value)
            for key, value in re.findall(r"([^/=]+)=([^/]*)/", path)
        }
        self.names = schema.names + [key for key in self.partition if key not in self.types]
        # Text stays in its dictionary until its full size is known.
        coded = {
            chunk.path_in_schema
            for chunk, _ in self._chunks()
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
        } - {
            chunk.path_in_schema
            for chunk, _ in self._chunks()
            if any(encoding.startswith("DELTA") for encoding in chunk.encodings)
        }
        self.file = pq.ParquetFile(pa.BufferReader(data), read_dictionary=list(coded))

    def stored_bytes(self, names: Sequence[str]) -> int:
        wanted = set(names)
        return sum(
            max(chunk.total_uncompressed_size, chunk.num_values * width)
            for chunk, width in self._chunks()
            if not wanted.isdisjoint([chunk.path_in_schema, chunk.path_in_schema.split(".")[0]])
        )

    def _chunks(self) -> Iterator[tuple[pq.ColumnChunkMetaData, int]]:
        """Each column of each row group, and the bytes that a value takes in memory."""
        for index, column in enumerate(self.metadata.schema):
            for group in range(self.metadata.num_row_groups):
                yield self.metadata.row_group(group).column(index), max(column.length, 8)


def _repeated_bytes(values: pa.Array) -> int:
    """What the text in dictionaries takes once it is written out."""
    if isinstance(values, pa.StructArray):
        return sum(map(_repeated_bytes, values.flatten()))
    if pa.types.is_nested(values.type):
        return _repeated_bytes(values.values)
    if not pa.types.is_dictionary(values.type) or pa.types.is_primitive(values.type.value_type):
        return 0
    return pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0


def _joined(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Parts may differ in type, as when one has a missing id and so holds floats."""
    tables = [pa.table([column], ["values"]) for column in columns]
    try:
        return pa.concat_tables(tables, promote_options="permissive")[0]
    except pa.ArrowException:
        return pa.concat_tables(t.cast(pa.schema({"values": pa.large_string()})) for t in tables)[0]
