"""Opens a log file, whatever its compression and encoding."""

import codecs
import os
import warnings

import pyarrow as pa
import pyarrow.parquet as pq

from jaxfluid import atomic
from jaxfluid.errors import (
    ArgumentError,
    FormatError,
    JaxfluidWarning,
    NotFoundError,
    StorageError,
)
from jaxfluid.tdm.log import _frames, _text
from jaxfluid.tdm.log._source import Events, Options, option

_BOMS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read(path: atomic.PathLike, options: Options) -> Events:
    name = os.fsdecode(path)
    # Resolving would lose a pipe, such as /dev/stdin, and the suffix of a link.
    place = name if os.path.lexists(name) else str(atomic.local_path(path))
    try:
        with open(place, "rb") as file:  # noqa: PTH123
            data = file.read()
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"No log at {name}: it does not exist. Check the path.") from None
    except OSError as error:
        raise StorageError(f"Cannot read {name}: {error.strerror}. Name a readable file.") from None
    try:
        data = _decompress(name, data)
        if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:1024]):
            parquet = pq.ParquetFile(pa.BufferReader(data))
            names = parquet.schema_arrow.names
            return _frames.from_columns(name, names, lambda i: parquet.read([names[i]])[0], options)
    except (OSError, pa.ArrowException) as error:
        raise FormatError(f"{name} is damaged or cut short ({error}). Use another copy.") from None
    return _text.read(name, _as_utf8(name, data, options.encoding), options)


def _decompress(name: str, data: bytes) -> bytes:
    try:
        codec = pa.Codec.detect(name)
    except (TypeError, ValueError):  # The suffix is not that of a compressed file.
        return data
    return pa.input_stream(pa.py_buffer(data), compression=codec.name).read()


def _as_utf8(name: str, data: bytes, encoding: str | None) -> bytes:
    encoding = encoding or next((e for e, boms in _BOMS.items() if data.startswith(boms)), None)
    if encoding is None and b"\0" in data[:1024]:
        raise FormatError(
            f"{name} is not text or Parquet. Unpack an archive, and save a workbook as CSV. "
            f"For UTF-16 without a byte-order mark, pass {option('encoding', 'utf-16-le')}."
        )
    try:
        text = data.decode(encoding or "utf-8")
    except LookupError:
        raise ArgumentError(
            f"encoding (--encoding) is {encoding!r}, which is unknown. Use a name such as cp1252."
        ) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"{name}, line {line} is not {encoding or 'UTF-8'} text"
        advice = f"name its encoding, as in {option('encoding', 'gb18030')}"
        text = data.decode("cp1252", "replace")
        if encoding or "\N{REPLACEMENT CHARACTER}" in text:
            raise FormatError(f"{problem}. Save the file as UTF-8, or {advice}.") from None
        warnings.warn(
            f"{problem}, so the file is read as Windows-1252. If its ids look wrong, {advice}.",
            JaxfluidWarning,
            stacklevel=2,
        )
    # Files that were joined keep their byte-order marks.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a").encode()
