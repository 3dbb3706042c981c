"""An ONNX graph under construction: its values, its nodes, and the protobuf that they become."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from onnx import helper, numpy_helper

from jaxfluid.export.onnx._sizes import Size, evaluate, is_fixed

# The op of a node that stands for what cannot be converted. It matters only if an output needs it.
MISSING = "Missing"
# onnxruntime lacks many ops for these types, so they are computed in wider ones.
_WIDER: dict[np.dtype, np.dtype]
_WIDER = {np.dtype(t): np.dtype("int32") for t in ("bool", "int8", "int16", "uint8", "uint16")}
_WIDER[np.dtype("uint32")] = np.dtype("int64")
_FLOAT32_ONLY = {"Erf", "Conv", "ConvTranspose", "Tan", "Asin", "Acos", "Atan"}
_FLOAT32_ONLY |= {"Sinh", "Cosh", "Asinh", "Acosh", "Atanh"}
_SHARED_SIZE = 64  # constants up to this size are told apart by their contents


class Unsupported(Exception):
    """A rule does not cover this use of its primitive. The message says which use."""


def is_half(dtype: DTypeLike) -> bool:
    return dtype in (jnp.float16, jnp.bfloat16)


def held(dtype: DTypeLike) -> np.dtype:
    """The type in which the graph holds an array of `dtype`."""
    return np.dtype(np.float32 if is_half(dtype) else dtype)


def _binary(kind: str, *, swap: bool = False, dtype: DTypeLike | None = None) -> Any:
    def method(x: "Value", y: "Operand") -> "Value":
        return x.graph.math(kind, *((y, x) if swap else (x, y)), dtype=dtype)

    return method


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph. Its operators add nodes, and `/` rounds integers toward zero.

    Attributes:
        shape: Known for the inputs of a rule and for what the functions on shapes return. The
            result of any other op has `()` here, whatever its shape.
        known: The array, if it is a constant.
    """

    graph: "Graph"
    name: str
    dtype: np.dtype
    shape: tuple[Size, ...] = ()
    known: np.ndarray | None = None

    __add__, __radd__ = _binary("Add"), _binary("Add", swap=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swap=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swap=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swap=True)
    __lt__, __le__ = _binary("Less", dtype=bool), _binary("LessOrEqual", dtype=bool)
    __gt__, __ge__ = _binary("Greater", dtype=bool), _binary("GreaterOrEqual", dtype=bool)
    equals = _binary("Equal", dtype=bool)

    def __and__(self, other: "Value") -> "Value":
        return self.graph.op("And" if self.dtype == bool else "BitwiseAnd", self, other)

    def __or__(self, other: "Value") -> "Value":
        return self.graph.op("Or" if self.dtype == bool else "BitwiseOr", self, other)

    def __invert__(self) -> "Value":
        return self.graph.op("Not" if self.dtype == bool else "BitwiseNot", self)

    def __neg__(self) -> "Value":
        return self.graph.op("Neg", self) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.graph.math("Abs", self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def is_nan(self) -> "Value":
        return self.graph.op("IsNaN", self, dtype=bool)

    def shaped(self, shape: Sequence[Size]) -> "Value":
        """The same tensor, which the caller knows to have `shape`."""
        return dataclasses.replace(self, shape=tuple(shape))

    def cast(self, dtype: DTypeLike) -> "Value":
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self
        if self.known is not None and self.known.size == 1:
            return self.graph.constant(self.known.astype(dtype)).shaped(self.shape)
        to = helper.np_dtype_to_tensor_dtype(dtype)
        return self.graph.op("Cast", self, dtype=dtype, to=to).shaped(self.shape)


Operand = Value | float


@dataclasses.dataclass
class Node:
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


@dataclasses.dataclass
class Body:
    """The nodes of the whole graph, of a branch or of a loop, between its inputs and outputs."""

    inputs: list[Value] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)

    def prune(self) -> set[str]:
        """Drops the nodes that no output needs, and returns the names that are read."""
        needed, kept = {value.name for value in self.outputs}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.inputs, *(body.prune() for body in _bodies(node)))
        self.nodes = kept[::-1]
        return needed

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in _bodies(node):
                yield from body.walk()

    def proto(self, name: str, constants: dict[str, np.ndarray] | None = None) -> Any:
        """The `GraphProto`. Only the whole graph has `constants`, and names its free sizes."""

        def info(value: Value) -> Any:
            free = (lambda size: None) if constants is None else str
            shape = [int(size) if is_fixed(size) else free(size) for size in value.shape]
            dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
            return helper.make_tensor_value_info(value.name, dtype, shape)

        nodes = []
        for node in self.nodes:
            attributes = {
                key: value.proto(key) if isinstance(value, Body) else value
                for key, value in node.attributes.items()
            }
            nodes.append(
                helper.make_node(node.kind, node.inputs, node.outputs, node.name, **attributes)
            )
        arrays = [numpy_helper.from_array(array, key) for key, array in (constants or {}).items()]
        inputs, outputs = list(map(info, self.inputs)), list(map(info, self.outputs))
        return helper.make_graph(nodes, name, inputs, outputs, arrays)


def _bodies(node: Node) -> list[Body]:
    return [value for value in node.attributes.values() if isinstance(value, Body)]


class Graph:
    """Adds nodes to the current body. Equal nodes are made once.

    Attributes:
        variables: The int64 scalar of each variable in the symbolic sizes.
        place: The layers or the op being converted, from the outermost. It names the nodes.
        has_halves: Whether the program computes in 16-bit floats, which the graph does in 32.
    """

    def __init__(self, reserved: Sequence[str]) -> None:
        self.body = Body()
        self.constants: dict[str, np.ndarray] = {}
        self.variables: dict[str, Value] = {}
        self.place: tuple[str, ...] = ()
        self.has_halves = False
        self._names = set(reserved)
        self._shared: dict[object, Value] = {}
        self._made: collections.ChainMap[object, Value] = collections.ChainMap()

    def fresh(self, name: str) -> str:
        """`name`, or one like it that is not in use."""
        while name in self._names:
            name = f"{name}_{len(self._names)}"
        self._names.add(name)
        return name

    def constant(self, array: Any, name: str = "constant") -> Value:
        array = np.asarray(array)
        is_shared = array.size <= _SHARED_SIZE and name == "constant"
        key = (array.dtype, array.shape, array.tobytes()) if is_shared else id(array)
        if key not in self._shared:
            self.constants[name := self.fresh(name)] = array
            self._shared[key] = Value(self, name, array.dtype, array.shape, array)
        return self._shared[key]

    def node(
        self,
        kind: str,
        inputs: Sequence[Value | None],
        dtypes: Sequence[DTypeLike],
        label: str | None = None,
        **attributes: Any,
    ) -> list[Value]:
        """The results of a new node, one for each of `dtypes`. None leaves an input out."""
        outputs = [Value(self, self.fresh(kind.lower()), np.dtype(dtype)) for dtype in dtypes]
        name = self.fresh(label or "/".join([*self.place, kind]))
        reads = ["" if value is None else value.name for value in inputs]
        self.body.nodes.append(Node(kind, name, reads, [y.name for y in outputs], attributes))
        return outputs

    def op(
        self, kind: str, *inputs: Value, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Value:
        """The one result of an op, which by default has the type of its first input."""
        if kind in _FLOAT32_ONLY and inputs[0].dtype != np.float32:
            raise Unsupported(f"of {inputs[0].dtype}")
        key = kind, tuple(value.name for value in inputs), repr(attributes)
        if key not in self._made:
            dtype = inputs[0].dtype if dtype is None else dtype
            (self._made[key],) = self.node(kind, inputs, [dtype], **attributes)
        return self._made[key]

    def math(
        self,
        kind: str,
        *operands: Operand,
        then: Sequence[Value] = (),
        dtype: DTypeLike | None = None,
        **attributes: Any,
    ) -> Value:
        """`op`, for `operands` of any one type, or numbers. The inputs in `then` follow them."""
        own, wide = self.widened(*operands)
        y = self.op(kind, *wide, *then, dtype=dtype, **attributes)
        return y.cast(own) if dtype is None else y

    def widened(self, *operands: Operand) -> tuple[np.dtype, list[Value]]:
        """The type of `operands`, and each in a type that onnxruntime computes with."""
        own = next(x.dtype for x in operands if isinstance(x, Value))
        values = (x if isinstance(x, Value) else self.constant(np.array(x, own)) for x in operands)
        return own, [value.cast(_WIDER.get(own, own)) for value in values]

    def where(self, condition: Value, yes: Operand, no: Operand) -> Value:
        own, sides = self.widened(yes, no)
        if own == np.uint64:
            sides = [side.cast(np.int64) for side in sides]
        return self.op("Where", condition, *sides, dtype=sides[0].dtype).cast(own)

    def maximum(self, x: Operand, y: Operand) -> Value:
        return self._extreme("Max", x, y)

    def minimum(self, x: Operand, y: Operand) -> Value:
        return self._extreme("Min", x, y)

    def _extreme(self, kind: str, x: Operand, y: Operand) -> Value:
        own, (a, b) = self.widened(x, y)
        if a.known is not None and b.known is not None and a.known.size == b.known.size == 1:
            pick = np.maximum if kind == "Max" else np.minimum
            return self.constant(pick(a.known, b.known)).cast(own)
        if a.dtype == np.int64:  # Some builds of onnxruntime compare only 32 bits in Max and Min.
            return self.where(a > b if kind == "Max" else a < b, a, b).cast(own)
        return self.op(kind, a, b).cast(own)

    def size(self, size: Size | Value) -> Value:
        """An int64 scalar."""
        if isinstance(size, Value):
            return size.cast(np.int64)
        if is_fixed(size):
            return self.constant(np.int64(size))
        if (text := str(size)) not in self._made:
            self._made[text] = evaluate(text, self.variables, self.size_calls)
        return self._made[text]

    @property
    def size_calls(self) -> dict[str, Any]:
        """The functions that a symbolic size may hold."""
        extremes = {"max": self.maximum, "min": self.minimum}
        return {"floordiv": self._floordiv, "mod": self._mod, **extremes}

    def _mod(self, x: Any, y: Any) -> Value:
        return self.math("Mod", x, y)  # with the sign of y, as in Python

    def _floordiv(self, x: Any, y: Any) -> Value:
        return (x - self._mod(x, y)) / y

    def vector(self, sizes: Sequence[Size | Value]) -> Value:
        """An int64 vector, such as a shape."""
        if all(map(is_fixed, sizes)):
            return self.constant(np.array(sizes, np.int64))
        parts = [
            self.vector([n])
            if is_fixed(n)
            else self.op("Unsqueeze", self.size(n), self.vector([0]))
            for n in sizes
        ]
        return self.op("Concat", *parts, axis=0)

    @contextlib.contextmanager
    def inner(self, inputs: Sequence[Value | jax.ShapeDtypeStruct] = ()) -> Iterator[Body]:
        """Has nodes go to a new body with inputs like `inputs`. The block sets its outputs."""
        outer = self.body, self._made
        body = Body([Value(self, self.fresh("carried"), x.dtype, x.shape) for x in inputs])
        self.body, self._made = body, self._made.new_child()
        try:
            yield body
            # Each output must come from a node of its own in this body.
            body.outputs = [
                self.node("Identity", [y], [y.dtype])[0].shaped(y.shape) for y in body.outputs
            ]
        finally:
            self.body, self._made = outer
