"""Paddle's pickles (`.pdparams`, `.pdopt`, anything from `paddle.save`), read and written.

Reading runs no code from the file. `_Machine` follows the opcodes and only notes the calls that
they ask for, and `_pickle_values` turns those that Paddle makes into arrays and dicts, and the
others into inert records.

Writing is spelt so that every Paddle and NumPy release reads it. `pickle` itself would name
`numpy._core`, which NumPy 1 lacks, and would copy every array.
"""

import functools
import pickle
import pickletools
import struct
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxfluid._files import bytes_of, opened
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import FormatError, JaxfluidWarning
from jaxfluid.paddle._proto import DTYPES
from jaxfluid.paddle.formats._arrays import AnyArray
from jaxfluid.paddle.formats._deferred import Version
from jaxfluid.paddle.formats._foreign import refuse_torch
from jaxfluid.paddle.formats._pickle_values import INERT, Builder, Call, Global, Unread

T = TypeVar("T")

# Paddle pickles float8 as int8, and it stays int8.
PICKLED_DTYPES = [dtype for dtype in DTYPES.values() if not dtype.name.startswith("float8")]
# Above this, Paddle 2+ splits an array in a way that 1.8 cannot undo. All read protocol 4.
MAX_PROTOCOL_2_BYTES = 2**30 - 1
_MOST_BYTES_KEPT = 1024  # of one string, when arrays are deferred
_VALUES = {
    *("BININT", "BININT1", "BININT2", "INT", "LONG", "LONG1", "LONG4", "BINFLOAT", "NONE"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_RENAMED = {
    "__builtin__": "builtins",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
}
_TORCH_TENSORS = ("torch._utils", "torch._tensor", "torch.storage")


def starts_as_pickle(start: bytes) -> bool:
    return start[:1] == b"\x80" and start[1:2] in (b"\2", b"\3", b"\4", b"\5")


def read(
    path: Path, *, decays: bool = False, deferred: bool = False
) -> tuple[PyTree, dict[str, str]]:
    """The pickled tree, and Paddle's automatic name for each top-level key that has one."""
    tree, builder = _read(path, decays=decays, deferred=deferred)
    if builder.unknown and (not builder.arrays or (isinstance(tree, dict) and INERT in tree)):
        raise FormatError(
            f"Cannot read the pickle {path}: it {builder.unknown[0]}, and jaxfluid runs no code "
            "from a file. It has no weights outside such objects. Save a plain dict of arrays."
        )
    if builder.suspects:
        classes = ", ".join(map(repr, list(dict.fromkeys(builder.suspects))[:5]))
        warnings.warn(
            f"{path} has arrays or raw data inside objects of {classes}, which jaxfluid does "
            f"not rebuild. Each is a dict with the key {INERT!r}. If they are weights, take "
            "them from there, or save them as plain arrays.",
            JaxfluidWarning,
            stacklevel=2,
        )
    return tree, builder.names


def read_object(path: Path) -> PyTree:
    """A pickle that is meant to hold objects and no weights, as inert records."""
    return _read(path, decays=False, deferred=False)[0]


def _read(path: Path, *, decays: bool, deferred: bool) -> tuple[PyTree, Builder]:
    version = Version(path)
    with opened(path) as (file, size):
        builder = Builder(size, decays=decays, deferred=deferred)
        try:
            return builder.build(_parse(file, size, version, deferred), 0), builder
        except FormatError:
            raise
        except ValueError as error:
            raise FormatError(f"Cannot read the pickle {path}: {error}.") from None


# From opcodes to inert calls


def _parse(file: BinaryIO, size: int, version: Version, deferred: bool) -> object:
    """The pickled value, in lists, tuples, scalars, `Global`s and `Call`s. Raises ValueError."""
    machine, start = _Machine(version.path), 0
    try:
        for opcode, argument, _ in _instructions(file, size):
            if deferred and opcode.name in _VALUES and _is_long_data(argument):
                read = functools.partial(_argument_at, start, size)
                unread = Unread(len(argument), functools.partial(version.read, read))
                machine.run(opcode.name, unread)
            else:
                machine.run(opcode.name, argument)
            start = file.tell() if deferred else 0
        (result,) = machine.stack
    # The warning is for a bad escape in a text argument, where warnings are errors.
    except (LookupError, OverflowError, DeprecationWarning):
        raise ValueError("it is damaged") from None
    return result


def _instructions(file: BinaryIO, size: int) -> Any:
    # Reading a length that the file lacks must fail instead of allocating it.
    data = SimpleNamespace(read=lambda count: file.read(min(count, size)), readline=file.readline)
    return pickletools.genops(data)  # type: ignore[arg-type]


def _is_long_data(value: object) -> bool:
    """Whether `value` is worth leaving in the file, and would do as an array's bytes."""
    if not isinstance(value, str | bytes | bytearray) or len(value) <= _MOST_BYTES_KEPT:
        return False
    return not isinstance(value, str) or len(value.encode("latin1", "ignore")) == len(value)


def _argument_at(position: int, size: int, file: BinaryIO) -> Any:
    file.seek(position)
    return next(_instructions(file, size))[1]


class _Machine:
    def __init__(self, path: Path) -> None:
        self.stack: list[object] = []
        self._marks: list[int] = []
        self._memo: dict[int, object] = {}
        self._path = path

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _VALUES:
            stack.append(argument)
        elif opcode in ("NEWTRUE", "NEWFALSE"):
            stack.append(opcode == "NEWTRUE")
        elif opcode in _TUPLES or opcode == "TUPLE":
            stack.append(tuple(self._pop(_TUPLES.get(opcode))))
        elif opcode in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if opcode == "EMPTY_LIST" else Call("dict"))
        elif opcode in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._pop(1 if opcode == "APPEND" else None)
            top = stack[-1]
            (top.appended if isinstance(top, Call) else self._top(list)).extend(items)
        elif opcode == "EMPTY_SET":
            stack.append(Call("builtins.set"))
        elif opcode == "FROZENSET":
            stack.append(Call("builtins.frozenset", appended=self._pop(None)))
        elif opcode in ("POP", "POP_MARK"):
            self._pop(1 if opcode == "POP" else None)
        elif opcode in ("SETITEM", "SETITEMS"):
            items = self._pop(2 if opcode == "SETITEM" else None)
            self._top(Call).items.extend(items)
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
        elif opcode in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            keywords = self._pop(1 if opcode == "NEWOBJ_EX" else 0)
            args = (*self._top(tuple), *keywords) if keywords else self._top(tuple)
            stack.pop()
            if isinstance(stack[-1], Call):  # such as a method that `getattr` would fetch
                stack[-1] = Call("operator.call", (stack[-1], args))
            else:
                stack[-1] = Call(self._top(Global).name, args)
        elif opcode == "BUILD":
            state = stack.pop()
            self._top(Call).state = state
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

    def _global(self, module: object, name: object) -> Global:
        if not (
            isinstance(module, str) and isinstance(name, str) and max(len(module), len(name)) < 256
        ):
            raise IndexError
        if module in _TORCH_TENSORS:
            refuse_torch(self._path)
        return Global(f"{_RENAMED.get(module, module)}.{name}")


# Writing


def write(arrays: Mapping[str, AnyArray], file: BinaryIO) -> None:
    """Writes protocol 2, which Python 2 reads too, or 4 if an array is too large for that."""
    large = any(array.nbytes > MAX_PROTOCOL_2_BYTES for array in arrays.values())
    file.write(pickle.PROTO + bytes([4 if large else 2]) + pickle.EMPTY_DICT)
    for key, array in arrays.items():
        file.write(_text(key) + _empty_array() + pickle.MARK + _integer(1))
        file.write(_tuple(*map(_integer, array.shape)) + _dtype(array.dtype) + pickle.NEWFALSE)
        if large:
            file.write(pickle.BINBYTES8 + struct.pack("<Q", array.nbytes))
            file.write(bytes_of(np.asarray(array)))
        else:
            file.write(_bytes(bytes_of(np.asarray(array))))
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
