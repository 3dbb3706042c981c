"""Running a plan: its steps in order, with their branches and loops.

Branches and loops are Python's while their conditions are known, and otherwise XLA's. A step that
cannot be traced without reading the data raises `Stuck`, before it has changed anything.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults
from jaxfluid._jaxprs import bind, interpret
from jaxfluid._repr import array_type
from jaxfluid.errors import ArgumentError, CaptureError, JaxfluidError
from jaxfluid.jit import flow
from jaxfluid.paddle import _wide
from jaxfluid.paddle._graph import Declared, names
from jaxfluid.paddle._padded import Unbounded
from jaxfluid.paddle._values import is_host, is_symbolic, on_device
from jaxfluid.paddle.ops import OpContext
from jaxfluid.paddle.program import _dynamic
from jaxfluid.paddle.program._evaluate import evaluate
from jaxfluid.paddle.program._frozen import Frozen, freeze, thaw
from jaxfluid.paddle.program._plan import Apply, Control, Move, Plan, Scan, Step
from jaxfluid.paddle.program._sizes import Bounded, Sizes, Stuck, is_free, is_symbol, symbols_in

Values = dict[str, Any]
Path = tuple[int, ...]
_MOST_UNROLLED_STEPS = 1000
_FEW_STEPS = 4  # as many as are unrolled where that is not needed for a gradient
_DRAWS = "@draws"  # the count of keys drawn; a variable, so that branches and loops carry it
_NEEDED = "@needed"  # the size for which an entry has asked for a bound
_SIZES = "@sizes of "  # those of the variables of a loop, after its last step
_WORDS = ("", "@high", "@low")  # the ends of the names under which a 64-bit variable is carried
_UNKNOWN = Declared()


@dataclasses.dataclass(frozen=True)
class Policy:
    """How a run meets the sizes and the conditions that the data decides.

    Attributes:
        may_cut: whether the trace can end at a step, for the host to read what it needs.
        may_guess: whether a size in a loop is taken to fit the buckets of those before the loop.
        is_exact: whether to read every size, and so to pad nothing.
        needs_gradient: whether to avoid XLA's unbounded loop, which has none.
    """

    may_cut: bool = False
    may_guess: bool = False
    is_exact: bool = False
    needs_gradient: bool = False


@dataclasses.dataclass(frozen=True)
class Run:
    """The variables of one call, as its steps change them.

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
        self.values[_DRAWS] = np.int32(0)

    def block(self, steps: Sequence[Step], path: Path = ()) -> None:
        """Runs `steps`, or what is left of them at the `path` of a `Stuck`."""
        for index in range(path[0] if path else 0, len(steps)):
            step, inner, path = steps[index], path[1:], ()
            try:
                if isinstance(step, Apply):
                    self._apply(step)
                elif isinstance(step, Move):
                    self.values.update({t: self.values.get(s) for t, s in step.sources.items()})
                elif isinstance(step, Scan):
                    self._scan(step)
                elif len(step.blocks) == 2:
                    self._branch(step, inner)
                else:
                    self._loop(step, inner)
            except Stuck as stuck:
                if not stuck.path and not isinstance(step, Move):
                    stuck.live = step.live
                stuck.path = (index, *stuck.path)
                raise

    def declared(self, name: str) -> Declared:
        return self.plan.graph.variables.get(name, _UNKNOWN)

    def lowered(self, name: str) -> Any:
        """A variable, with no symbols on the host."""
        return self.sizes.lowered(self.values[name], self.declared(name).dtype)

    # Ops.

    def _apply(self, step: Apply) -> None:
        call, op, graph = step.call, step.call.op, self.plan.graph
        declared = tuple(map(self.declared, op.outputs.get(call.entry.outputs[0] or "", ())))
        context = OpContext(
            op.type, graph.pir, self.training, self._next_key, declared, graph.release
        )
        draws = self.values[_DRAWS]
        try:
            # Paddle's ops broadcast, whatever the caller has told JAX.
            with _faults.within(f"op {op.type}"), jax.numpy_rank_promotion("allow"):
                results = self._results(step, context)
            inputs = [self.values.get(name) for name in call.reads()]
            for slot, result in zip(call.entry.outputs, results, strict=True):
                if slot is not None and slot in op.outputs:
                    self._store(op.outputs[slot], result, inputs if step.keeps_lod else ())
        except Stuck as stuck:
            stuck.why, self.values[_DRAWS] = f"at the op {op.type}, {stuck.why}", draws
            raise
        except Exception as error:  # an entry meets shapes that do not fit with any kind of error
            given = ", ".join(f"{n} {_describe(self.values.get(n))}" for n in call.reads())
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
        if kind == "select_input" and _is_traced(mask := inputs[call.keywords["mask"][0]]):
            options = [inputs.get(name) for name in call.tensors["xs"]]
            return [self._select(mask, options, call.keywords["mask"][0])]
        numbers = [inputs[name] for group in call.keywords.values() for name in group]
        if call.entry.is_structural:
            arrays = [name for name in inputs if self.declared(name).kind == "array"]
            inputs |= {name: _dynamic.unstacked(inputs[name]) for name in arrays}
            is_stacked = any(isinstance(inputs[name], Bounded) for name in arrays)
            if not (is_stacked or "to_tensor" in kind or self._varies(numbers)):
                return evaluate(call, inputs, variables, context, False)
        symbols = self._check_symbols(list(inputs.values()))
        if call.entry.padded is not None:
            return self._padded_results(step, inputs, context)
        if not symbols:
            inputs = {name: _dynamic.plain(value) for name, value in inputs.items()}
            return evaluate(call, inputs, variables, context, step.on_host)
        dtypes = [declared.dtype for declared in context.outputs]
        is_size = kind == "cast" and step.on_host and is_symbolic(inputs[call.reads()[0]])
        if is_size and np.dtype(bool) not in dtypes:  # a range takes its end as a float
            return list(inputs.values())[:1]
        # NumPy would take two symbols for unequal, and a size does not say that it is a float.
        for name in jax.tree.leaves(list(call.tensors.values())):
            dtype = self.declared(name).dtype
            if name in inputs and (np.dtype(bool) in dtypes or getattr(dtype, "kind", "") == "f"):
                is_moved = step.joins_sizes and call.entry.selects
                inputs[name] = inputs[name] if is_moved else self.lowered(name)
        if kind.startswith("squeeze") and isinstance(x := inputs[call.reads()[0]], Bounded):
            axes = np.ravel(numbers or call.attributes.get("axis") or [])
            inputs[call.reads()[0]] = _dynamic.before_squeeze(x, axes, self.sizes)
        draws = self.values[_DRAWS]

        def symbolic(inputs: Values) -> list[Any]:
            self.values[_DRAWS] = draws
            return evaluate(call, inputs, variables, context, False)

        return _dynamic.traced(symbolic, inputs, self.sizes)

    def _varies(self, value: Any) -> bool:
        return _is_traced(value) or bool(self.sizes and symbols_in(value))

    def _find_sizes(self, step: Apply) -> None:
        """Has symbols stand for the traced numbers that decide a shape."""
        for name in (*step.must_know, *(step.call.reads() if step.joins_sizes else ())):
            if not _is_traced(value := self.values.get(name)) or name in self.facts:
                continue
            if self.policy.is_exact and _dynamic.are_sizes(value):
                raise Stuck("the data decides a size", variables=[name])
            may_guess = self.loops and self.policy.may_guess
            buckets = (symbol.bound or 0 for symbol in self.sizes.values() if symbol.is_bucketed)
            bound = max(buckets, default=None) if may_guess else None
            self.values[name] = _dynamic.as_sizes(value, self.sizes, bound)
        unknown = [n for n in step.must_know if _is_traced(self.values[n]) and n not in self.facts]
        if unknown:
            raise Stuck(f"it must know the values in {unknown[0]}", variables=unknown)

    def _check_symbols(self, inputs: list[Any]) -> set[str]:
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
            self.values[_DRAWS] = self.values[_DRAWS] + 1
        return jax.random.fold_in(self.key(), self.values[_DRAWS])

    # Branches.

    def _truth(self, step: Control) -> Any:
        value = self.lowered(step.condition)
        if isinstance(value, Bounded):
            value = value.words[0].ravel()[0]
        return flow.truth(on_device(value) if is_symbolic(value) else _wide.narrow(value))

    def _inner_block(self, step: Control, side: int, path: Path = ()) -> None:
        try:
            loops = self.loops + (len(step.blocks) == 1)
            dataclasses.replace(self, loops=loops).block(step.blocks[side], path)
        except Stuck as stuck:
            stuck.path = (side, *stuck.path)
            raise

    def _branch(self, step: Control, path: Path) -> None:
        if path:
            return self._inner_block(step, path[0], path[1:])
        if isinstance(condition := self._truth(step), bool):
            return self._inner_block(step, 0 if condition else 1)
        if not self.sizes:
            with contextlib.suppress(Stuck):
                return self._traced_branch(step, condition)

        def merged(run: Run) -> None:
            no, yes = run._one_side(step, 1, ~condition), run._one_side(step, 0, condition)
            for name in yes:
                run.values[name] = run._select(condition, [no[name], yes[name]], name)

        try:
            self.values.update(self._part(step, merged))
        except Stuck as stuck:
            raise Stuck(stuck.why, variables=[step.condition]) from None

    def _traced_branch(self, step: Control, condition: jax.Array) -> None:
        """For two paths that give each variable one shape."""
        state, types, kinds = self._carried(step, {}), dict[str, Any](), dict[str, Any]()

        def path(state: Values, side: int) -> None:
            after = self._after(step, side, self.values)._carried(step, kinds, self.sizes)
            for name, like in types.items():  # of the first path; the second may leave some unset
                state[name] = _fit(name, after[name], like) if name in after else _zeros(like)
            if not types:
                state.update(after)
                types.update({name: jax.typeof(value) for name, value in after.items()})

        # `flow` finds what a block writes through the arguments of its `partial`.
        flow.branch(condition, functools.partial(path, state, 0), functools.partial(path, state, 1))
        self.values.update(_unpacked(state, kinds))

    def _one_side(self, step: Control, side: int, is_taken: jax.Array) -> Values:
        """What a block would leave in the carried variables, with zeros if it is not taken."""
        if not step.blocks[side]:
            return {name: self.values.get(name) for name in (*step.carried, _DRAWS)}
        return self._part(step, lambda run: run.block(step.blocks[side]), is_taken)

    def _part(
        self, step: Control, work: Callable[["Run"], None], condition: jax.Array | None = None
    ) -> Values:
        """The carried variables after `work`, which leaves nothing in the trace if it is stuck."""

        def traced() -> Frozen:
            work(inner := self._copy(self.values))
            return freeze({n: inner.values.get(n) for n in (*step.carried, _DRAWS)}, inner.sizes)

        jaxpr, types = jax.make_jaxpr(traced, return_shape=True)()
        taken = functools.partial(interpret, jaxpr, [], bind)
        if condition is None:
            arrays = taken()
        else:
            zeros = list(map(_zeros, jax.tree.leaves(types)))
            arrays = _faults.hoisted(lambda: jax.lax.cond(condition, taken, lambda: zeros))
        values, sizes = thaw(jax.tree.unflatten(jax.tree.structure(types), arrays), {})
        self.sizes.update(sizes | self.sizes)
        return values

    def _select(self, index: Any, options: list[Any], name: str) -> Any:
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

    # Loops.

    def _loop(self, step: Control, path: Path) -> None:
        if path:
            self._inner_block(step, 0, path[1:])
        is_bounded = flow.max_loop_steps() is not None
        is_hasty = self.policy.may_cut and not (self.policy.needs_gradient or is_bounded)
        for count in itertools.count():
            if (condition := self._truth(step)) is False:
                self.values.pop(_SIZES + step.condition, None)
                return
            if condition is not True or count == (_FEW_STEPS if is_hasty else _MOST_UNROLLED_STEPS):
                try:
                    if self.policy.needs_gradient and not is_bounded:
                        raise Stuck("the data decides when a loop ends")
                    return self._traced_loop(step)
                except Stuck as stuck:
                    if condition is not True:
                        grown = (
                            self._generalise(step)
                            if self.policy.may_cut and not self.policy.is_exact
                            else ()
                        )
                        raise Stuck(stuck.why, variables=[step.condition], bounded=grown) from None
            self._inner_block(step, 0)

    def _generalise(self, step: Control) -> set[str]:
        """Has the next steps of a loop that the host drives share a piece.

        Its counters become traced, and the sizes that change get new symbols, which are returned.
        """
        symbols: dict[Any, Any] = {}
        before, now = dict(self.values.get(_SIZES + step.condition, ())), {}

        def general(name: str, axis: int, size: Any) -> Any:
            if is_symbol(size):
                return size
            is_length = axis == 0 and self.declared(name).kind == "array"
            if not (is_length or is_free(size)) and before.get((name, axis), size) == size:
                now[name, axis] = size
                return size
            if size not in symbols:
                symbols[size] = self.sizes.symbol(self.sizes.value(size), None)
            return symbols[size]

        for name in sorted({*step.carried, _DRAWS} & step.live - {step.condition} | {_DRAWS}):
            value = self.lowered(name) if name in self.values else None
            value = _dynamic.stacked(value) if isinstance(value, list) else value
            if value is not None and not isinstance(value, list):
                shape = tuple(general(name, *axis) for axis in enumerate(value.shape))
                self.values[name] = dataclasses.replace(Bounded.of(value), shape=shape).simplest()
        self.values[_SIZES + step.condition] = frozenset(now.items())
        return symbols_in(list(symbols.values()))

    def _traced_loop(self, step: Control) -> None:
        kinds: Values = {}
        state = self._carried(step, kinds)
        if fresh := [name for name in step.fresh if name != step.condition]:
            # Paddle starts a variable that is first set in the loop from a placeholder of any type.
            before = self.values | _unpacked(state, kinds)
            kinds = {name: kind for name, kind in kinds.items() if name not in fresh}
            types = jax.eval_shape(
                lambda: self._after(step, 0, before)._carried(step, kinds, self.sizes)
            )
            for name in (name + end for name in fresh for end in _WORDS if name + end in types):
                if name not in state or _describe(state[name]) != _describe(types[name]):
                    state[name] = _zeros(types[name])

        def advance(state: Values, _: jax.Array) -> Any:
            after = self._after(step, 0, self.values | _unpacked(state, kinds))
            values = after._carried(step, kinds, self.sizes)
            state.update(
                {name: _fit(name, values[name], jax.typeof(state[name])) for name in state}
            )
            return after._truth(step)

        flow.loop(self._truth(step), functools.partial(advance, state))
        self.values.update(_unpacked(state, kinds))

    def _scan(self, step: Scan) -> None:
        def scan(inputs: Values) -> list[Any]:
            def advance(states: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
                given = dict(
                    zip((*step.previous, _DRAWS, *step.inputs), (*states, *rows), strict=True)
                )
                after = Run(self.plan, inputs | given, self.training, self.key)
                after.block(step.body)
                new = [on_device(after.values[n], n) for n in (*step.states, _DRAWS, *step.outputs)]
                return new[: len(states)], new[len(states) :]

            start = [on_device(inputs[name], name) for name in (*step.initial, _DRAWS)]
            rows = [on_device(inputs[name], name) for name in step.inputs]
            last, outputs = _faults.hoisted(
                lambda: jax.lax.scan(advance, start, rows, reverse=step.reverse)
            )
            return [last[-1], *outputs]

        inputs = {name: self.values[name] for name in (*step.reads, _DRAWS)}
        if self._check_symbols(list(inputs.values())):
            results = _dynamic.traced(scan, inputs, self.sizes)
        else:
            results = scan({name: _dynamic.plain(value) for name, value in inputs.items()})
        self.values.update(zip((_DRAWS, *step.outputs), results, strict=True))

    def _copy(self, values: Values) -> "Run":
        return dataclasses.replace(self, values=dict(values), sizes=Sizes(self.sizes), facts={})

    def _after(self, step: Control, side: int, values: Values) -> "Run":
        """The end of a block that is traced inside one of XLA's branches or loops."""
        inner = self._copy(values)
        inner._inner_block(step, side)
        return inner

    def _carried(self, step: Control, kinds: Values, outer: Sizes | None = None) -> Values:
        """The arrays of the carried variables.

        `kinds` collects the symbolic shape and the sequences of each, which must not change.
        """
        state: Values = {}
        for name in (*step.carried, _DRAWS):
            if self.values.get(name) is None:
                continue
            if isinstance(value := self.lowered(name), list) or self.declared(name).kind == "array":
                raise Stuck(f"the data decides the length of the tensor array {name}")
            kind = (value.shape, value.lod) if isinstance(value, Bounded) else None
            is_new = outer is not None and not symbols_in(value) <= outer.keys()
            if kinds.setdefault(name, kind) != kind or is_new or (kind and kind[1] and outer):
                raise Stuck(f"the data decides the shape of {name}")
            value = self.sizes.fitted(value).data if kind else value
            dtype = self.declared(name).dtype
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


def _unpacked(state: Values, kinds: Mapping[str, Any]) -> Values:
    """The variables in what `_carried` gave."""
    values = {}
    for name in (name for name in state if not name.endswith(_WORDS[1:])):
        words = tuple(state[name + end] for end in _WORDS if name + end in state)
        values[name] = Bounded(words, *kinds.get(name) or [words[0].shape]).simplest()
    return values


def _fit(name: str, value: Any, like: Any) -> Any:
    """`value` with the type `like`. Paddle lets a scalar and a `[1]` stand for each other."""
    kind = jax.typeof(value)
    if kind.dtype == like.dtype and kind.shape == like.shape:
        return value
    if kind.dtype == like.dtype and {kind.shape, like.shape} == {(), (1,)}:
        return value.reshape(like.shape)
    raise Stuck(f"the data decides whether {name} is {_describe(like)} or {_describe(kind)}")


def _is_traced(value: Any) -> bool:
    arrays = (x.words[0] if isinstance(x, Bounded) else x for x in jax.tree.leaves(value))
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def _without_gradient(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_gradient, value))
    if isinstance(value, Bounded):
        return dataclasses.replace(value, words=tuple(_wide.without_gradient([*value.words])))
    return _wide.without_gradient(value)


def _zeros(like: Any) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype)


def _describe(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_describe, value))}]"
    return array_type(value) if hasattr(value, "shape") else repr(value)
