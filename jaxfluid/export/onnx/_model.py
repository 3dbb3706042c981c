"""A whole ONNX model: its inputs and their free sizes, its weights, its checks and its outputs."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from onnx import helper

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, CaptureError
from jaxfluid.export._export import Arguments, checked_program
from jaxfluid.export._layers import ExportedLayer
from jaxfluid.export.onnx._graph import MISSING, Graph, Node, Value, held
from jaxfluid.export.onnx._lower import has_type, lower
from jaxfluid.export.onnx._sizes import evaluate, is_fixed, variables_in
from jaxfluid.export.onnx._trace import Traced, trace
from jaxfluid.export.onnx._verify import REFUSAL, open_session, verify
from jaxfluid.jit import signature_of

_OPSET, _IR_VERSION = 18, 8
_MOST_BYTES = 2**31 - 2**25  # protobuf's limit, less room for the nodes
_MOST_LISTED = 10
_Check = tuple[Value, str]  # a scalar that says whether it failed, and the message


def to_onnx(
    program: object,
    params: Mapping[str, PyTree],
    buffers: Mapping[str, PyTree],
    input_spec: Sequence[PyTree] | None,
    fetch_names: Sequence[str] | None = None,
    check: bool = True,
) -> bytes:
    """The eval mode of `program` with these weights, as the bytes of an ONNX file."""
    program = checked_program(program, params, buffers).eval()
    if isinstance(program.model, ExportedLayer):
        raise ArgumentError(
            "A loaded export is compiled StableHLO, which cannot become ONNX. Pass the model that "
            "it was exported from, with these params and buffers."
        )
    if (signature := signature_of(program)) is not None:
        input_spec = signature.input_spec if input_spec is None else input_spec
        fetch_names = signature.fetch_names if fetch_names is None else fetch_names
    arguments = Arguments(program, params, buffers, input_spec)
    traced, weights = trace(program, arguments, fetch_names), [*params.items(), *buffers.items()]
    g = _build(traced, weights)
    data = _serialize(g)
    session = open_session(data)
    if check:
        verify(session, program, arguments, [array for _, array in weights], traced, g.has_halves)
    return data


def _build(traced: Traced, weights: Sequence[tuple[str, PyTree]]) -> Graph:
    g = Graph([*traced.feeds, *traced.fetches])
    for name, dtype in [*((n, x.dtype) for n, x in traced.feeds.items()), *traced.fetches.items()]:
        if not has_type(dtype) or dtype == jax.dtypes.bfloat16:
            raise ArgumentError(
                f"{name!r} is {dtype}, which onnxruntime does not exchange. Use float32 there, and "
                "convert it inside the program."
            )
    g.body.inputs = [Value(g, name, x.dtype, x.shape) for name, x in traced.feeds.items()]
    size_zeros = [_asserted(g, *check) for check in _bind_sizes(g)]
    checks = list(_range_checks(g))
    stored = [g.constant(array, name) for name, array in weights]
    inputs = [
        x.cast(held(aval.dtype))
        for x, aval in zip([*stored, *g.body.inputs], traced.jaxpr.in_avals, strict=True)
    ]
    for i, x in enumerate(inputs):  # so that wrong sizes fail by name, before anything else does
        if not all(map(is_fixed, x.shape)):
            inputs[i] = functools.reduce(operator.add, (z.cast(x.dtype) for z in size_zeros), x)
    results = lower(g, traced.jaxpr, inputs)
    if traced.sites:
        code = results.pop()
        for number, site in enumerate(traced.sites, 1):
            checks.append((code.equals(number), site.message.replace("{}", "?")))
    zeros = size_zeros + [_asserted(g, *check) for check in checks]
    for y, (name, dtype) in zip(results, traced.fetches.items(), strict=True):
        last = y.cast(dtype)
        if zeros:  # A runtime may skip what no output needs.
            shape = functools.reduce(operator.add, zeros, g.op("Shape", last, dtype=np.int64))
            last = g.op("Reshape", last, shape, allowzero=1)
        g.body.nodes.append(Node("Identity", g.fresh(f"fetch {name}"), [last.name], [name], {}))
        g.body.outputs.append(Value(g, name, dtype, y.shape))
    return g


def _asserted(g: Graph, failed: Value, message: str) -> Value:
    """A zero of shape `[1]`, from a node that is named `message` and cannot run if `failed`.

    ONNX has no assertion, but no runtime can reshape one element into two.
    """
    # Not a Concat, which onnxruntime would replace by -1. And should an optimiser drop this node,
    # the 1 that passes through still spoils the shape of each output.
    flag = failed.cast(np.int64) + g.vector([0])
    return g.node("Reshape", [flag, flag + 1], [np.int64], f"{REFUSAL} {message}")[0]


def _bind_sizes(g: Graph) -> Iterator[_Check]:
    """Finds the variables of the free sizes from the inputs, and checks the sizes that follow."""
    free = [(x, a, n) for x in g.body.inputs for a, n in enumerate(x.shape) if not is_fixed(n)]
    for x, axis, size in sorted(free, key=lambda item: len(variables_in(item[2]))):
        actual = g.op("Gather", g.op("Shape", x, dtype=np.int64), g.size(axis))
        message = f"Axis {axis} of the input {x.name} must have the size {size}."
        unknown = [name for name in variables_in(size) if name not in g.variables]
        if unknown == [str(size)]:
            g.variables[str(size)] = actual
            continue
        if unknown:
            name, ones = unknown[0], dict.fromkeys(variables_in(size), 1)
            at = [evaluate(size, ones | {name: n}) for n in range(3)]
            if len(unknown) > 1 or not 0 != at[1] - at[0] == at[2] - at[1]:
                raise ArgumentError(
                    f"The size {size} of the input {x.name!r} does not tell what {name} is. Write "
                    "it like 'n' or '2*n + 1'."
                )
            g.variables[name] = g.size(0)
            rest = evaluate(size, g.variables, g.size_calls)
            g.variables[name] = (actual - rest) / (at[1] - at[0])
            yield g.variables[name] < 1, message
        yield ~actual.equals(g.size(size)), message


def _range_checks(g: Graph) -> Iterator[_Check]:
    """For the 64-bit integers that the program takes in 32 bits."""
    for x in g.body.inputs:
        if x.dtype.kind in "iu" and (narrow := jax.dtypes.canonicalize_dtype(x.dtype)) != x.dtype:
            outside = (x < np.iinfo(narrow).min) | (x > np.iinfo(narrow).max)
            count = g.op("ReduceSum", outside.cast(np.int64), keepdims=0)
            yield count > 0, f"The input {x.name} holds a value that does not fit in {narrow}."


def _serialize(g: Graph) -> bytes:
    needed = g.body.prune()
    missing = [node.attributes["what"] for node in g.body.walk() if node.kind == MISSING]
    if missing := list(dict.fromkeys(missing)):
        lines = missing[:_MOST_LISTED]
        lines += [f"and {len(missing) - len(lines)} more"] * (len(missing) > len(lines))
        listed = "".join(f"\n  {line}" for line in lines)
        raise CaptureError(
            f"These parts of the program cannot be converted to ONNX:{listed}\nCompute them "
            "outside the model, or export it as StableHLO, to a path without .onnx."
        )
    constants = {name: array for name, array in g.constants.items() if name in needed}
    if (size := sum(array.nbytes for array in constants.values())) > _MOST_BYTES:
        raise ArgumentError(
            f"The weights take {size / 2**30:.2f} GiB, and an ONNX file holds under 2 GiB. "
            "Store them in 16 bits, convert the model in parts, or export it as StableHLO."
        )
    model = helper.make_model(
        g.body.proto("program", constants),
        producer_name="jaxfluid",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return model.SerializeToString()
