"""Rules for calls, branches and loops, and for the primitives that only mark a value."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxfluid import _compat
from jaxfluid.export.onnx._graph import Graph, Unsupported, Value
from jaxfluid.export.onnx._lower import Out, lower, rule
from jaxfluid.export.onnx._reductions import reduce
from jaxfluid.export.onnx._shapes import flip, spread
from jaxfluid.export.onnx._sizes import is_fixed

# The first two inputs of a loop's body: the number of the step, and whether to go on.
_COUNTERS = jax.ShapeDtypeStruct((), np.int64), jax.ShapeDtypeStruct((), bool)


@rule("copy", "name", "stage", "stop_gradient", "optimization_barrier", "unbounded_loop")
@rule("device_put", "sharding_constraint", "layout_constraint", "reshard")
def _identity(g: Graph, out: Out, *xs: Value, **_: Any) -> Sequence[Value]:
    return xs


@rule("jit", "closed_call", "eval_jaxpr", "remat2", "composite", "with_64_bits")
@rule("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
def _call(g: Graph, out: Out, *xs: Value, **params: Any) -> list[Value]:
    key = next(key for key in ("jaxpr", "call_jaxpr", "call", "body") if key in params)
    return lower(g, params[key], xs)


@rule("loaded_program")
def _loaded_program(g: Graph, out: Out, *xs: Value, **_: Any) -> Value:
    raise Unsupported("(an export, which is compiled StableHLO: use the model's source)")


@rule("platform_index")
def _platform_index(g: Graph, out: Out, *, platforms: Sequence[Any]) -> Value:
    """The default branch has the plain form, which the others tune for one backend of XLA's."""
    plain = [i for i, names in enumerate(platforms) if names is None]
    plain += [i for i, names in enumerate(platforms) if names and "cpu" in names]
    if not plain:
        raise Unsupported("with no branch for a CPU")
    return g.constant(np.int32(plain[0]))


@rule("cond")
def _cond(
    g: Graph, out: Out, index: Value, *xs: Value, branches: Sequence[Any], **_: Any
) -> list[Value]:
    if index.known is not None:
        return lower(g, branches[int(index.known)], xs)

    def onward(first: int) -> list[Value]:
        if first == len(branches) - 1:
            return lower(g, branches[first], xs)
        with g.inner() as this:
            this.outputs = lower(g, branches[first], xs)
        with g.inner() as later:
            later.outputs = onward(first + 1)
        dtypes = [y.dtype for y in this.outputs]
        results = g.node("If", [index.equals(first)], dtypes, then_branch=this, else_branch=later)
        return [y.shaped(like.shape) for y, like in zip(results, this.outputs, strict=True)]

    return onward(0)


@rule("scan")
def _scan(g: Graph, out: Out, *inputs: Value, **params: Any) -> list[Value]:
    fixed, carried = _compat.scan_counts(params)
    start, xs = inputs[fixed : fixed + carried], inputs[fixed + carried :]
    length, reverse = params["length"], params["reverse"]
    count = g.size(length)
    with g.inner([*_COUNTERS, *start]) as body:
        step, goes_on, *state = body.inputs
        step = count - 1 - step if reverse else step
        rows = [g.op("Gather", x, step) for x in xs]
        body.outputs = [goes_on, *lower(g, params["jaxpr"], [*inputs[:fixed], *state, *rows])]
    dtypes = [y.dtype for y in body.outputs[1:]]
    results = g.node("Loop", [count, g.constant(True), *start], dtypes, body=body)
    for i, row in enumerate(body.outputs[1 + carried :], carried):
        if not is_fixed(length) or length == 0:  # After no step, a runtime cannot know the shape.
            results[i] = g.op("Reshape", results[i], g.vector([length, *row.shape]), allowzero=1)
        results[i] = flip(results[i], [0] if reverse else [])
    return results


@rule("while")
def _while(g: Graph, out: Out, *inputs: Value, **params: Any) -> list[Value]:
    tested = params["cond_nconsts"]
    fixed = tested + params["body_nconsts"]

    def test(state: Sequence[Value]) -> Value:
        return lower(g, params["cond_jaxpr"], [*inputs[:tested], *state])[0]

    def any_of(flags: Value) -> Value:
        return reduce("ReduceMax", flags, range(flags.ndim))

    start = inputs[fixed:]
    first = test(start)
    with g.inner([*_COUNTERS, *start]) as body:
        old = body.inputs[2:]
        new = lower(g, params["body_jaxpr"], [*inputs[tested:fixed], *old])
        if first.ndim:  # A loop that has been through vmap has a condition for each example.
            flags = test(old)
            new = [
                g.where(spread(flags, range(flags.ndim), x.ndim), y, x).shaped(x.shape)
                for x, y in zip(old, new, strict=True)
            ]
        body.outputs = [any_of(test(new)), *new]
    return g.node("Loop", [None, any_of(first), *start], [x.dtype for x in start], body=body)
