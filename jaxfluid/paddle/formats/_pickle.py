"""Paddle's pickles (`.pdparams`, `.pdopt`, anything from `paddle.save`) as trees of arrays."""

import dataclasses
import math
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid._files import opened
from jaxfluid.errors import FormatError
from jaxfluid.paddle.formats._tensor import is_shape
from jaxfluid.paddle.formats._unpickle import Call, Global, parse

MAX_DEPTH = 64
NAME_TABLE, SPLIT_TABLE = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
DECAY_MODULE = "paddle.fluid.dygraph.learning_rate_scheduler."
DECAYS = (
    *("PiecewiseDecay", "NaturalExpDecay", "ExponentialDecay", "InverseTimeDecay"),
    *("PolynomialDecay", "CosineDecay", "NoamDecay", "LinearLrWarmup"),
)
_ARRAY, _SCALAR = "numpy.core.multiarray._reconstruct", "numpy.core.multiarray.scalar"
_ALLOWED = {
    *(_ARRAY, _SCALAR, "numpy.ndarray", "numpy.dtype", "_codecs.encode", "collections.OrderedDict"),
    *("builtins.bytes", "builtins.tuple", "builtins.eval"),
}
# Values that one pickle shares between places are made again for each. Beyond this many more values
# and bytes than the file has, it would take time out of all proportion to its size.
_SPARE_VALUES, _MOST_COPIES = 100_000, 16


@dataclasses.dataclass(frozen=True)
class PickledDecay:
    """One of Fluid's decay objects: its class's name and its attributes."""

    kind: str
    attributes: dict[str, Any]


def starts_as_pickle(start: bytes) -> bool:
    return start[:1] == b"\x80" and start[1:2] in (b"\2", b"\3", b"\4", b"\5")


def read(path: Path, *, decays: bool = False) -> tuple[Any, dict[str, str]]:
    """The pickled tree, and Paddle's automatic name for each top-level key that has one."""
    allowed = _ALLOWED | {DECAY_MODULE + name for name in DECAYS if decays}
    with opened(path) as (file, size):
        try:
            builder = _Builder(size)
            return builder.build(parse(file, size, allowed), 0), builder.names
        except ValueError as error:
            raise FormatError(f"Cannot read the pickle {path}: {error}.") from None


class _Builder:
    def __init__(self, file_size: int) -> None:
        self.names: dict[str, str] = {}
        self._values_left = file_size + _SPARE_VALUES
        self._bytes_left = _MOST_COPIES * file_size

    def build(self, node: Any, depth: int) -> Any:
        self._values_left -= 1
        if depth > MAX_DEPTH or self._values_left < 0:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep, or repeats itself endlessly")
        if isinstance(node, list | tuple):
            return type(node)(self.build(item, depth + 1) for item in node)
        if isinstance(node, Global):
            raise ValueError(f"it holds {node.name} itself as a value")
        return self._call(node, depth) if isinstance(node, Call) else node

    def _call(self, call: Call, depth: int) -> Any:
        match call.name, call.args, call.state:
            case (("dict" | "collections.OrderedDict"), ((),) | ([],) | (), _):
                return self._dict(call, depth)
            # Python 2 passes the items as an argument.
            case "collections.OrderedDict", (list(pairs),), _ if all(map(_is_pair, pairs)):
                self._values_left -= len(pairs)
                return self._dict(Call(call.name, items=[x for pair in pairs for x in pair]), depth)
            case name, _, (_, shape, dtype, bool(fortran), data) if name == _ARRAY:
                return self._array(dtype, shape, data, fortran)
            case name, (dtype, data), _ if name == _SCALAR:
                return self._array(dtype, (), data, False)[()]
            case "builtins.tuple", ((str(), tensor),), _:  # a tensor with its automatic name
                return self.build(tensor, depth + 1)
            case "builtins.eval", ("data", Call(items=["data", tensor])), _:  # a raw DenseTensor
                return self.build(tensor, depth + 1)
            case (("_codecs.encode" | "builtins.bytes"), _, _):
                return self._bytes(call)
            case name, (), Call() as state if name.startswith(DECAY_MODULE):
                if isinstance(attributes := self.build(state, depth + 1), dict):
                    return PickledDecay(name.removeprefix(DECAY_MODULE), attributes)
        raise ValueError(f"it uses {call.name} in a way that Paddle does not")

    def _dict(self, call: Call, depth: int) -> dict[Any, Any]:
        result: dict[Any, Any] = {} if call.name == "dict" else OrderedDict()
        for key, node in zip(call.items[::2], call.items[1::2], strict=True):
            # Large integers can be made to collide in a dict.
            if not isinstance(key, str | bytes | None) and not (
                isinstance(key, int | float) and abs(key) < 2**64
            ):
                raise ValueError("one of its dict keys is not a string or a number")
            result[key] = self.build(node, depth + 1)
            match node:
                case Call("builtins.tuple", ((str(name), _),)) if depth == 0:
                    self.names[key] = name  # type: ignore[index]
        table = result.pop(NAME_TABLE, None)
        if depth == 0 and isinstance(table, dict):
            self.names |= {key: name for key, name in table.items() if isinstance(name, str)}
        _join_slices(result, result.pop(SPLIT_TABLE, {}))
        return result

    def _array(self, dtype_node: Any, shape: Any, data: Any, fortran: bool) -> np.ndarray:
        match dtype_node:
            case Call("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as order, *_)) if (
                re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code)
            ):
                dtype = np.dtype(order + code)
            case _:
                raise ValueError("it holds an array that is not of numbers")
        raw = self._bytes(data)
        if not is_shape(shape) or math.prod(shape) * dtype.itemsize != len(raw):
            raise ValueError(f"an array's shape does not fit its {len(raw)} bytes")
        array = np.frombuffer(raw, dtype).reshape(shape, order="F" if fortran else "C")
        array = array.astype(dtype.newbyteorder("="), order="C")
        # Paddle has no uint16, and pickles bfloat16 as that.
        return array.view(jnp.bfloat16) if array.dtype == np.uint16 else array

    def _bytes(self, node: Any) -> bytes:
        match node:
            case Call("builtins.bytes", ()):
                return b""
            case Call("_codecs.encode", (str(data), "latin1")) | (str() | bytes() as data):
                self._bytes_left -= len(data)
                if self._bytes_left < 0:
                    raise ValueError(f"it repeats its data more than {_MOST_COPIES} times")
                return data.encode("latin1") if isinstance(data, str) else data
        raise ValueError("an array's data is not bytes")


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _join_slices(state: dict[Any, Any], table: Any) -> None:
    """Undo the splitting of arrays that are too large for pickle's older protocols."""
    try:
        for key, entry in table.items():
            slices = [state.pop(name) for name in entry["slices"]]
            shape = entry["OriginShape"]
            if not isinstance(shape, list | tuple) or not is_shape(tuple(shape)):
                raise ValueError
            if len({piece.dtype for piece in slices}) != 1:
                raise ValueError
            state[key] = np.concatenate(slices).reshape(shape)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError("the slices of a split array are missing or do not fit") from None
