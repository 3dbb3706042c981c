"""Opens a log file, whatever its compression and encoding."""

import os

import pyarrow as pa
import pyarrow.parquet as pq

from jaxfluid import atomic
from jaxfluid.errors import FormatError, NotFoundError, StorageError
from jaxfluid.tdm._decoding import as_utf8, decompress
from jaxfluid.tdm.log import _frames, _text
from jaxfluid.tdm.log._source import Events, Options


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
        data = decompress(name, data)
        if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:1024]):
            parquet = pq.ParquetFile(pa.BufferReader(data))
            names = parquet.schema_arrow.names
            return _frames.from_columns(name, names, lambda i: parquet.read([names[i]])[0], options)
    except (OSError, pa.ArrowException) as error:
        raise FormatError(f"{name} is damaged or cut short ({error}). Use another copy.") from None
    return _text.read(name, as_utf8(name, data, options.encoding), options)
