"""Calling an op's entry, on the host where it can be and otherwise in the trace."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.paddle.program import _structure
from jaxfluid.paddle.program._bind import Call
from jaxfluid.paddle.program._table import OpContext
from jaxfluid.paddle.program._values import host_sizes, is_host, is_symbolic, on_device


def evaluate(call: Call, values: Mapping[str, Any], context: OpContext, on_host: bool) -> list[Any]:
    """The result for each of the entry's outputs. `on_host` asks for host values from any entry."""
    entry = call.entry
    # A branch that was not taken leaves its results unset.
    tensors = {
        name: values[source] if isinstance(source, str) else [values.get(s) for s in source]
        for name, source in call.tensors.items()
    }
    keywords = dict(call.attributes)
    for name, sources in call.keywords.items():
        keywords[name] = _keyword(call, name, [values[source] for source in sources])
    if "ctx" in entry.parameters:
        keywords["ctx"] = context
    if entry.function.__module__ == _structure.__name__:
        return _results(call, tensors | keywords)
    arrays = jax.tree.leaves(tensors)
    numbers = jax.tree.leaves([keywords[name] for name in call.keywords])
    symbolic = any(map(is_symbolic, arrays)) or any(map(jax.export.is_symbolic_dim, numbers))
    known = all(map(is_host, arrays)) and not any(isinstance(n, jax.Array) for n in numbers)
    at_once = on_host and known and not symbolic
    with jax.ensure_compile_time_eval() if at_once else contextlib.nullcontext():
        results = None
        if known and "xp" in entry.parameters:
            results = _on_host(call, tensors | keywords, symbolic)
        if results is None:
            results = _in_trace(call, tensors, keywords)
    return jax.tree.map(np.asarray, results) if at_once else results


def _on_host(call: Call, arguments: dict[str, Any], symbolic: bool) -> list[Any] | None:
    """None if NumPy cannot do this with symbolic sizes."""
    try:
        with np.errstate(all="ignore"):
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


def _in_trace(call: Call, tensors: dict[str, Any], keywords: dict[str, Any]) -> list[Any]:
    what = f"A constant input of {call.op.type}"
    arguments = {name: on_device(value, what) for name, value in tensors.items()}
    for name, value in keywords.items():
        is_dtype = isinstance(value, np.dtype)
        arguments[name] = jax.dtypes.canonicalize_dtype(value) if is_dtype else value
    return _results(call, arguments | ({"xp": jnp} if "xp" in call.entry.parameters else {}))


def _results(call: Call, arguments: dict[str, Any]) -> list[Any]:
    result = call.entry.function(**arguments)
    return list(result) if len(call.entry.outputs) > 1 else [result]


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
