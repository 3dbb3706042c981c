"""Running a plan: each op on the host where it can be, and otherwise in the trace.

Branches and loops are Python's while their conditions are known.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults, functional
from jaxfluid._repr import array_type
from jaxfluid.errors import ArgumentError, CaptureError, JaxfluidError
from jaxfluid.jit import flow
from jaxfluid.paddle import _wide
from jaxfluid.paddle._graph import Declared, Graph, names
from jaxfluid.paddle._values import host_sizes, is_host, is_symbolic, on_device
from jaxfluid.paddle.ops import OpContext
from jaxfluid.paddle.program._bind import Call
from jaxfluid.paddle.program._plan import Apply, Control, Move, Plan, Step

Values = dict[str, Any]
_MOST_UNROLLED_STEPS = 1000
_DRAWS = "@draws"  # the count of keys drawn; a variable, so that branches and loops carry it
_WORDS = ("", "@high", "@low")  # the ends of the names under which a 64-bit variable is carried
_UNKNOWN = Declared()
# The parameters through which an op that selects gets its positions.
_POSITIONS = ("ids", "index", "indices")


def run(plan: Plan, values: Values, training: bool, key: Callable[[], jax.Array]) -> Values:
    """The variables at the end, from the feeds and stored variables in `values`."""
    arrays: Values = {n: [] for n, kind in plan.graph.variables.items() if kind.kind == "array"}
    state = _Run(plan.graph, arrays | values | {_DRAWS: 0}, training, key)
    state.block(plan.steps)
    return state.values


@dataclasses.dataclass(frozen=True)
class _Run:
    graph: Graph
    values: Values
    training: bool
    key: Callable[[], jax.Array]

    def block(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Apply):
                self._apply(step)
            elif isinstance(step, Move):
                self.values.update({t: self.values.get(s) for t, s in step.sources.items()})
            elif len(step.blocks) == 2:
                self._branch(step)
            else:
                self._loop(step)

    def _apply(self, step: Apply) -> None:
        call, op = step.call, step.call.op
        first = op.outputs.get(call.entry.outputs[0] or "", ())
        declared = tuple(self.graph.variables.get(name, _UNKNOWN) for name in first)
        context = OpContext(
            op.type, self.graph.pir, self.training, self._next_key, declared, self.graph.release
        )
        try:
            # Paddle's ops broadcast, whatever the caller has told JAX.
            with _faults.within(f"op {op.type}"), jax.numpy_rank_promotion("allow"):
                results = _evaluate(call, self.values, self.graph.variables, context, step.on_host)
            for slot, result in zip(call.entry.outputs, results, strict=True):
                if slot is not None and slot in op.outputs:
                    self._store(op.outputs[slot], result)
        except Exception as error:  # an entry meets shapes that do not fit with any kind of error
            inputs = ", ".join(f"{n} {_describe(self.values.get(n))}" for n in call.reads())
            kind = type(error) if isinstance(error, JaxfluidError) else ArgumentError
            advice = "" if kind is CaptureError else " Check the inputs of the program."
            raise kind(
                f"The op {op.type} cannot make {names(op.outputs)[0]} from {inputs or 'nothing'}: "
                f"{str(error).strip().removesuffix('.')}.{advice}"
            ) from error
        for name in self.values.keys() & op.stopped:
            self.values[name] = _wide.without_gradient(self.values[name])
        self.values.update({name: results[place] for name, place in call.buffers().items()})
        for name in step.frees:
            self.values.pop(name, None)

    def _store(self, variables: Sequence[str], result: Any) -> None:
        is_whole = self.graph.variables.get(variables[0], _UNKNOWN).kind in ("list", "array")
        if isinstance(result, tuple):
            result = list(result)
        parts = result if isinstance(result, list) and not is_whole else [result]
        for name, value in zip(variables, parts, strict=True):
            is_scalar = getattr(value, "ndim", None) == 0
            if is_scalar and self.graph.variables.get(name, _UNKNOWN).shape == (1,):
                value = value.reshape(1)
            self.values[name] = value

    def _next_key(self) -> jax.Array:
        self.values[_DRAWS] += 1
        return jax.random.fold_in(self.key(), self.values[_DRAWS])

    def _truth(self, step: Control) -> Any:
        value = self.values[step.condition]
        return flow.truth(on_device(value) if is_symbolic(value) else _wide.narrow(value))

    def _branch(self, step: Control) -> None:
        if isinstance(condition := self._truth(step), bool):
            self.block(step.blocks[0 if condition else 1])
            return
        state, types = self._carried(step), dict[str, Any]()

        def path(state: Values, side: int) -> None:
            after = self._after(step.blocks[side], state)._carried(step)
            for name, like in types.items():  # of the first path; the second may leave some unset
                state[name] = _fit(name, after[name], like) if name in after else _zeros(like)
            if not types:
                state.update(after)
                types.update({name: jax.typeof(value) for name, value in after.items()})

        # `flow` finds what a block writes through the arguments of its `partial`.
        flow.branch(condition, functools.partial(path, state, 0), functools.partial(path, state, 1))
        self.values.update(_unpacked(state))

    def _loop(self, step: Control) -> None:
        (body,) = step.blocks
        for _ in range(_MOST_UNROLLED_STEPS):
            if (condition := self._truth(step)) is False:
                return
            if condition is not True:
                break
            self.block(body)
        state = self._carried(step)
        if fresh := [name for name in step.fresh if name != step.condition]:
            # Paddle starts a variable that is first set in the loop from a placeholder of any type.
            types = jax.eval_shape(lambda: self._after(body, state)._carried(step))
            for name in (name + end for name in fresh for end in _WORDS if name + end in types):
                if name not in state or _describe(state[name]) != _describe(types[name]):
                    state[name] = _zeros(types[name])

        def advance(state: Values, _: jax.Array) -> Any:
            after = self._after(body, state)
            values = after._carried(step)
            state.update(
                {name: _fit(name, values[name], jax.typeof(state[name])) for name in state}
            )
            return after._truth(step)

        flow.loop(self._truth(step), functools.partial(advance, state))
        self.values.update(_unpacked(state))

    def _after(self, steps: Sequence[Step], state: Values) -> "_Run":
        inner = dataclasses.replace(self, values=self.values | _unpacked(state))
        inner.block(steps)
        return inner

    def _carried(self, step: Control) -> Values:
        found = {
            n: self.values[n] for n in (*step.carried, _DRAWS) if self.values.get(n) is not None
        }
        if arrays := [name for name, value in found.items() if isinstance(value, list)]:
            raise CaptureError(
                f"The length of the tensor array {arrays[0]} is not known while the program is "
                "traced. Give its inputs fixed sizes."
            )
        state: Values = {}
        for name, value in found.items():
            dtype = self.graph.variables.get(name, _UNKNOWN).dtype
            if dtype is not None and _wide.is_narrowed(dtype) and not _wide.is_wide(value):
                is_known = is_host(value) and not is_symbolic(value)
                value = (
                    _wide.from_host(value.astype(dtype))
                    if is_known
                    else _wide.widened(on_device(value), dtype)
                )
            words = _wide.to_words(value) if _wide.is_narrowed(dtype) else [on_device(value, name)]
            state |= {name + end: word for end, word in zip(_WORDS, words, strict=False)}
        return state


def _unpacked(state: Values) -> Values:
    """The variables in what `_carried` gave."""
    return {
        name: _wide.from_words(*(state[name + end] for end in _WORDS))
        if name + _WORDS[1] in state
        else value
        for name, value in state.items()
        if not name.endswith(_WORDS[1:])
    }


def _fit(name: str, value: Any, like: Any) -> Any:
    """`value` with the type `like`. Paddle lets a scalar and a `[1]` stand for each other."""
    kind = jax.typeof(value)
    if kind.dtype == like.dtype and kind.shape == like.shape:
        return value
    if kind.dtype == like.dtype and {kind.shape, like.shape} == {(), (1,)}:
        return value.reshape(like.shape)
    raise CaptureError(
        f"{name} is {_describe(like)} or {_describe(kind)}, as the data decides, but XLA needs one "
        "shape and dtype. Run the program eagerly, with jf.apply(program.model, ...)."
    )


def _zeros(like: Any) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype)


def _describe(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_describe, value))}]"
    return array_type(value) if hasattr(value, "shape") else repr(value)


def _evaluate(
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
    keywords = _keywords(call, _wide.narrow(given), context)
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
            results = _in_trace(call, _wide.narrow(tensors), keywords)
    return jax.tree.map(_to_host, results, is_leaf=_wide.is_wide) if at_once else results


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_wide.is_wide)


def _known(value: Any) -> Any:
    """`value` on the host unless it is traced, so that eager calls lose no digit of a keyword."""
    is_known = _wide.is_wide(value) and not isinstance(value.narrow, jax.core.Tracer)
    return _to_host(value) if is_known else value


def _to_host(value: Any) -> np.ndarray:
    return np.asarray(value.exact if _wide.is_wide(value) else value)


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
        results = _in_trace(call, arrays, _keywords(call, given, context))
        return [
            _resized(y, dtype) if _is_float(y) else y
            for y, dtype in zip(results, dtypes, strict=True)
        ]

    floats = any(map(_is_float, jax.tree.leaves([tensors, given])))
    if floats and any(dtype is None or dtype.kind not in "biu" for dtype in dtypes):
        drawing = dataclasses.replace(context, next_key=next_key)
        keywords = _keywords(call, _wide.narrow(given), drawing)
        rough = _in_trace(call, _wide.narrow(tensors), keywords)
        if keys:  # the same keys would draw other numbers in 64 bits
            return rough
    sizes = jax.tree.map(lambda x: on_device(x) if is_symbolic(x) else x, tensors)
    results = _wide.exactly(run, sizes, given)
    if rough is None:
        return results
    return jax.tree.map(_wide.with_gradient, results, rough, is_leaf=_wide.is_wide)


def _is_float(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)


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


def _keywords(call: Call, given: dict[str, list[Any]], context: OpContext) -> dict[str, Any]:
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
