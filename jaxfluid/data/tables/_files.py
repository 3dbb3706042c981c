"""Opens a file, a pipe, an archive or a folder of Parquet, within a limit on what it unpacks to."""

import collections
import contextlib
import io
import lzma
import os
import re
import urllib.parse
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxfluid._atomic import PathLike
from jaxfluid._files import as_path, reading
from jaxfluid.data.tables._cells import TEXT
from jaxfluid.data.tables._table import Table
from jaxfluid.errors import FormatError

_FREE_BYTES = 128 << 20
_MAX_RATIO = 100
_CHUNK_BYTES = 1 << 22
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".br": "brotli"}
_PARQUET_SUFFIXES = {".parquet", ".parq", ".pq"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# These keep the files of earlier versions beside the current ones.
_VERSIONED_TABLE = re.compile(r"(^|/)(_delta_log/|\.hoodie/|metadata/.*\.metadata\.json$)")
_NOT_DATA = re.compile(r"(^|/)(\.|_[^=/]*(/|$)|(readme|licen[cs]e)[^/]*$)", re.IGNORECASE)
_DAMAGE = OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, zlib.error, lzma.LZMAError


def read_file(path: PathLike) -> Table | bytes:
    """The table in Parquet, or else the unpacked bytes of the one file of data at `path`."""
    name, place = os.fsdecode(path), as_path(path)
    with reading(place):
        if place.is_dir():
            return _parquet(name, _read_folder(name, place))
        data = place.read_bytes()
    if data.startswith((b"PK\3\4", b"PK\5\6")):
        parts = _read_zip(name, data)
    else:
        parts = {place.name: _unpack(name, data, place.suffix, len(data))}
    first, *others = parts.values()
    # Parquet inside an archive has no second allowance.
    return _parquet(name, parts, len(data)) if others or _is_parquet(first) else first


@contextlib.contextmanager
def parsing_npy(path: PathLike) -> Iterator[None]:
    """Blames the file for whatever NumPy's parser trips over."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise FormatError(
            f"{os.fsdecode(path)} is not a whole .npy file of numbers ({error}). "
            "Write it with numpy.save, from an array whose rows have one length."
        ) from error


@contextlib.contextmanager
def _parsing(name: str) -> Iterator[None]:
    """Blames the file for a library's errors over bytes that are already in memory."""
    try:
        yield
    except MemoryError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"{name} is damaged or cut short ({error}). Use another copy.") from None


def _check_size(name: str, unpacked: int, packed: int) -> None:
    """Refuses data that grows beyond all proportion, before it fills the memory."""
    if unpacked > _FREE_BYTES + _MAX_RATIO * packed:
        raise FormatError(
            f"{name} unpacks to more than the limit, which is {_FREE_BYTES >> 20} MiB plus "
            f"{_MAX_RATIO} times its packed size. If it really is that large, unpack it to a "
            "plain file, or load it yourself and pass the data."
        )


# Archives and folders


def _unpack(name: str, data: bytes, suffix: str, packed: int) -> bytes:
    suffix = suffix.lower()
    if suffix not in {*_CODECS, ".xz"}:
        return data
    source, result = pa.BufferReader(data), io.BytesIO()
    with (
        _parsing(name),
        lzma.open(source)
        if suffix == ".xz"
        else pa.CompressedInputStream(source, _CODECS[suffix]) as stream,
    ):
        while chunk := stream.read(_CHUNK_BYTES):
            result.write(chunk)
            _check_size(name, result.tell(), min(source.tell(), packed))
    return result.getvalue()


def _read_zip(name: str, data: bytes) -> dict[str, bytes]:
    with _parsing(name), zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = {info.filename: info for info in archive.infolist() if not info.is_dir()}
        if files.keys() & {"[Content_Types].xml", "content.xml"}:
            raise FormatError(f"{name} is not text or Parquet: save a workbook as CSV.")
        members = _data_files(name, files)
        if len(members) != 1 and not (members and all(map(_may_be_parquet, members))):
            raise FormatError(
                f"{name} holds {len(members)} files of data: {members[:10]}. Unpack it, and name "
                "the one to read."
            )
        _check_size(name, sum(files[member].file_size for member in members), len(data))
        parts = {}
        for member in members:
            info = files[member]
            # zipfile cannot unpack the other methods a bounded piece at a time.
            if info.flag_bits & 1 or info.compress_type not in {0, zipfile.ZIP_DEFLATED}:
                raise FormatError(f"{name} has a password or a rare compression. Unpack it first.")
            with archive.open(info) as file:
                content = file.read(info.file_size)
            parts[member] = _unpack(name, content, PurePosixPath(member).suffix, len(data))
    return parts


def _read_folder(name: str, folder: Path) -> dict[str, bytes]:
    def fail(error: OSError) -> None:
        raise error

    files = [
        Path(parent, file).relative_to(folder).as_posix()
        for parent, _, names in os.walk(folder, onerror=fail, followlinks=True)
        for file in names
    ]
    members = _data_files(name, files)
    if not members or not all(map(_may_be_parquet, members)):
        raise FormatError(
            f"{name} is a folder, and does not hold only Parquet. Name the file to read"
            + (f", out of {', '.join(map(repr, members[:10]))}." if members else ".")
        )
    return {member: (folder / member).read_bytes() for member in members}


def _data_files(name: str, files: Collection[str]) -> list[str]:
    """Without notes, checksums and markers such as _SUCCESS, and with part-2 before part-10."""
    if any(map(_VERSIONED_TABLE.search, files)):
        raise FormatError(
            f"{name} is a Delta, Hudi or Iceberg table, whose files may hold deleted rows. "
            "Export it as plain Parquet."
        )
    kept = [file for file in files if not _NOT_DATA.search(file)]
    return sorted(kept, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file))


def _may_be_parquet(file: str) -> bool:
    return PurePosixPath(file).suffix.lower() in {*_PARQUET_SUFFIXES, ""}


# Parquet


def _is_parquet(data: bytes) -> bool:
    """True too of one that is cut short, and false of text that only starts like one."""
    return data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:1024])


def _parquet(name: str, files: dict[str, bytes], packed: int | None = None) -> Table:
    """Some files, one below the other, as Spark and Hive write them."""
    for member, data in files.items():
        if not _is_parquet(data):
            raise FormatError(
                f"{name}: {member!r} is not Parquet, or is damaged. Replace or remove it, or name "
                "the one file to read."
            )
    with _parsing(name):
        parts = [_Part(member, data) for member, data in files.items()]
    widest = max(parts, key=lambda part: len(part.names))
    for part in parts:
        if not set(part.names) <= set(widest.names):
            raise FormatError(
                f"{name} holds different tables: {widest.path!r} has the columns "
                f"{widest.names[:10]}, and {part.path!r} has {part.names[:10]}. Name the "
                "file to read."
            )
    unpacked, packed = 0, packed or sum(map(len, files.values()))

    def spend(size: int) -> None:
        nonlocal unpacked
        unpacked += size
        _check_size(name, unpacked, packed)

    def fetch(index: int) -> pa.ChunkedArray:
        with _parsing(name):
            columns = [part.read(widest.names[index], spend) for part in parts]
        return _joined(columns)

    return Table(name, widest.names, fetch)


class _Part:
    """One Parquet file. Each folder `key=value` in its path adds a column, after its own."""

    def __init__(self, path: str, data: bytes) -> None:
        plain = pq.ParquetFile(pa.BufferReader(data))
        schema, metadata = plain.schema_arrow, plain.metadata
        self._types = dict(zip(schema.names, schema.types, strict=True))
        self._partition = {
            key: None if value == _NULL_PARTITION else urllib.parse.unquote(value)
            for key, value in re.findall(r"([^/=]+)=([^/]*)/", path)
        }
        self.path = path
        self.names = schema.names + [key for key in self._partition if key not in self._types]
        self._sizes = collections.Counter[str]()  # by column, and by field of a nested one
        coded, delta = set(), set()
        for index, column in enumerate(metadata.schema):
            for group in range(metadata.num_row_groups):
                chunk = metadata.row_group(group).column(index)
                field = chunk.path_in_schema
                size = max(chunk.total_uncompressed_size, chunk.num_values * max(column.length, 8))
                self._sizes.update(dict.fromkeys([field, field.split(".")[0]], size))
                if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                    coded.add(field)
                if any(encoding.startswith("DELTA") for encoding in chunk.encodings):
                    delta.add(field)
        # Text stays in its dictionary until its full size is known.
        self._file = pq.ParquetFile(pa.BufferReader(data), read_dictionary=list(coded - delta))

    def read(self, name: str, spend: Callable[[int], None]) -> pa.ChunkedArray:
        """Tells `spend` of memory before taking it: a run of equal values packs to nothing."""
        if name not in self._types:
            value, rows = self._partition.get(name), self._file.metadata.num_rows
            spend(rows * (8 + len(value or "")))
            return pa.chunked_array([pa.repeat(value, rows)])
        spend(self._sizes[name])
        table = self._file.read([name])
        column, kind = table.column(table.column_names.index(name)), self._types[name]
        spend(sum(map(_repeated_bytes, column.chunks)))
        return column.cast(kind.value_type if pa.types.is_dictionary(kind) else kind)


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
        return pa.concat_tables(t.cast(pa.schema({"values": TEXT})) for t in tables)[0]
