"""The variables of a running program, and how one op changes them.

An op that cannot be traced without reading the data raises `Stuck`, and is run again later.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults
from jaxfluid._repr import array_type
from jaxfluid.errors import ArgumentError, CaptureError, JaxfluidError
from jaxfluid.paddle import _wide
from jaxfluid.paddle._graph import Declared, names
from jaxfluid.paddle._padded import Unbounded
from jaxfluid.paddle._values import is_symbolic
from jaxfluid.paddle.ops import OpContext
from jaxfluid.paddle.program import _dynamic
from jaxfluid.paddle.program._evaluate import evaluate
from jaxfluid.paddle.program._plan import Apply, Plan
from jaxfluid.paddle.program._sizes import Bounded, Sizes, Stuck, symbols_in

Values = dict[str, Any]
DRAWS = "@draws"  # the count of keys drawn; a variable, so that branches and loops carry it
_NEEDED = "@needed"  # the size for which an entry has asked for a bound
_BY_SEQUENCE = ("fill_constant_batch_size_like", "full_batch_size_like")  # a row for each
_UNKNOWN = Declared()


@dataclasses.dataclass(frozen=True)
class Policy:
    """How a run meets the sizes and the conditions that the data decides.

    Attributes:
        may_cut: whether the trace can end at a step, for the host to read what it needs.
        may_guess: whether to assume what usually holds, such as that a size in a loop fits the
            buckets of those before the loop.
        is_exact: whether to read every size, and so to pad nothing.
        needs_gradient: whether to avoid XLA's unbounded loop, which has none.
    """

    may_cut: bool = False
    may_guess: bool = True
    is_exact: bool = False
    needs_gradient: bool = False


@dataclasses.dataclass(frozen=True)
class State:
    """The variables of one call, as its ops change them.

    Attributes:
        facts: the values of traced floats that the next op must know.
        loops: the loops that the running step is in.
    """

    plan: Plan
    values: Values
    training: bool
    key: Callable[[], jax.Array]
    sizes: Sizes = dataclasses.field(default_factory=Sizes)
    policy: Policy = Policy()
    facts: Values = dataclasses.field(default_factory=dict)
    loops: int = 0

    def start(self) -> None:
        """Gives the variables that no step sets their first values."""
        variables = self.plan.graph.variables
        self.values.update({n: [] for n, kind in variables.items() if kind.kind == "array"})
        self.values[DRAWS] = np.int32(0)

    def declared(self, name: str) -> Declared:
        return self.plan.graph.variables.get(name, _UNKNOWN)

    def lowered(self, name: str) -> Any:
        """A variable, with no symbols on the host."""
        return self.sizes.lowered(self.values[name], self.declared(name).dtype)

    def apply(self, step: Apply) -> None:
        call, op, graph = step.call, step.call.op, self.plan.graph
        declared = tuple(map(self.declared, op.outputs.get(call.entry.outputs[0] or "", ())))
        training = self.training
        if graph.is_traced:
            flags = (op.attributes.get(name) for name in ("is_test", "use_global_stats"))
            training = not any(flags) if "is_test" in op.attributes else training
        training = training and not step.in_eval
        context = OpContext(
            op.type, graph.pir, training, self._next_key, declared, graph.release, graph.is_traced
        )
        draws = self.values[DRAWS]
        try:
            # Paddle's ops broadcast, whatever the caller has told JAX.
            part = f"op {op.type}"
            with _faults.within(part), jax.named_scope(part), jax.numpy_rank_promotion("allow"):
                results = self._results(step, context)
            inputs: list[Any] = [self.values.get(name) for name in call.reads()]
            if (
                op.type == "concat"
                and getattr(inputs[0], "lod", False)
                and results[0].shape[0] != inputs[0].shape[0]
            ):
                lod = _dynamic.joined_lod(inputs[: len(call.tensors["xs"])], self.sizes)
                results = [dataclasses.replace(Bounded.of(results[0]), lod=lod).simplest()]
            for slot, result in zip(call.entry.outputs, results, strict=True):
                if slot is not None and slot in op.outputs:
                    keeps_lod = step.keeps_lod and op.type not in _BY_SEQUENCE
                    self._store(op.outputs[slot], result, inputs if keeps_lod else ())
        except Stuck as stuck:
            stuck.why, self.values[DRAWS] = f"at the op {op.type}, {stuck.why}", draws
            raise
        except Exception as error:  # an entry meets shapes that do not fit with any kind of error
            given = ", ".join(f"{n} {describe(self.values.get(n))}" for n in call.reads())
            kind = type(error) if isinstance(error, JaxfluidError) else ArgumentError
            advice = "" if kind is CaptureError else " Check the inputs of the program."
            raise kind(
                f"The op {op.type} cannot make {names(op.outputs)[0]} from {given or 'nothing'}: "
                f"{str(error).strip().removesuffix('.')}.{advice}"
            ) from error
        for name in self.values.keys() & op.stopped:
            self.values[name] = _without_gradient(self.values[name])
        self.values.update({name: results[place] for name, place in call.buffers().items()})
        for name in step.frees:
            self.values.pop(name, None)
        self.facts.clear()

    def _results(self, step: Apply, context: OpContext) -> list[Any]:
        call, kind, variables = step.call, step.call.op.type, self.plan.graph.variables
        if self.plan.varies or self.sizes:
            self._find_sizes(step)
        inputs = {n: self.values[n] for n in call.reads() if n in self.values} | self.facts
        if kind == "select_input" and _dynamic.is_traced(mask := inputs[call.keywords["mask"][0]]):
            options = [inputs.get(name) for name in call.tensors["xs"]]
            return [self.select(mask, options, call.keywords["mask"][0])]
        if kind in _BY_SEQUENCE and not call.attributes.get("input_dim_idx"):
            inputs = {n: x.lod[-1] if getattr(x, "lod", ()) else x for n, x in inputs.items()}
        numbers = [inputs[name] for group in call.keywords.values() for name in group]
        if call.entry.is_structural:
            arrays = [name for name in inputs if self.declared(name).kind == "array"]
            inputs |= {name: _dynamic.unstacked(inputs[name]) for name in arrays}
            is_stacked = any(isinstance(inputs[name], Bounded) for name in arrays)
            if not (is_stacked or "to_tensor" in kind or self._varies(numbers)):
                return evaluate(call, inputs, variables, context, False)
        symbols = self.check_symbols(list(inputs.values()))
        if call.entry.padded is not None:
            return self._padded_results(step, inputs, context)
        if not symbols:
            inputs = {name: _dynamic.plain(value) for name, value in inputs.items()}
            return evaluate(call, inputs, variables, context, step.on_host)
        dtypes = [declared.dtype for declared in context.outputs]
        is_size = kind == "cast" and step.on_host and is_symbolic(inputs[call.reads()[0]])
        if is_size and np.dtype(bool) not in dtypes:  # a range takes its end as a float
            return list(inputs.values())[:1]
        # Only shapes are worked out with symbols, which have no dtype and no 64 bits. NumPy would
        # also take two of them for unequal.
        for name in inputs.keys() & jax.tree.leaves(list(call.tensors.values())):
            is_float = getattr(self.declared(name).dtype, "kind", "") == "f"
            is_moved = call.entry.selects and (step.joins_sizes or not is_float)
            if np.dtype(bool) in dtypes or not (is_moved or (step.on_host and not is_float)):
                inputs[name] = self.lowered(name)
        if kind.startswith("squeeze") and isinstance(x := inputs[call.reads()[0]], Bounded):
            axes = np.ravel(numbers or call.attributes.get("axis") or []).tolist()
            return [_dynamic.squeezed(x, axes, self.sizes, self.policy.may_guess)]
        draws = self.values[DRAWS]

        def symbolic(inputs: Values) -> list[Any]:
            self.values[DRAWS] = draws
            return evaluate(call, inputs, variables, context, False)

        return _dynamic.traced(symbolic, inputs, self.sizes)

    def _varies(self, value: Any) -> bool:
        return _dynamic.is_traced(value) or bool(self.sizes and symbols_in(value))

    def _find_sizes(self, step: Apply) -> None:
        """Has symbols stand for the traced numbers that decide a shape."""
        for name in (*step.must_know, *(step.call.reads() if step.joins_sizes else ())):
            if not _dynamic.is_traced(value := self.values.get(name)) or name in self.facts:
                continue
            if self.policy.is_exact and _dynamic.are_sizes(value):
                raise Stuck("the data decides a size", variables=[name])
            may_guess = self.loops and self.policy.may_guess
            # One more than a size, as the end of a range or a running total from 1 may be.
            buckets = ((s.bound or 0) + 1 for s in self.sizes.values() if s.is_bucketed)
            bound = max(buckets, default=None) if may_guess else None
            self.values[name] = _dynamic.as_sizes(value, self.sizes, bound)
        unknown = [
            n for n in step.must_know if _dynamic.is_traced(self.values[n]) and n not in self.facts
        ]
        if unknown:
            raise Stuck(f"it must know the values in {unknown[0]}", variables=unknown)

    def check_symbols(self, inputs: list[Any]) -> set[str]:
        """The symbols of an op's inputs. The run is cut first if that saves much work."""
        symbols = symbols_in(inputs) if self.sizes else set()
        if symbols and self.policy.is_exact:
            raise Stuck("the data decides a size", exact=self.sizes)
        if self.policy.may_cut and any(self.sizes[name].is_loose for name in symbols):
            loose = [name for name, symbol in self.sizes.items() if symbol.is_loose]
            raise Stuck("the data decides a size", bounded=loose)
        return symbols

    def _padded_results(self, step: Apply, inputs: Values, context: OpContext) -> list[Any]:
        run = functools.partial(_dynamic.evaluate_padded, step.call, inputs, context, self.sizes)
        if _NEEDED in self.values:
            return run(max(self.sizes.bound(self.values.pop(_NEEDED).item()), 1))
        try:
            return run(None)
        except Unbounded as unbounded:
            size, at_most = unbounded.size, unbounded.at_most
        if not isinstance(size, jax.core.Tracer):
            return run(max(int(size), 1))
        if at_most is not None and not self.policy.may_cut:
            return run(at_most)
        self.values[_NEEDED] = _dynamic.as_sizes(
            jnp.asarray(size, np.int32).reshape(()), self.sizes
        )
        needed = symbols_in(self.values[_NEEDED])
        raise Stuck("the data decides a size that has no fixed bound", bounded=needed)

    def _store(self, variables: Sequence[str], result: Any, inputs: Sequence[Any]) -> None:
        is_whole = self.declared(variables[0]).kind in ("list", "array")
        if isinstance(result, tuple):
            result = list(result)
        parts = result if isinstance(result, list) and not is_whole else [result]
        for name, value in zip(variables, parts, strict=True):
            if getattr(value, "ndim", None) == 0 and self.declared(name).shape == (1,):
                value = value.reshape(1)
            self.values[name] = _dynamic.with_lod(value, inputs, self.declared(name))

    def _next_key(self) -> jax.Array:
        with jax.ensure_compile_time_eval():
            self.values[DRAWS] = self.values[DRAWS] + 1
        return jax.random.fold_in(self.key(), self.values[DRAWS])

    def select(self, index: Any, options: list[Any], name: str) -> Any:
        position = jnp.asarray(_wide.narrow(index), np.int32).reshape(())
        if not self.policy.may_cut:  # one rank must do for all, and a placeholder has any
            rank = max(getattr(x, "ndim", 0) for x in options)
            is_placeholder = [rank > 1 and getattr(x, "shape", None) in ((), (1,)) for x in options]
            options = [
                _dynamic.plain(x).reshape((1,) * rank) if is_lifted else x
                for x, is_lifted in zip(options, is_placeholder, strict=True)
            ]
        elif len({x.shape[1:] for x in options if hasattr(x, "shape")}) > 1:
            raise Stuck("the data chooses between shapes", variables=[name])  # and not only rows
        try:
            return _dynamic.selected(position, options, self.sizes)
        except Stuck as stuck:
            raise Stuck(stuck.why, variables=[name]) from None


def _without_gradient(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_gradient, value))
    if isinstance(value, Bounded):
        return dataclasses.replace(value, words=tuple(_wide.without_gradient([*value.words])))
    return _wide.without_gradient(value)


def describe(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(describe, value))}]"
    return array_type(value) if hasattr(value, "shape") else repr(value)
