"""Calling the entry of one op: on the host where it can be, or in the trace, in 32 or 64 bits."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import functional
from jaxfluid.paddle import _wide
from jaxfluid.paddle._graph import Declared
from jaxfluid.paddle._values import host_sizes, is_host, is_symbolic, on_device
from jaxfluid.paddle.ops import OpContext
from jaxfluid.paddle.program._bind import Call

# The parameters through which an op that selects gets its positions.
_POSITIONS = ("ids", "index", "indices")


def evaluate(
    call: Call,
    values: Mapping[str, Any],
    variables: Mapping[str, Declared],
    context: OpContext,
    on_host: bool,
) -> list[Any]:
    """The result for each of the entry's outputs. `on_host` asks for host values from any entry."""
    entry = call.entry
    # A branch that was not taken leaves its results unset.
    tensors = {
        name: values[source] if isinstance(source, str) else [values.get(s) for s in source]
        for name, source in call.tensors.items()
    }
    given = {name: [values[source] for source in group] for name, group in call.keywords.items()}
    given = jax.tree.map(_known, given, is_leaf=_wide.is_wide)
    keywords = read_keywords(call, _wide.narrow(given), context)
    if entry.is_structural:
        return _results(call, tensors | keywords)
    arrays = _leaves(tensors)
    numbers = jax.tree.leaves([keywords[name] for name in call.keywords])
    symbolic = any(map(is_symbolic, arrays)) or any(map(jax.export.is_symbolic_dim, numbers))
    known = all(map(is_host, arrays)) and not any(isinstance(n, jax.Array) for n in numbers)
    at_once = on_host and known and not symbolic
    with jax.ensure_compile_time_eval() if at_once else contextlib.nullcontext():
        results = None
        if known and "xp" in entry.parameters:
            results = _on_host(call, tensors | keywords, symbolic)
        if results is None and _takes_64_bits(call, tensors, given, variables):
            results = _in_64_bits(call, tensors, given, variables, context)
        if results is None:
            results = in_trace(call, _wide.narrow(tensors), keywords)
    return jax.tree.map(_to_host, results, is_leaf=_wide.is_wide) if at_once else results


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_wide.is_wide)


def _known(value: Any) -> Any:
    """`value` on the host unless it is traced, so that eager calls lose no digit of a keyword."""
    is_known = _wide.is_wide(value) and not isinstance(value.narrow, jax.core.Tracer)
    return _to_host(value) if is_known else value


def _to_host(value: Any) -> Any:
    array = value.exact if _wide.is_wide(value) else value
    return value if isinstance(array, jax.core.Tracer) else np.asarray(array)  # as a draw is


def _result_dtypes(call: Call, variables: Mapping[str, Declared]) -> list[np.dtype | None]:
    """For each of the entry's results; None if it is not declared, as for a list in PIR."""
    firsts = (call.op.outputs.get(slot or "", [""])[0] for slot in call.entry.outputs)
    return [variables.get(name, Declared()).dtype for name in firsts]


def _takes_64_bits(
    call: Call, tensors: dict[str, Any], given: dict[str, Any], variables: Mapping[str, Declared]
) -> bool:
    """Whether the op's results could be wrong in 32 bits."""
    if call.entry.selects:
        data = [value for name, value in tensors.items() if name not in _POSITIONS]
        return any(map(_wide.needs_64_bits, _leaves(data)))
    if any(map(_wide.needs_64_bits, _leaves(tensors))) or any(map(_wide.is_wide, _leaves(given))):
        return True
    dtypes = _result_dtypes(call, variables)
    if call.op.type == "cast" and dtypes == [np.int64] and tensors["x"].dtype.kind in "bi":
        return False  # as ids and masks often are
    return any(map(_wide.is_narrowed, [*dtypes, call.attributes.get("dtype")]))


def _in_64_bits(
    call: Call,
    tensors: dict[str, Any],
    given: dict[str, Any],
    variables: Mapping[str, Declared],
    context: OpContext,
) -> list[Any]:
    dtypes, rough, keys = _result_dtypes(call, variables), None, list[jax.Array]()

    def next_key() -> jax.Array:
        keys.append(context.next_key())
        return keys[-1]

    def as_declared(name: str, value: Any) -> Any:
        source = call.tensors[name]
        dtype = variables.get(source if isinstance(source, str) else source[0], Declared()).dtype
        dtype = dtypes[0] if dtype is None else dtype
        return jax.tree.map(lambda x: _resized(x, dtype), on_device(value))

    def run(tensors: dict[str, Any], given: dict[str, Any]) -> list[Any]:
        arrays = {name: as_declared(name, value) for name, value in tensors.items()}
        results = in_trace(call, arrays, read_keywords(call, given, context))
        return [
            _resized(y, dtype) if _is_float(y) else y
            for y, dtype in zip(results, dtypes, strict=True)
        ]

    floats = any(map(_is_float, jax.tree.leaves([tensors, given])))
    if floats and any(dtype is None or dtype.kind not in "biu" for dtype in dtypes):
        drawing = dataclasses.replace(context, next_key=next_key)
        keywords = read_keywords(call, _wide.narrow(given), drawing)
        rough = in_trace(call, _wide.narrow(tensors), keywords)
        if keys:  # the same keys would draw other numbers in 64 bits
            return rough
    sizes = jax.tree.map(lambda x: on_device(x) if is_symbolic(x) else x, tensors)
    results = _wide.exactly(run, sizes, given)
    if rough is None:
        return results
    return jax.tree.map(_wide.with_gradient, results, rough, is_leaf=_wide.is_wide)


def _is_float(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact)


def _resized(x: jax.Array, dtype: np.dtype | None) -> jax.Array:
    """`x` as `dtype`, if that is the same kind of number."""
    return x.astype(dtype) if dtype is not None and dtype.kind == x.dtype.kind else x


def _on_host(call: Call, arguments: dict[str, Any], symbolic: bool) -> list[Any] | None:
    """None if NumPy cannot do this with symbolic sizes."""
    try:
        with np.errstate(all="ignore"), functional.on_host():
            return jax.tree.map(_as_array, _results(call, arguments | {"xp": np}))
    except Exception:  # symbols refuse what they cannot do with many kinds of error
        if not symbolic:
            raise
        return None


def _as_array(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    if jax.export.is_symbolic_dim(value):  # NumPy unwraps a result of rank 0
        return host_sizes(value)
    array = np.asarray(value)
    if not is_symbolic(array):
        return array
    if not all(
        isinstance(n, int | np.integer) or jax.export.is_symbolic_dim(n) for n in array.flat
    ):
        raise TypeError("The result is not a size.")
    return host_sizes(list(array.flat)).reshape(array.shape)


def in_trace(call: Call, tensors: dict[str, Any], keywords: dict[str, Any]) -> list[Any]:
    what = f"A constant input of {call.op.type}"
    arguments = {name: on_device(value, what) for name, value in tensors.items()}
    for name, value in keywords.items():
        is_dtype = isinstance(value, np.dtype)
        arguments[name] = jax.dtypes.canonicalize_dtype(value) if is_dtype else value
    return _results(call, arguments | ({"xp": jnp} if "xp" in call.entry.parameters else {}))


def _results(call: Call, arguments: dict[str, Any]) -> list[Any]:
    result = call.entry.function(**arguments)
    return list(result) if len(call.entry.outputs) > 1 else [result]


def read_keywords(call: Call, given: dict[str, list[Any]], context: OpContext) -> dict[str, Any]:
    numbers = {name: _keyword(call, name, tensors) for name, tensors in given.items()}
    return {**call.attributes, **numbers} | (
        {"ctx": context} if "ctx" in call.entry.parameters else {}
    )


def _keyword(call: Call, name: str, tensors: list[Any]) -> Any:
    """The number, or the flat list of numbers, in `tensors`."""
    items: list[Any] = []
    for tensor in jax.tree.leaves(tensors):
        if not isinstance(tensor, jax.core.Tracer):
            items += np.ravel(tensor).tolist()
        elif name in call.entry.traced:
            items += list(tensor.reshape(-1))
        else:
            raise ValueError(f"its {name} must be known while the program is traced, and is not")
    if name in call.entry.scalars and len(items) != 1:
        raise ValueError(f"its {name} has {len(items)} values, not one")
    value = items[0] if name in call.entry.scalars else items
    if name in call.entry.only and value not in list(call.entry.only[name]):
        raise ValueError(f"{name}={value} is not supported")
    return value
