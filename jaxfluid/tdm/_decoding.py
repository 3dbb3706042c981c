"""Turns the bytes of a user's text file into UTF-8, whatever their compression and encoding."""

import codecs
import warnings

import pyarrow as pa

from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning

_BOMS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def decompress(name: str, data: bytes) -> bytes:
    """`data` unpacked, if the suffix of its file's `name` says that it is compressed."""
    try:
        codec = pa.Codec.detect(name)
    except (TypeError, ValueError):  # The suffix is not that of a compressed file.
        return data
    return pa.input_stream(pa.py_buffer(data), compression=codec.name).read()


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
