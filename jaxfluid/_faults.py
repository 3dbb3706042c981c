"""Faults that only show when compiled code runs, such as an id outside its table.

Compiled code cannot raise, and NaN is no signal: a `max` drops it and an `argmax` hides it. So
`check` leaves a mark in the trace. `collect` turns the marks of a function, however deep in its
branches and loops, into two more results, which `report` raises on the host. A mark that nothing
collects, as under a caller's own `jax.jit`, becomes a host callback that fails the computation.
"""

import contextlib
import contextvars
import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from jaxfluid import _compat, _pytrees
from jaxfluid._jaxprs import bind, interpret
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, JaxfluidError

T = TypeVar("T")
_INT32 = np.iinfo(np.int32)
_part = contextvars.ContextVar("part", default="")


class Site(NamedTuple):
    """A place that can fail: what it raises, with `{}` in `message` for the value at fault."""

    error: type[JaxfluidError]
    message: str


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fault:
    """The first fault of a computation, if it had one.

    Attributes:
        code: int32 `[]`. 0 for none, or else the site's position from 1.
        value: int32 `[]`, the value at fault.
        sites: all the places that could have failed.
    """

    code: jax.Array
    value: jax.Array
    sites: tuple[Site, ...] = dataclasses.field(metadata={"static": True})

    def error(self) -> JaxfluidError | None:
        """The error to raise, or None. It waits for the computation."""
        if not (code := int(np.asarray(self.code))):
            return None
        return _error(self.sites[code - 1], int(self.value))


def check(
    failed: ArrayLike,
    message: str,
    value: ArrayLike | None = None,
    error: type[JaxfluidError] = ArgumentError,
) -> jax.Array | bool:
    """Raise `error` if any of `failed` is true: at once if that is known, or else when it runs.

    `{}` in `message` shows the integer `value` at a failing place. Returns whether any failed.
    JAX may drop a check that nothing depends on while it differentiates a loop, so use the
    result where that is convenient.
    """
    if not isinstance(failed, jax.core.Tracer):
        if not np.any(failed):
            return False
        if not isinstance(value, jax.core.Tracer):
            values, failed = np.broadcast_arrays(np.asarray(0 if value is None else value), failed)
            raise _error(_located(Site(error, message)), values[failed][0])
    shown = jnp.zeros((), jnp.int32)
    if value is not None:
        if (value := jnp.asarray(value)).dtype.itemsize > 4:
            value = jnp.clip(value, max(_INT32.min, jnp.iinfo(value.dtype).min), _INT32.max)
        shown = jnp.where(failed, value.astype(jnp.int32), _INT32.min).max(initial=_INT32.min)
    sites = (_located(Site(error, message)),)
    return _fault_p.bind(jnp.any(failed).astype(jnp.int32), shown, sites=sites) != 0


@contextlib.contextmanager
def within(part: str) -> Iterator[None]:
    """Has the checks inside it name `part` of the running layer, such as one of its ops."""
    token = _part.set(part)
    try:
        yield
    finally:
        _part.reset(token)


def collect(function: Callable[[], T]) -> tuple[T, Fault | None]:
    """The result of `function`, and its fault in place of its checks; None if it makes none.

    It traces `function`, unless jit is disabled. The result is a pytree whose leaves may be static.
    """
    if jax.config.values["jax_disable_jit"]:
        return function(), None
    found: dict[str, PyTree] = {}

    def arrays() -> list[jax.Array]:
        found["leaves"], found["structure"] = _pytrees.flatten(function())
        return list(filter(_is_traced, found["leaves"]))

    jaxpr, collector = jax.make_jaxpr(arrays)(), _Collector()
    outputs, (code, value) = collector.run(jaxpr, [], _NONE)
    rest = iter(outputs)
    leaves = [next(rest) if _is_traced(leaf) else leaf for leaf in found["leaves"]]
    fault = Fault(code, value, tuple(collector.sites)) if collector.sites else None
    return found["structure"].unflatten(leaves), fault


def report(fault: Fault | None, result: T, *, here: bool = False) -> T:
    """Raise `fault`, or under a trace pass it on as a check on which `result` depends.

    With `here`, its messages also name the running layer.
    """
    if fault is None:
        return result
    if here:
        fault = dataclasses.replace(fault, sites=tuple(map(_located, fault.sites)))
    if not _is_traced(fault.code):
        if (error := fault.error()) is not None:
            raise error
        return result
    return spoiled(result, _fault_p.bind(fault.code, fault.value, sites=fault.sites) != 0)


def hoisted(function: Callable[[], T]) -> T:
    """`function()`, with its checks moved out of its branches and loops.

    Under `vmap` those run for every example, and a check inside would fail for one not taken.
    """
    result, fault = collect(function)
    return report(fault, result)


def spoiled(tree: T, failed: jax.Array | bool) -> T:
    """`tree`, but if `failed` its floats and their gradients are NaN, and its integers 0."""

    def spoil(leaf: PyTree) -> PyTree:
        if not _is_traced(leaf) or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            return leaf
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf * jnp.where(failed, jnp.nan, 1.0)
        return jax.lax.select(failed, jax.lax.full_like(leaf, 0), leaf)

    return _pytrees.tree_map(spoil, tree)


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _error(site: Site, value: int) -> JaxfluidError:
    beyond = {_INT32.min: " or less", _INT32.max: " or more"}.get(int(value), "")  # it was clipped
    return site.error(site.message.replace("{}", f"{value}{beyond}"))


def _located(site: Site) -> Site:
    """`site`, naming the running layer, or else the function of `functional` that was called."""
    if (layer := _compat.running_module()) is not None:
        path = ".".join(layer.path) if layer.scope is not None else ""
        place = f"{type(layer).__name__} {path!r}" if path else type(layer).__name__
    else:
        place = ""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__package__") == "jaxfluid.functional":
                place = f"F.{frame.f_code.co_name}"
    place = ", ".join(filter(None, (place, _part.get())))
    return Site(site.error, f"In {place}: {site.message}") if place else site


# A fault's code and value, as the interpreter carries them.
_Record = tuple[jax.Array, jax.Array]
_Values = list[jax.Array]
_Loop = tuple[jax.Array, _Values, _Record]  # whether a while loop goes on, and what it carries
_NONE = cast(_Record, (np.int32(0), np.int32(0)))
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}


def _has_checks(eqn: core.JaxprEqn) -> bool:
    inner = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return eqn.primitive is _fault_p or any(map(_has_checks, inner))


def _first(earlier: _Record, later: _Record) -> _Record:
    if earlier is _NONE:
        return later
    kept = earlier[0] != 0
    return jax.lax.select(kept, earlier[0], later[0]), jax.lax.select(kept, earlier[1], later[1])


class _Collector:
    """Evaluates a jaxpr, carrying the first fault through it in place of the checks."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self._offsets: dict[tuple[Site, ...], int] = {}

    def run(
        self, jaxpr: core.ClosedJaxpr | core.Jaxpr, args: Sequence[jax.Array], record: _Record
    ) -> tuple[_Values, _Record]:
        def rule(eqn: core.JaxprEqn, inputs: _Values) -> _Values:
            nonlocal record
            if not _has_checks(eqn):
                return bind(eqn, inputs)
            results, record = self._evaluate(eqn, inputs, record)
            return results

        return interpret(jaxpr, args, rule), record

    def _evaluate(
        self, eqn: core.JaxprEqn, inputs: _Values, record: _Record
    ) -> tuple[_Values, _Record]:
        name, params = eqn.primitive.name, eqn.params
        if eqn.primitive is _fault_p:
            # The record tells of it now, so nothing need wait for the check or be spoiled by it.
            return [_NONE[0]], _first(record, self._renumbered(params["sites"], *inputs))
        if name in _CALLS:
            return self.run(params[_CALLS[name]], inputs, record)
        if name == "remat2":
            body = functools.partial(self.run, params["jaxpr"])
            return jax.checkpoint(body, policy=params["policy"])(inputs, record)
        if name == "cond":
            branches = [functools.partial(self.run, branch) for branch in params["branches"]]
            return jax.lax.switch(inputs[0], branches, inputs[1:], record)
        if name == "scan":
            return self._scan(params, inputs, record)
        if name == "while":
            return self._while(params, inputs, record)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            results, found = self._custom_derivative(eqn, inputs)
            return results, _first(record, found)
        return bind(eqn, inputs), record  # such as shard_map, whose checks become callbacks

    def _renumbered(self, sites: tuple[Site, ...], code: jax.Array, value: jax.Array) -> _Record:
        if sites not in self._offsets:
            self._offsets[sites] = len(self.sites)
            self.sites += sites
        offset = np.int32(self._offsets[sites])
        return (code + offset * jnp.sign(code) if offset else code), value

    def _scan(
        self, params: Mapping[str, Any], inputs: _Values, record: _Record
    ) -> tuple[_Values, _Record]:
        fixed, carried = _compat.scan_counts(params)

        def step(carry: tuple[_Values, _Record], sliced: _Values) -> PyTree:
            results, record = self.run(
                params["jaxpr"], [*inputs[:fixed], *carry[0], *sliced], carry[1]
            )
            return (results[:carried], record), results[carried:]

        (last, record), stacked = jax.lax.scan(
            step,
            (inputs[fixed : fixed + carried], record),
            inputs[fixed + carried :],
            **{name: params[name] for name in ("length", "reverse", "unroll")},
        )
        return [*last, *stacked], record

    def _while(
        self, params: Mapping[str, Any], inputs: _Values, record: _Record
    ) -> tuple[_Values, _Record]:
        tested = params["cond_nconsts"]
        fixed = tested + params["body_nconsts"]

        def test(state: _Values, record: _Record) -> _Loop:
            (goes_on,), record = self.run(params["cond_jaxpr"], [*inputs[:tested], *state], record)
            return goes_on, state, record

        def step(carry: _Loop) -> _Loop:
            _, state, record = carry
            results, record = self.run(
                params["body_jaxpr"], [*inputs[tested:fixed], *state], record
            )
            # A loop that has been through vmap has a condition for each example.
            if jnp.ndim(goes_on := carry[0]):
                results = [
                    jnp.where(jnp.expand_dims(goes_on, range(goes_on.ndim, new.ndim)), new, old)
                    for new, old in zip(results, state, strict=True)
                ]
            return test(results, record)

        # After a fault the values are meaningless, and might never end the loop.
        _, last, record = jax.lax.while_loop(
            lambda carry: jnp.any(carry[0]) & (carry[2][0] == 0), step, test(inputs[fixed:], record)
        )
        return last, record

    def _custom_derivative(self, eqn: core.JaxprEqn, inputs: _Values) -> tuple[_Values, _Record]:
        """The function with its own derivative, which runs without its checks."""

        @jax.custom_jvp
        def call(*primals: jax.Array) -> tuple[_Values, _Record]:
            return self.run(eqn.params["call_jaxpr"], primals, _NONE)

        def derivative(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> PyTree:
            moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

            def original(moved: dict[int, jax.Array]) -> _Values:
                return bind(eqn, [moved.get(i, primal) for i, primal in enumerate(primals)])

            at = {i: primals[i] for i in moving}
            (results, slopes), _ = collect(lambda: jax.jvp(original, (at,), (moving,)))
            still = np.zeros((), jax.dtypes.float0)
            return (results, call(*primals)[1]), (slopes, (still, still))

        call.defjvp(derivative, symbolic_zeros=True)
        return call(*inputs)


def _raise(code: jax.Array, value: jax.Array, *, sites: tuple[Site, ...]) -> Any:
    return report(Fault(code, value, sites), code)


def _fail_at_run_time(code: jax.Array, value: jax.Array, *, sites: tuple[Site, ...]) -> jax.Array:
    def fail() -> None:
        jax.debug.callback(functools.partial(_raise, sites=sites), code, value)

    jax.lax.cond(code != 0, fail, lambda: None)
    return code


def _lower(
    context: mlir.LoweringRuleContext, code: object, value: object, *, sites: tuple[Site, ...]
) -> Any:
    if _compat.is_exporting(context):  # jax.export takes no callback; the NaN is all that is left
        return [code]
    lower = mlir.lower_fun(_fail_at_run_time, multiple_results=False)
    return lower(context, code, value, sites=sites)


def _batch(
    args: Sequence[jax.Array], axes: object, *, sites: tuple[Site, ...]
) -> tuple[jax.Array, int]:
    codes, values = jnp.broadcast_arrays(*args)
    if codes.size == 0:
        return codes, 0
    first = jnp.argmax(codes != 0)
    return codes * jnp.sign(_fault_p.bind(codes[first], values[first], sites=sites)), 0


# Takes a fault's code and value, fails unless the code is 0, and returns the code. It has no JAX
# effect, which would send each call of a caller's jitted function through Python.
_fault_p = core.Primitive("fault")
_fault_p.def_impl(_raise)
_fault_p.def_abstract_eval(lambda code, value, sites: code)
mlir.register_lowering(_fault_p, _lower)
batching.primitive_batchers[_fault_p] = _batch
_compat.keep_when_unused(_fault_p)
