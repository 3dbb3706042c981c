"""Paddle's pickles (`.pdparams`, `.pdopt`, anything from `paddle.save`), read and written.

Reading runs no code from the file. `_Machine` follows the opcodes and only notes the calls that
they ask for, and `_Builder` turns those that Paddle makes into arrays and dicts.

Writing is spelt so that every Paddle and NumPy release reads it. `pickle` itself would name
`numpy._core`, which NumPy 1 lacks, and would copy every array.
"""

import dataclasses
import math
import pickle
import pickletools
import re
import struct
from collections import OrderedDict
from collections.abc import Container, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxfluid._files import bytes_of, opened
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import FormatError
from jaxfluid.paddle._proto import DTYPES
from jaxfluid.paddle.formats._arrays import is_shape

T = TypeVar("T")

# Paddle pickles float8 as int8, and it stays int8.
PICKLED_DTYPES = [dtype for dtype in DTYPES.values() if not dtype.name.startswith("float8")]
# Above this, Paddle 2+ splits an array in a way that 1.8 cannot undo. All read protocol 4.
MAX_PROTOCOL_2_BYTES = 2**30 - 1
MAX_DEPTH = 64
NAME_TABLE, SPLIT_TABLE = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
_DECAY_MODULE = "paddle.fluid.dygraph.learning_rate_scheduler."
_DECAYS = (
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
_VALUES = {
    *("BININT", "BININT1", "BININT2", "INT", "LONG", "LONG1", "BINFLOAT", "NONE"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_RENAMED = {"__builtin__": "builtins", "numpy._core.multiarray": "numpy.core.multiarray"}


@dataclasses.dataclass(frozen=True)
class PickledDecay:
    """One of Fluid's decay objects: its class's name and its attributes."""

    kind: str
    attributes: dict[str, PyTree]


def starts_as_pickle(start: bytes) -> bool:
    return start[:1] == b"\x80" and start[1:2] in (b"\2", b"\3", b"\4", b"\5")


def read(path: Path, *, decays: bool = False) -> tuple[PyTree, dict[str, str]]:
    """The pickled tree, and Paddle's automatic name for each top-level key that has one."""
    allowed = _ALLOWED | {_DECAY_MODULE + name for name in _DECAYS if decays}
    with opened(path) as (file, size):
        try:
            builder = _Builder(size)
            return builder.build(_parse(file, size, allowed), 0), builder.names
        except ValueError as error:
            raise FormatError(f"Cannot read the pickle {path}: {error}.") from None


# From opcodes to inert calls


@dataclasses.dataclass(frozen=True)
class _Global:
    """A class or function that a pickle names."""

    name: str


@dataclasses.dataclass(eq=False)
class _Call:
    """A call that a pickle asks for, with the state and items that it then sets; or a dict."""

    name: str
    args: tuple[object, ...] = ()
    state: object = None
    items: list[object] = dataclasses.field(default_factory=list)  # key, value, key, value, ...


def _parse(file: BinaryIO, size: int, allowed: Container[str]) -> object:
    """The pickled value, in lists, tuples, scalars, `_Global`s and `_Call`s. Raises ValueError."""
    machine = _Machine(allowed)
    # Reading a length that the file lacks must fail instead of allocating it.
    data = SimpleNamespace(read=lambda count: file.read(min(count, size)), readline=file.readline)
    try:
        for opcode, argument, _ in pickletools.genops(data):  # type: ignore[arg-type]
            machine.run(opcode.name, argument)
        (result,) = machine.stack
    # The warning is for a bad escape in a text argument, where warnings are errors.
    except (LookupError, OverflowError, DeprecationWarning):
        raise ValueError("it is damaged") from None
    return result


class _Machine:
    def __init__(self, allowed: Container[str]) -> None:
        self.stack: list[object] = []
        self._marks: list[int] = []
        self._memo: dict[int, object] = {}
        self._allowed = allowed

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _VALUES:
            stack.append(argument)
        elif opcode in ("NEWTRUE", "NEWFALSE"):
            stack.append(opcode == "NEWTRUE")
        elif opcode in _TUPLES or opcode == "TUPLE":
            stack.append(tuple(self._pop(_TUPLES.get(opcode))))
        elif opcode in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if opcode == "EMPTY_LIST" else _Call("dict"))
        elif opcode in ("APPEND", "APPENDS"):
            items = self._pop(1 if opcode == "APPEND" else None)
            self._top(list).extend(items)
        elif opcode in ("SETITEM", "SETITEMS"):
            items = self._pop(2 if opcode == "SETITEM" else None)
            self._top(_Call).items.extend(items)
        elif opcode == "MARK":
            self._marks.append(len(stack))
        elif opcode in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif opcode in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif opcode in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(
                self._global(*(argument.partition(" ")[::2] if argument else self._pop(2)))
            )
        elif opcode in ("REDUCE", "NEWOBJ"):
            args = self._top(tuple)
            stack.pop()
            stack[-1] = _Call(self._top(_Global).name, args)
        elif opcode == "BUILD":
            state = stack.pop()
            self._top(_Call).state = state
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(
                f"it uses the pickle instruction {opcode}, which Paddle's files do not"
            )

    def _pop(self, count: int | None) -> list[object]:
        """The top `count` values, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _top(self, kind: type[T]) -> T:
        if not isinstance(top := self.stack[-1], kind):
            raise IndexError
        return top

    def _global(self, module: object, name: object) -> _Global:
        if not (
            isinstance(module, str) and isinstance(name, str) and max(len(module), len(name)) < 256
        ):
            raise IndexError
        full = f"{_RENAMED.get(module, module)}.{name}"
        if full not in self._allowed:
            raise ValueError(
                f"it refers to {full!r}, and jaxfluid runs no code from a file. "
                "Save only arrays, numbers, strings, lists and dicts"
            )
        return _Global(full)


# From calls to arrays


class _Builder:
    def __init__(self, file_size: int) -> None:
        self.names: dict[str, str] = {}
        self._values_left = file_size + _SPARE_VALUES
        self._bytes_left = _MOST_COPIES * file_size

    def build(self, node: object, depth: int) -> PyTree:
        self._values_left -= 1
        if depth > MAX_DEPTH or self._values_left < 0:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep, or repeats itself endlessly")
        if isinstance(node, list | tuple):
            return type(node)(self.build(item, depth + 1) for item in node)
        if isinstance(node, _Global):
            raise ValueError(f"it holds {node.name} itself as a value")
        return self._call(node, depth) if isinstance(node, _Call) else node

    def _call(self, call: _Call, depth: int) -> PyTree:
        match call.name, call.args, call.state:
            case (("dict" | "collections.OrderedDict"), ((),) | ([],) | (), _):
                return self._dict(call, depth)
            # Python 2 passes the items as an argument.
            case "collections.OrderedDict", (list(pairs),), _ if all(map(_is_pair, pairs)):
                self._values_left -= len(pairs)
                return self._dict(
                    _Call(call.name, items=[x for pair in pairs for x in pair]), depth
                )
            case name, _, (_, shape, dtype, bool(fortran), data) if name == _ARRAY:
                return self._array(dtype, shape, data, fortran)
            case name, (dtype, data), _ if name == _SCALAR:
                return self._array(dtype, (), data, False)[()]
            case "builtins.tuple", ((str(), tensor),), _:  # a tensor with its automatic name
                return self.build(tensor, depth + 1)
            case "builtins.eval", ("data", _Call(items=["data", tensor])), _:  # a raw DenseTensor
                return self.build(tensor, depth + 1)
            case (("_codecs.encode" | "builtins.bytes"), _, _):
                return self._bytes(call)
            case name, (), _Call() as state if name.startswith(_DECAY_MODULE):
                if isinstance(attributes := self.build(state, depth + 1), dict):
                    return PickledDecay(name.removeprefix(_DECAY_MODULE), attributes)
        raise ValueError(f"it uses {call.name} in a way that Paddle does not")

    def _dict(self, call: _Call, depth: int) -> dict[object, PyTree]:
        result: dict[object, PyTree] = {} if call.name == "dict" else OrderedDict()
        for key, node in zip(call.items[::2], call.items[1::2], strict=True):
            # Large integers can be made to collide in a dict.
            if not isinstance(key, str | bytes | None) and not (
                isinstance(key, int | float) and abs(key) < 2**64
            ):
                raise ValueError("one of its dict keys is not a string or a number")
            result[key] = self.build(node, depth + 1)
            match node:
                case _Call("builtins.tuple", ((str(name), _),)) if depth == 0:
                    self.names[key] = name  # type: ignore[index]
        table = result.pop(NAME_TABLE, None)
        if depth == 0 and isinstance(table, dict):
            self.names |= {key: name for key, name in table.items() if isinstance(name, str)}
        _join_slices(result, result.pop(SPLIT_TABLE, {}))
        return result

    def _array(self, dtype_node: object, shape: object, data: object, fortran: bool) -> np.ndarray:
        match dtype_node:
            case _Call("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as order, *_)) if (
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

    def _bytes(self, node: object) -> bytes:
        match node:
            case _Call("builtins.bytes", ()):
                return b""
            case _Call("_codecs.encode", (str(data), "latin1")) | (str() | bytes() as data):
                self._bytes_left -= len(data)
                if self._bytes_left < 0:
                    raise ValueError(f"it repeats its data more than {_MOST_COPIES} times")
                return data.encode("latin1") if isinstance(data, str) else data
        raise ValueError("an array's data is not bytes")


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _join_slices(state: dict[object, PyTree], table: PyTree) -> None:
    """Undoes the splitting of arrays that are too large for pickle's older protocols."""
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


# Writing


def write(arrays: Mapping[str, np.ndarray], file: BinaryIO) -> None:
    """Writes protocol 2, which Python 2 reads too, or 4 if an array is too large for that."""
    large = any(array.nbytes > MAX_PROTOCOL_2_BYTES for array in arrays.values())
    file.write(pickle.PROTO + bytes([4 if large else 2]) + pickle.EMPTY_DICT)
    for key, array in arrays.items():
        file.write(_text(key) + _empty_array() + pickle.MARK + _integer(1))
        file.write(_tuple(*map(_integer, array.shape)) + _dtype(array.dtype) + pickle.NEWFALSE)
        if large:
            file.write(pickle.BINBYTES8 + struct.pack("<Q", array.nbytes))
            file.write(bytes_of(array))
        else:
            file.write(_bytes(bytes_of(array)))
        file.write(pickle.TUPLE + pickle.BUILD + pickle.SETITEM)
    file.write(pickle.STOP)


def _empty_array() -> bytes:
    arguments = _global("numpy", "ndarray"), _tuple(_integer(0)), _bytes(b"b")
    return _call("numpy.core.multiarray", "_reconstruct", *arguments)


def _dtype(dtype: np.dtype) -> bytes:
    spelt = "<u2" if dtype == jnp.bfloat16 else dtype.str  # Paddle's spelling of bfloat16
    made = _call("numpy", "dtype", _text(spelt[1:]), pickle.NEWFALSE, pickle.NEWTRUE)
    state = _tuple(_integer(3), _text(spelt[0]), pickle.NONE * 3, *map(_integer, (-1, -1, 0)))
    return made + state + pickle.BUILD


def _bytes(data: bytes | memoryview) -> bytes:
    return _call("_codecs", "encode", _text(str(data, "latin1")), _text("latin1"))


def _call(module: str, name: str, *arguments: bytes) -> bytes:
    return _global(module, name) + _tuple(*arguments) + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return b"".join((pickle.MARK, *items, pickle.TUPLE))


def _text(text: str) -> bytes:
    data = text.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _integer(number: int) -> bytes:
    if number < 2**31:
        return pickle.BININT + struct.pack("<i", number)
    return pickle.LONG1 + struct.pack("<Bq", 8, number)
