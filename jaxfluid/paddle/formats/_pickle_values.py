"""From what a pickle asks for to arrays, dicts and inert records. Nothing that it names is run."""

import dataclasses
import functools
import math
import re
from collections import OrderedDict
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxfluid._files import Deferred
from jaxfluid._pytrees import PyTree
from jaxfluid.paddle.formats._arrays import is_shape

MAX_DEPTH = 64
INERT = "__pickled__"  # In the dict that stands for an object, the key of its class's name.
NAME_TABLE, SPLIT_TABLE = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
_DECAY_MODULE = "paddle.fluid.dygraph.learning_rate_scheduler."
_DECAYS = (
    *("PiecewiseDecay", "NaturalExpDecay", "ExponentialDecay", "InverseTimeDecay"),
    *("PolynomialDecay", "CosineDecay", "NoamDecay", "LinearLrWarmup"),
)
_ARRAY, _SCALAR = "numpy.core.multiarray._reconstruct", "numpy.core.multiarray.scalar"
_FROM_BUFFER = "numpy.core.numeric._frombuffer"
_OF_PADDLE = {_ARRAY, _SCALAR, _FROM_BUFFER, "builtins.eval", "_codecs.encode"}
_NUMBERS = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_TEXT = re.compile(r"[SU][1-9][0-9]{0,5}")
_NO_TENSOR = re.compile(r"[OMmSU][0-9]+")  # objects, times and text
_MOST_BYTES_OF_AN_EXTRA = 64
# Values that one pickle shares between places are made again for each. Beyond this many more values
# and bytes than the file has, it would take time out of all proportion to its size.
_SPARE_VALUES, _MOST_COPIES = 100_000, 16


@dataclasses.dataclass(frozen=True)
class PickledDecay:
    """One of Fluid's decay objects: its class's name and its attributes."""

    kind: str
    attributes: dict[str, PyTree]


@dataclasses.dataclass(frozen=True)
class Global:
    """A class or function that a pickle names."""

    name: str


@dataclasses.dataclass(eq=False)
class Call:
    """A call that a pickle asks for, with the state and items that it then sets; or a dict."""

    name: str
    args: tuple[object, ...] = ()
    state: object = None
    items: list[object] = dataclasses.field(default_factory=list)  # key, value, key, value, ...
    appended: list[object] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Unread:
    """A long string or bytes that was left in the file, since it is likely an array's data."""

    length: int
    read: Callable[[], str | bytes]

    @functools.cached_property
    def value(self) -> str | bytes:
        return self.read()


class Builder:
    """Builds one pickle's value. Raises ValueError.

    Attributes:
        names: Paddle's automatic name for each top-level key that has one.
        arrays: How many arrays of numbers lie outside the inert records.
        unknown: In words, what became an inert record.
        suspects: The outermost classes among those whose objects hold arrays or raw data.
    """

    def __init__(self, file_size: int, *, decays: bool = False, deferred: bool = False) -> None:
        self.names: dict[str, str] = {}
        self.arrays = 0
        self.unknown: list[str] = []
        self.suspects: list[str] = []
        self._decays = {_DECAY_MODULE + name for name in _DECAYS if decays}
        self._deferred = deferred
        self._around: list[Call] = []
        self._values_left = file_size + _SPARE_VALUES
        self._bytes_left = _MOST_COPIES * file_size

    def build(self, node: object, depth: int) -> PyTree:
        self._values_left -= 1
        if depth > MAX_DEPTH or self._values_left < 0:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep, or repeats itself endlessly")
        if isinstance(node, list | tuple):
            return type(node)(self.build(item, depth + 1) for item in node)
        if isinstance(node, Global):
            return self._inert(Call(node.name), depth)
        value = self._call(node, depth) if isinstance(node, Call) else _read(node)
        if isinstance(value, bytes | bytearray) and len(value) > _MOST_BYTES_OF_AN_EXTRA:
            self._suspect()
        return value

    def _call(self, call: Call, depth: int) -> PyTree:
        if call.appended and call.name in ("dict", "collections.OrderedDict", *_OF_PADDLE):
            raise ValueError("it is damaged")
        match call.name, call.args, call.state:
            case (("dict" | "collections.OrderedDict"), ((),) | ([],) | (), _):
                return self._dict(call, depth)
            # Python 2 passes the items as an argument.
            case "collections.OrderedDict", (list(pairs),), _ if all(map(_is_pair, pairs)):
                self._values_left -= len(pairs)
                return self._dict(Call(call.name, items=[x for pair in pairs for x in pair]), depth)
            case name, _, (_, shape, dtype, bool(fortran), data) if name == _ARRAY:
                return self._array(call, depth, dtype, shape, data, fortran)
            case name, (data, dtype, shape, "C" | "F" as order), _ if name == _FROM_BUFFER:
                return self._array(call, depth, dtype, shape, data, order == "F")
            case name, (dtype, data), _ if name == _SCALAR:
                if (found := _dtype(dtype)) is None:
                    return self._inert(call, depth)
                return np.asarray(self._data(found, (), data, False))[()]
            case "builtins.tuple", ((str(), tensor),), _:  # a tensor with its automatic name
                return self.build(tensor, depth + 1)
            case "builtins.eval", ("data", Call(items=["data", tensor])), _:  # a raw DenseTensor
                return self.build(tensor, depth + 1)
            case ("_codecs.encode", _, _) | ("builtins.bytes", (), _):
                return _latin1(self._bytes(call))
            case name, (), Call() as state if name in self._decays:
                if isinstance(attributes := self.build(state, depth + 1), dict):
                    return PickledDecay(name.removeprefix(_DECAY_MODULE), attributes)
            case "numpy.dtype", (code, *_), _ if not _NO_TENSOR.fullmatch(_code(code)):
                self._suspect()  # as in another library's array
        if call.name in _OF_PADDLE:
            raise ValueError(f"it uses {call.name} in a way that Paddle does not")
        return self._inert(call, depth)

    def _inert(self, call: Call, depth: int, what: str | None = None) -> dict[str, PyTree]:
        """A plain dict with all that the pickle says of an object."""
        self.unknown.append(what or f"refers to {call.name!r}")
        record: dict[str, PyTree] = {INERT: call.name}
        if call in self._around:  # An object's parts may point back to it.
            return record
        self._around.append(call)
        if call.args:
            record["args"] = self.build(call.args, depth + 1)
        if call.state is not None:
            record["state"] = self.build(call.state, depth + 1)
        if items := [*zip(call.items[::2], call.items[1::2], strict=True), *call.appended]:
            record["items"] = self.build(items, depth + 1)
        self._around.pop()
        return record

    def _suspect(self) -> None:
        self.suspects += [call.name for call in self._around[:1]]

    def _dict(self, call: Call, depth: int) -> dict[object, PyTree] | dict[str, PyTree]:
        keys = [_read(key) for key in call.items[::2]]
        if any(isinstance(key, list) or _is_call(key, _ARRAY, "dict") for key in keys):
            raise ValueError("it is damaged")  # These cannot be hashed.
        if not all(map(_is_key, keys)):
            return self._inert(call, depth, "has a dict key that is not a string or a number")
        result: dict[object, PyTree] = {} if call.name == "dict" else OrderedDict()
        for key, node in zip(keys, call.items[1::2], strict=True):
            result[key] = self.build(node, depth + 1)
            match node:
                case Call("builtins.tuple", ((str(name), _),)) if depth == 0:
                    self.names[key] = name  # type: ignore[index]
        table = result.pop(NAME_TABLE, None)
        if depth == 0 and isinstance(table, dict):
            self.names |= {key: name for key, name in table.items() if isinstance(name, str)}
        _join_slices(result, result.pop(SPLIT_TABLE, {}))
        return result

    def _array(
        self, call: Call, depth: int, kind: object, shape: object, data: object, fortran: bool
    ) -> PyTree:
        if (dtype := _dtype(kind)) is None:
            return self._inert(call, depth, "holds an array that is not of numbers")
        array = self._data(dtype, shape, data, fortran)
        if dtype.kind in "SU":
            return array.read()
        self.arrays += not self._around
        self._suspect()
        return array if self._deferred else array.read()

    def _data(self, dtype: np.dtype, shape: object, data: object, fortran: bool) -> Deferred:
        raw = self._bytes(data)
        if not is_shape(shape) or math.prod(shape) * dtype.itemsize != _length(raw):
            raise ValueError(f"an array's shape does not fit its {_length(raw)} bytes")
        native = dtype.newbyteorder("=")
        # Paddle has no uint16, and pickles bfloat16 as that.
        meant = np.dtype(jnp.bfloat16) if native == np.uint16 else native

        def read() -> np.ndarray:
            array = np.frombuffer(_latin1(raw), dtype).reshape(shape, order="F" if fortran else "C")
            array = array.astype(native, order="C")
            if dtype.kind == "U" and (array.reshape(-1).view(np.uint32) > 0x10FFFF).any():
                raise ValueError("an array of strings is not Unicode")
            return array.view(meant)

        return Deferred(shape, meant, read)

    def _bytes(self, node: object) -> "Raw":
        match node:
            case Call("builtins.bytes", ()):
                return b""
            case Call("_codecs.encode", (str() | Unread() as data, "latin1")) | (
                str() | bytes() | bytearray() | Unread() as data
            ):
                self._bytes_left -= _length(data)
                if self._bytes_left < 0:
                    raise ValueError(f"it repeats its data more than {_MOST_COPIES} times")
                # Encoded now, so that a later read cannot fail on a character.
                return data if isinstance(data, Unread) else _latin1(data)
        raise ValueError("an array's data is not bytes")


Raw = str | bytes | bytearray | Unread


def _length(data: Raw) -> int:
    return data.length if isinstance(data, Unread) else len(data)


def _latin1(data: Raw) -> bytes | bytearray:
    data = data.read() if isinstance(data, Unread) else data
    return data.encode("latin1") if isinstance(data, str) else data


def _read(node: object) -> object:
    return node.value if isinstance(node, Unread) else node


def _code(node: object) -> str:
    return node if isinstance(node, str) else ""


def _dtype(node: object) -> np.dtype | None:
    """The dtype of numbers or text, or None for one that is known to hold other things."""
    match node:
        case Call("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as order, *_)):
            if _NUMBERS.fullmatch(code) or _TEXT.fullmatch(code):
                return np.dtype(order + code)
            if _NO_TENSOR.fullmatch(code) or code.startswith("V"):
                return None
    raise ValueError("it holds an array that is not of numbers that Paddle has")


def _is_call(node: object, *names: str) -> bool:
    return isinstance(node, Call) and node.name in names


def _is_key(key: object) -> bool:
    # Large integers can be made to collide in a dict.
    return isinstance(key, str | bytes | None) or (
        isinstance(key, int | float) and abs(key) < 2**64
    )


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
            if any(len(piece.shape) != 1 for piece in slices):
                raise ValueError
            if sum(map(len, slices)) != math.prod(shape):
                raise ValueError
            join = functools.partial(_concatenated, slices, tuple(shape))
            deferred = isinstance(slices[0], Deferred)
            state[key] = Deferred(tuple(shape), slices[0].dtype, join) if deferred else join()
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError("the slices of a split array are missing or do not fit") from None


def _concatenated(slices: list[PyTree], shape: tuple[int, ...]) -> np.ndarray:
    return np.concatenate([np.asarray(piece) for piece in slices]).reshape(shape)
