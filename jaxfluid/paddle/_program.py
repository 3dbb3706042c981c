"""Which variables a program file stores, which is all that names a combined file's tensors."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from jaxfluid.errors import FormatError
from jaxfluid.paddle._files import opened
from jaxfluid.paddle._proto import DENSE_KIND, DTYPES, ProgramDesc

_PIR_CODES = {"bool": 0, "i16": 1, "i32": 2, "i64": 3, "f16": 4, "f32": 5, "f64": 6, "ui8": 20}
_PIR_CODES |= {"i8": 21, "bf16": 22, "c64": 23, "c128": 24, "f8e4m3fn": 32, "f8e5m2": 33}


class Declared(NamedTuple):
    """A variable's dtype and shape as a program gives them. None and -1 mean unknown."""

    dtype: np.dtype | None
    shape: tuple[int, ...]


def starts_as_program(start: bytes) -> bool:
    # A ProgramDesc opens with block 0, whose first fields are its index 0 and its parent -1.
    is_protobuf = start[:1] == b"\n" and b"\x08\x00\x10\xff\xff\xff\xff" in start[:16]
    return is_protobuf or (start.lstrip()[:1] == b"{" and b'"base_code"' in start)


def stored_variables(path: Path) -> dict[str, Declared]:
    """The variables that are saved with a `__model__`, `.pdmodel` or `.json`, in file order."""
    with opened(path) as (file, _):
        data = file.read()
    try:
        found = _from_json(json.loads(data)) if data.lstrip()[:1] == b"{" else _from_protobuf(data)
    except (DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"{path} is not a whole Paddle program. Export it again.") from None
    return dict(sorted(found.items()))


def _from_protobuf(data: bytes) -> dict[str, Declared]:
    return {
        var.name.decode(): Declared(
            DTYPES.get(var.type.dense.tensor.dtype), tuple(var.type.dense.tensor.dims)
        )
        for var in ProgramDesc.FromString(data).blocks[0].vars
        if var.persistable and var.type.kind == DENSE_KIND
    }


def _from_json(root: Any) -> dict[str, Declared]:
    found = {}
    for op in root["program"]["regions"][0]["blocks"][0]["ops"]:
        if op["#"] == "p" and op.get("OA", [1])[0]:
            dtype, shape, *_ = op["O"]["TT"]["D"]
            code = _PIR_CODES.get(dtype["#"].removeprefix("0.t_"), -1)
            found[str(op["A"][3])] = Declared(DTYPES.get(code), tuple(shape))
    return found
