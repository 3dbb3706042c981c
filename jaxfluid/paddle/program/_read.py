"""Reading a `__model__`, `.pdmodel` or `.json`, whose format is told by its content."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from jaxfluid._files import opened
from jaxfluid.errors import FormatError
from jaxfluid.paddle._graph import Declared, Graph
from jaxfluid.paddle._proto import ProgramDesc
from jaxfluid.paddle.program import _pir, _protobuf

Result = TypeVar("Result")


def starts_as_program(start: bytes) -> bool:
    # A ProgramDesc opens with block 0, whose first fields are its index 0 and its parent -1.
    is_protobuf = start[:1] == b"\n" and b"\x08\x00\x10\xff\xff\xff\xff" in start[:16]
    return is_protobuf or (start.lstrip()[:1] == b"{" and b'"base_code"' in start)


def read_graph(path: Path) -> Graph:
    return _read(path, _protobuf.parse, _pir.parse)


def stored_variables(path: Path) -> dict[str, Declared]:
    """The variables that are saved with a program, in file order. Its ops are not looked at."""
    return dict(sorted(_read(path, _protobuf.stored, _pir.stored).items()))


def _read(path: Path, protobuf: Callable[[Any], Result], pir: Callable[[Any], Result]) -> Result:
    with opened(path) as (file, _):
        data = file.read()
    try:
        is_json = data.lstrip()[:1] == b"{"
        return pir(json.loads(data)) if is_json else protobuf(ProgramDesc.FromString(data))
    except (DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"{path} is not a whole Paddle program. Export it again.") from None
