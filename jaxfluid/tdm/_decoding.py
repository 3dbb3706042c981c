"""Reads a file of the user's, whatever its compression and encoding."""

import codecs
import contextlib
import io
import os
import warnings
from collections.abc import Iterator

import pyarrow as pa

from jaxfluid._files import as_path, reading
from jaxfluid.atomic import PathLike
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning

_BOMS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_unpacked(path: PathLike) -> bytes:
    """All of a file or a pipe, unpacked if its suffix says that it is compressed."""
    place = as_path(path)
    with reading(place):
        data = place.read_bytes()
    try:
        codec = pa.Codec.detect(place.name)
    except (TypeError, ValueError):  # The suffix is not that of a compressed file.
        return data
    with parsing_arrow(path):
        return pa.input_stream(pa.py_buffer(data), compression=codec.name).read()


def is_parquet(data: bytes) -> bool:
    """True too of one that is cut short, and false of text that only starts like one."""
    return data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:1024])


@contextlib.contextmanager
def parsing_arrow(path: PathLike) -> Iterator[None]:
    """Blames the file for pyarrow's errors over bytes that are already in memory."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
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
    """The text of the file `name` as UTF-8, without byte-order marks."""
    encoding = encoding or next((e for e, boms in _BOMS.items() if data.startswith(boms)), None)
    if encoding is None and b"\0" in data[:1024]:
        raise FormatError(
            f"{name} is not text or Parquet. Unpack an archive, and save a workbook as CSV. "
            "For UTF-16 without a byte-order mark, pass encoding='utf-16-le' "
            "(--encoding utf-16-le)."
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
        advice = "name its encoding, as in encoding='gb18030' (--encoding gb18030)"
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
