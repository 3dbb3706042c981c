"""The table of rules, and the walk through a jaxpr that applies them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jaxfluid import _compat
from jaxfluid.export.onnx._graph import MISSING, Graph, Unsupported, Value, held, is_half

# `rule(graph, out, *inputs, **params)`, where `out` has the shape and dtype of the first result.
# It returns one value or a list of them, which are then cast to the types of the results.
Rule = Callable[..., Value | Sequence[Value]]
Out = jax.core.ShapedArray
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(*primitives: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def lower(g: Graph, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
    """The results of `jaxpr`, open or closed. What has no rule becomes a `MISSING` node."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, array in zip(jaxpr.constvars, consts, strict=True):
        values[var] = _constant(g, array, var.aval)

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, core.Literal)
        value = _constant(g, atom.val, atom.aval) if is_literal else values[atom]
        return value.shaped(atom.aval.shape)

    for eqn in jaxpr.eqns:
        if eqn.outvars:  # The others, such as jax.debug.print, change no result.
            with _within(g, str(eqn.source_info.name_stack)):
                results = _apply(g, eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def lower_function(g: Graph, function: Callable[..., Any], *inputs: Value) -> list[Value]:
    """For a rule that is simpler in JAX, in terms of other primitives."""
    with jax.enable_x64():
        traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))
    return lower(g, traced, inputs)


@contextlib.contextmanager
def _within(g: Graph, scopes: str) -> Iterator[None]:
    outer = g.place
    g.place += tuple(filter(None, scopes.split("/")))
    try:
        yield
    finally:
        g.place = outer


def _apply(g: Graph, eqn: Any, inputs: list[Value]) -> list[Value]:
    name, outs = eqn.primitive.name, [var.aval for var in eqn.outvars]
    dtypes = [var.aval.dtype for var in (*eqn.invars, *eqn.outvars)]
    g.has_halves |= any(map(is_half, dtypes))
    try:
        # A call is entered whatever its types, so that the error names what is inside it.
        if not any(True for _ in core.jaxprs_in_params(eqn.params)):
            for dtype in dtypes:
                _check_type(dtype)
        if name in RULES:
            results = RULES[name](g, outs[0], *inputs, **eqn.params)
        elif (jaxpr := _compat.expansion(eqn)) is not None:
            results = lower(g, jaxpr, inputs)
        else:
            raise Unsupported
    except (Unsupported, jax.errors.InconclusiveDimensionOperation) as error:
        use = str(error) if isinstance(error, Unsupported) else "of these free sizes"
        place = f" in {'/'.join(g.place)}" if g.place else ""
        line = source_info_util.summarize(eqn.source_info)
        what = f"{name} {use}".strip() + place + f", at {line}" * bool(line)
        return _missing(g, inputs, outs, what)
    results = [results] if isinstance(results, Value) else results
    return [y.cast(_type(out.dtype)) for y, out in zip(results, outs, strict=True)]


def _check_type(dtype: Any) -> None:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise Unsupported("(random numbers)")
    if not has_type(dtype):
        raise Unsupported(f"of {dtype}")


def has_type(dtype: Any) -> bool:
    """Whether a graph can hold arrays of `dtype`."""
    is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biu"
    return is_plain or is_half(dtype) or dtype in (jnp.float32, jnp.float64)


def _type(dtype: Any) -> np.dtype:
    return held(dtype) if has_type(dtype) else np.dtype(np.float32)


def _constant(g: Graph, array: Any, aval: Any) -> Value:
    if not has_type(aval.dtype):
        return _missing(g, [], [aval], f"a constant of {aval.dtype}")[0]
    return g.constant(np.asarray(array, aval.dtype)).cast(held(aval.dtype))


def _missing(g: Graph, inputs: Sequence[Value], outs: Sequence[Any], what: str) -> list[Value]:
    return g.node(MISSING, inputs, [_type(out.dtype) for out in outs], what=what)
