"""Running a plan: its steps in order, with their branches and loops.

Branches and loops are Python's while their conditions are known, and otherwise XLA's. Where XLA's
cannot do, the step raises `Stuck` for the host to read its condition.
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

from jaxfluid import _compat, _faults
from jaxfluid._jaxprs import bind, interpret
from jaxfluid.errors import CaptureError
from jaxfluid.jit import flow
from jaxfluid.paddle import _wide
from jaxfluid.paddle._values import is_host, is_symbolic, on_device
from jaxfluid.paddle.program import _dynamic
from jaxfluid.paddle.program._apply import DRAWS, State, Values, describe
from jaxfluid.paddle.program._frozen import Frozen, freeze, thaw
from jaxfluid.paddle.program._plan import Apply, Control, CustomGradient, Move, Scan, Stage, Step
from jaxfluid.paddle.program._sizes import Bounded, Sizes, Stuck, is_free, is_symbol, symbols_in

Path = tuple[int, ...]
_MOST_UNROLLED_STEPS = 1000
_FEW_STEPS = 4  # as many as are unrolled where that is not needed for a gradient
_SIZES = "@sizes of "  # those of the variables of a loop, after its last step
_WORDS = ("", "@high", "@low")  # the ends of the names under which a 64-bit variable is carried


class Run(State):
    """One call of a program."""

    def block(self, steps: Sequence[Step], path: Path = ()) -> None:
        """Runs `steps`, or what is left of them at the `path` of a `Stuck`."""
        for index in range(path[0] if path else 0, len(steps)):
            step, inner, path = steps[index], path[1:], ()
            try:
                if isinstance(step, Apply):
                    self.apply(step)
                elif isinstance(step, Move):
                    self.values.update({t: self.values.get(s) for t, s in step.sources.items()})
                elif isinstance(step, Scan):
                    self._scan(step)
                elif isinstance(step, CustomGradient):
                    self._custom_gradient(step)
                elif isinstance(step, Stage):
                    self._stage(step, inner)
                elif len(step.blocks) == 2:
                    self._branch(step, inner)
                else:
                    self._loop(step, inner)
            except Stuck as stuck:
                if not stuck.path and not isinstance(step, Move | Stage):
                    stuck.live = step.live
                stuck.path = (index, *stuck.path)
                raise

    def _stage(self, step: Stage, path: Path) -> None:
        """A stage that has to be cut into pieces is not recomputed."""
        freed: set[str] = set()

        def traced() -> Frozen:
            inner = self._copy(self.values)
            inner.block(step.body)
            freed.update(self.values.keys() - inner.values.keys())
            new = {n: x for n, x in inner.values.items() if x is not self.values.get(n, inner)}
            return freeze(new, inner.sizes)

        if not (path or _compat.is_untraced() or jax.config.values["jax_disable_jit"]):
            with contextlib.suppress(Stuck):
                values, sizes = thaw(jax.checkpoint(traced)(), {})
                self.sizes.update(sizes | self.sizes)
                self.values.update(values)
                for name in freed:
                    del self.values[name]
                return
        self.block(step.body, path)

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
                run.values[name] = run.select(condition, [no[name], yes[name]], name)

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
            return {name: self.values.get(name) for name in (*step.carried, DRAWS)}
        return self._part(step, lambda run: run.block(step.blocks[side]), is_taken)

    def _part(
        self, step: Control, work: Callable[["Run"], None], condition: jax.Array | None = None
    ) -> Values:
        """The carried variables after `work`, which leaves nothing in the trace if it is stuck."""

        def traced() -> Frozen:
            work(inner := self._copy(self.values))
            return freeze({n: inner.values.get(n) for n in (*step.carried, DRAWS)}, inner.sizes)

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

        for name in sorted({*step.carried, DRAWS} & step.live - {step.condition} | {DRAWS}):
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
                if name not in state or describe(state[name]) != describe(types[name]):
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
                    zip((*step.previous, DRAWS, *step.inputs), (*states, *rows), strict=True)
                )
                after = Run(self.plan, inputs | given, self.training, self.key)
                after.block(step.body)
                new = [on_device(after.values[n], n) for n in (*step.states, DRAWS, *step.outputs)]
                return new[: len(states)], new[len(states) :]

            start = [on_device(inputs[name], name) for name in (*step.initial, DRAWS)]
            rows = [on_device(inputs[name], name) for name in step.inputs]
            last, outputs = _faults.hoisted(
                lambda: jax.lax.scan(advance, start, rows, reverse=step.reverse)
            )
            return [last[-1], *outputs]

        inputs = {name: self.values[name] for name in (*step.reads, DRAWS)}
        if self.check_symbols(list(inputs.values())):
            results = _dynamic.traced(scan, inputs, self.sizes)
        else:
            results = scan({name: _dynamic.plain(value) for name, value in inputs.items()})
        self.values.update(zip((DRAWS, *step.outputs), results, strict=True))

    def _custom_gradient(self, step: CustomGradient) -> None:
        given = {name: self.values[name] for name in step.reads}
        if symbols := symbols_in(list(given.values())):
            raise Stuck("a PyLayer's backward needs sizes that the data decides", exact=symbols)
        given = {name: _wide.narrow(_dynamic.plain(value)) for name, value in given.items()}
        traced = {name: value for name, value in given.items() if _dynamic.is_traced(value)}
        known = {name: value for name, value in given.items() if name not in traced}

        def no_key() -> jax.Array:
            raise CaptureError("a PyLayer's backward cannot draw random numbers")

        def backward(traced: Values, cotangents: list[Any]) -> tuple[Any, None, None]:
            values = known | traced | dict(zip(step.cotangents, cotangents, strict=True))
            after = Run(self.plan, values | {DRAWS: np.int32(0)}, self.training, no_key)
            after.block(step.body)
            pairs = zip(step.inputs, step.gradients, strict=True)
            found = [on_device(after.values[g]).reshape(values[x].shape) for x, g in pairs]
            return found, None, None

        copied = jax.custom_vjp(lambda inputs, values, traced: values)
        copied.defvjp(lambda inputs, values, traced: (values, traced), backward)
        inputs, values = ([on_device(given[n]) for n in ns] for ns in (step.inputs, step.values))
        self.values.update(zip(step.outputs, copied(inputs, values, traced), strict=True))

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
        for name in (*step.carried, DRAWS):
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
    raise Stuck(f"the data decides whether {name} is {describe(like)} or {describe(kind)}")


def _zeros(like: Any) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype)
