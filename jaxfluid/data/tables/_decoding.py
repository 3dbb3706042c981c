"""Reads a file of the user's: unpacks it, within a limit, and turns its bytes into text."""

import codecs
import contextlib
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import pyarrow as pa

from jaxfluid._atomic import PathLike
from jaxfluid._files import as_path, reading
from jaxfluid.errors import ArgumentError, FormatError

_FREE_BYTES = 128 << 20
_MAX_RATIO = 100
_CHUNK_BYTES = 1 << 22
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".br": "brotli"}
_PARQUET_SUFFIXES = {".parquet", ".parq", ".pq"}
# These keep the files of earlier versions beside the current ones.
_VERSIONED_TABLE = re.compile(r"(^|/)(_delta_log/|\.hoodie/|metadata/.*\.metadata\.json$)")
_NOT_DATA = re.compile(r"(^|/)(\.|_[^=/]*(/|$)|(readme|licen[cs]e)[^/]*$)", re.IGNORECASE)
_BOMS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}


def read_parts(path: PathLike) -> dict[str, bytes]:
    """The unpacked bytes of a file or a pipe, or of the data in a zip or a folder, by name.

    There are several only if all are Parquet.
    """
    name, place = os.fsdecode(path), as_path(path)
    with reading(place):
        if place.is_dir():
            return _read_folder(name, place)
        data = place.read_bytes()
    if data.startswith((b"PK\3\4", b"PK\5\6")):
        return _read_zip(name, data)
    return {place.name: _unpack(name, data, place.suffix, len(data))}


def check_size(name: str, unpacked: int, packed: int) -> None:
    """Refuses data that grows beyond all proportion, before it fills the memory."""
    if unpacked > _FREE_BYTES + _MAX_RATIO * packed:
        raise FormatError(
            f"{name} unpacks to more than the limit, which is {_FREE_BYTES >> 20} MiB plus "
            f"{_MAX_RATIO} times its packed size. If it really is that large, unpack it to a "
            "plain file, or load it yourself and pass the data."
        )


def _unpack(name: str, data: bytes, suffix: str, packed: int) -> bytes:
    suffix = suffix.lower()
    if suffix not in {*_CODECS, ".xz"}:
        return data
    source, result = pa.BufferReader(data), io.BytesIO()
    with (
        parsing(name),
        lzma.open(source)
        if suffix == ".xz"
        else pa.CompressedInputStream(source, _CODECS[suffix]) as stream,
    ):
        while chunk := stream.read(_CHUNK_BYTES):
            result.write(chunk)
            check_size(name, result.tell(), min(source.tell(), packed))
    return result.getvalue()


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
    return _all_parquet(name, {member: (folder / member).read_bytes() for member in members})


def _read_zip(name: str, data: bytes) -> dict[str, bytes]:
    with parsing(name), zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = {info.filename: info for info in archive.infolist() if not info.is_dir()}
        if files.keys() & {"[Content_Types].xml", "content.xml"}:
            raise FormatError(f"{name} is not text or Parquet: save a workbook as CSV.")
        members = _data_files(name, files)
        if len(members) != 1 and not (members and all(map(_may_be_parquet, members))):
            raise FormatError(
                f"{name} holds {len(members)} files of data: {members[:10]}. Unpack it, and name "
                "the one to read."
            )
        check_size(name, sum(files[member].file_size for member in members), len(data))
        parts = {}
        for member in members:
            info = files[member]
            # zipfile cannot unpack the other methods a bounded piece at a time.
            if info.flag_bits & 1 or info.compress_type not in {0, zipfile.ZIP_DEFLATED}:
                raise FormatError(f"{name} has a password or a rare compression. Unpack it first.")
            with archive.open(info) as file:
                content = file.read(info.file_size)
            parts[member] = _unpack(name, content, PurePosixPath(member).suffix, len(data))
    return _all_parquet(name, parts) if len(parts) > 1 else parts


def _data_files(name: str, files: Iterable[str]) -> list[str]:
    """Without notes, checksums and markers such as _SUCCESS, and with part-2 before part-10."""
    files = list(files)
    if any(map(_VERSIONED_TABLE.search, files)):
        raise FormatError(
            f"{name} is a Delta, Hudi or Iceberg table, whose files may hold deleted rows. "
            "Export it as plain Parquet."
        )
    kept = [file for file in files if not _NOT_DATA.search(file)]
    return sorted(kept, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file))


def _may_be_parquet(file: str) -> bool:
    return PurePosixPath(file).suffix.lower() in {*_PARQUET_SUFFIXES, ""}


def _all_parquet(name: str, parts: dict[str, bytes]) -> dict[str, bytes]:
    for member, data in parts.items():
        if not is_parquet(data):
            raise FormatError(
                f"{name}: {member!r} is not Parquet, or is damaged. Replace or remove it, or name "
                "the one file to read."
            )
    return parts


def is_parquet(data: bytes) -> bool:
    """True too of one that is cut short, and false of text that only starts like one."""
    return data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:1024])


@contextlib.contextmanager
def parsing(path: PathLike) -> Iterator[None]:
    """Blames the file for a library's errors over bytes that are already in memory."""
    try:
        yield
    except MemoryError:
        raise
    except (
        OSError,
        EOFError,
        pa.ArrowException,
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
    ) as error:
        raise FormatError(
            f"{os.fsdecode(path)} is damaged or cut short ({error}). Use another copy."
        ) from None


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


def lines(data: bytes) -> Iterator[str]:
    """The lines of UTF-8 text, with their ends as they are."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def as_utf8(name: str, data: bytes, encoding: str | None) -> bytes:
    """The text of the file `name` as UTF-8. A byte-order mark outranks `encoding`."""
    marked = (codec for codec, marks in _BOMS.items() if data.startswith(marks))
    encoding = next(marked, encoding or "UTF-8")
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ArgumentError(
            f"encoding (--encoding) is {encoding!r}, which is unknown. Use a name such as gb18030."
        ) from None
    except UnicodeDecodeError as error:
        line = 1 + len(re.findall(r"\r\n?|\n", data[: error.start].decode(encoding, "replace")))
        raise _not_text(name, line, encoding) from None
    if re.match(r"[^\r\n\0]*\0", text):
        raise _not_text(name, 1, encoding)
    # Files that were joined keep their byte-order marks.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a").encode()


def _not_text(name: str, line: int, encoding: str) -> FormatError:
    return FormatError(
        f"{name}, line {line} is not {encoding} text. Save the file as UTF-8, or name its "
        "encoding, as in encoding='gb18030' (--encoding gb18030), 'cp1252' or 'utf-16-le'."
        + (" If it is an archive or a workbook, unpack it or save it as CSV." if line == 1 else "")
    )
