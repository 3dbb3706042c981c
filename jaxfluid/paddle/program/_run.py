"""Running a plan. Branches and loops are Python's while their conditions are known."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid import _faults
from jaxfluid._repr import array_type
from jaxfluid.errors import ArgumentError, CaptureError, JaxfluidError
from jaxfluid.jit import flow
from jaxfluid.paddle.program import _wide
from jaxfluid.paddle.program._apply import evaluate
from jaxfluid.paddle.program._graph import Declared, Graph, names
from jaxfluid.paddle.program._plan import Apply, Control, Move, Plan, Step
from jaxfluid.paddle.program._table import OpContext
from jaxfluid.paddle.program._values import is_host, is_symbolic, on_device

Values = dict[str, Any]

_MOST_UNROLLED_STEPS = 1000
_DRAWS = "@draws"  # the count of keys drawn; a variable, so that branches and loops carry it
_WORDS = ("", "@high", "@low")  # the ends of the names under which a 64-bit variable is carried
_UNKNOWN = Declared()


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
            with _faults.within(f"op {op.type}"):
                results = evaluate(call, self.values, self.graph.variables, context, step.on_host)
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
