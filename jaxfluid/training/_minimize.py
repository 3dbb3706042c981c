"""The training step, in the order in which a batch reaches the optimizer.

`minimize` makes a `TrainStep`, which checks and places each call's arguments on the host. It then
calls the compiled `_Step.train_step`, which takes the gradient of `_forward` and gives it to
`_Step._update`. `TrainStep.accumulate` compiles those two halves apart, and repeats the first.
"""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from jax.extend import core
from jax.typing import ArrayLike

from jaxfluid import _faults, _pytrees, sharding
from jaxfluid._faults import Fault
from jaxfluid._jaxprs import bind, interpret
from jaxfluid._pytrees import Packed, PyTree
from jaxfluid._repr import counted, outline
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidError, JaxfluidWarning
from jaxfluid.jit import Convert, Guards, compiling, flow, is_tracing_for_jit, with_fewer_transposes
from jaxfluid.nn import StateDict, checked_inputs, run, upgrade_keys
from jaxfluid.optimizer import (
    OptimizerState,
    SparseTransformation,
    adopt_state,
    has_average,
    unwrapped,
)
from jaxfluid.sparse import apply_updates, densify, is_selected_rows, value_grad_and_reach
from jaxfluid.training import _accumulate
from jaxfluid.training._accumulate import Part, Reached
from jaxfluid.training._loss import Loss, with_method
from jaxfluid.training._state import TrainState, check_optimizer, was_donated

# What a call passes to the loss function, by position and by name.
_Batch = tuple[tuple[PyTree, ...], dict[str, PyTree]]


def minimize(
    model: object,
    loss_fn: Callable[..., PyTree],
    optimizer: optax.GradientTransformation,
    *,
    has_aux: bool | None = False,
    donate: bool = True,
    max_loop_steps: int | None = None,
    defer_plateau: bool = False,
    mesh: sharding.MeshLike = None,
) -> "TrainStep":
    """Compile one training step: the loss, its gradient and the optimizer's update.

    Args:
        model: A model or a program. It runs with a fresh random key each step, and in train mode
            unless it came from `program.eval()`. `net(...)` runs a program's `method`.
        loss_fn: From `(net, *batch)` to a scalar, where `net` is the model bound to the state.
        optimizer: Any optax transform. Those of `jf.optimizer` update sparse tables row by row.
            They refuse a state with another rate or schedule than their own, unless
            `jf.optimizer.with_schedule` set it.
        has_aux: If True, `loss_fn` returns `(loss, aux)` and the step `(state, (loss, aux))`.
            None accepts either kind of `loss_fn`, with None for a missing `aux`.
        donate: Lets the step reuse the state's memory, after which the old state is gone.
            Without it every step copies the tables.
        max_loop_steps: As for `to_static`. A loop that reaches it is a fault; see `TrainStep`.
        defer_plateau: The optimizer gets each step's loss as `value=`. If True, a plateau schedule
            of `jf.optimizer` ignores it and waits for `jf.optimizer.report_metric`.
        mesh: The devices that share each batch; see `jf.sharding.Layout`. By default those that the
            state is on, or else all. The batch, the loss and batch norm are the global ones.

    Returns:
        The step, to call as `state, loss = step(state, *batch)`.

    Example:
        >>> model, optimizer, key = nn.Linear(1, 1), jf.optimizer.SGD(0.25), jax.random.key(0)
        >>> state = jf.TrainState.create(*jf.init(model, key), optimizer, key)
        >>> step = jf.minimize(model, lambda net, x, y: F.mse_loss(net(x), y), optimizer)
        >>> x = jnp.array([[-1.0], [1.0]])
        >>> for _ in range(20):
        ...     state, loss = step(state, x, 3 * x)
        >>> round(state.params["weight"].item(), 2)
        3.0
    """
    check_optimizer(optimizer)
    step = _Step(Loss(model, loss_fn, max_loop_steps), optimizer, has_aux, defer_plateau)
    return TrainStep(step, donate=donate, mesh=mesh)


class TrainStep:
    """`state, loss = step(state, *batch)`, as `jf.minimize` returns it.

    The batch is whatever arrays the loss function takes, and `loss` is a scalar `[]`.

    A step that meets a fault, such as an id outside its table, leaves the state as it was and
    returns a loss of NaN. The next call raises the error, so that no call waits for its own step;
    `check` raises it at once. The error's `state` is the state to go on from.
    """

    def __init__(self, step: "_Step", *, donate: bool, mesh: sharding.MeshLike) -> None:
        self._step, self._model, self._donates = step, step.loss.model, donate
        self._compiled = jax.jit(
            step.train_step, static_argnums=4, donate_argnums=(0,) if donate else ()
        )
        self._compiled_part = jax.jit(step.part, static_argnums=5)
        self._compiled_finish = jax.jit(step.finish, donate_argnums=(0,) if donate else ())
        self._mesh, self._layout = mesh, sharding.as_layout(mesh)
        self._is_trivial = self._layout.is_trivial
        self._placed_as: object = None
        self._returned: Callable[[], TrainState | None] = lambda: None
        self._unchecked: tuple[Fault, TrainState] | None = None

    def __repr__(self) -> str:
        donation = f"{'donates' if self._donates else 'keeps'} the old state"
        traced = f"{counted(self._step.trace_count, 'signature')} traced"
        return outline(f"TrainStep of {self._step.loss.name}, {donation}, {traced}")

    def __call__(
        self, state: TrainState, /, *batch: PyTree, **named: PyTree
    ) -> tuple[TrainState, PyTree]:
        """The next state, and the loss `[]` before the update; with `has_aux`, `(loss, aux)`."""
        return self._call(state, [(batch, named)], None)

    def accumulate(
        self,
        state: TrainState,
        batches: Sequence[PyTree],
        weights: Sequence[float] | None = None,
    ) -> tuple[TrainState, list[PyTree]]:
        """One step on the mean gradient of several batches, which run one after another.

        Sparse tables stay sparse, and the optimizer sees one gradient. Each batch has a random key
        of its own, and updates the buffers for the next.

        Args:
            state: As for a call.
            batches: A list, of batches of any sizes. Each is a tuple of the loss's arguments.
            weights: How much each batch counts; by default the rows of its first array. For a loss
                that is a mean over tokens, give the numbers of those.

        Returns:
            The next state, and for each batch its loss, or with `has_aux` its `(loss, aux)`.
        """
        is_list = isinstance(batches, list | tuple) and len(batches) > 0
        if not (is_list and all(isinstance(batch, list | tuple) for batch in batches)):
            raise ArgumentTypeError(
                "accumulate takes a list of one or more batches, each a tuple of the loss's "
                "arguments: step.accumulate(state, [(x1, y1), (x2, y2)])."
            )
        shares = _accumulate.shares_of(batches, weights)
        return self._call(state, [(tuple(batch), {}) for batch in batches], shares)

    def _call(
        self, state: TrainState, batches: list[_Batch], shares: Sequence[ArrayLike] | None
    ) -> tuple[TrainState, PyTree]:
        if not isinstance(state, TrainState):
            raise ArgumentTypeError(
                f"A step takes a jf.TrainState first, not {type(state).__name__}. Make one with "
                "jf.TrainState.create(params, buffers, optimizer, key)."
            )
        if was_donated(state):
            raise ArgumentError(
                "This state was donated to an earlier step. Go on from the state that the step "
                "returned (state, loss = step(state, ...)), or pass donate=False to jf.minimize."
            )
        try:
            for i, (batch, named) in enumerate(batches):
                batch = checked_inputs(self._model, batch, "batch")
                batches[i] = batch, checked_inputs(self._model, named, "batch")
            return self._dispatch(state, batches, shares)
        except JaxfluidError as error:
            if error.state is None:  # raised before the step ran, so nothing was donated
                error.state = state
            raise

    def check(self) -> None:
        """Wait for the latest step, and raise its fault if it met one. Call it after the last."""
        if self._unchecked is not None:
            self._raise(*self._unchecked)

    def lower(self, state: TrainState, /, *batch: PyTree, **named: PyTree) -> jax.stages.Lowered:
        """The step lowered for these shapes, to read its HLO or its memory analysis."""
        state, inputs = self._adopted(state), (batch, named)
        if not self._is_trivial:
            state, inputs = self._place(state, inputs)
        return self._compiled.lower(*self._arguments(state, None, inputs))

    def _dispatch(
        self, state: TrainState, batches: list[_Batch], shares: Sequence[ArrayLike] | None
    ) -> tuple[TrainState, PyTree]:
        if state is not self._returned():
            if self._unchecked is not None:
                self._raise(self._unchecked[0], state)
            state = self._adopted(state)
        if not self._is_trivial:
            state, batches = self._place(state, batches)
            sharding.block_on_cpu_devices(state.step)
        earlier = None if self._unchecked is None else self._unchecked[0]
        arguments = self._arguments(state, earlier, batches[0])
        with compiling():
            if shares is None:
                new, result, fault = self._compiled(*arguments)
            else:
                new, result, fault = self._accumulated(*arguments[:3], batches, shares)
        if fault is not None and not isinstance(fault.code, jax.core.Tracer):
            fault.code.copy_to_host_async()  # or the next call would wait for a round trip
        new = new.replace(buffers=state.buffers | new.buffers)
        self._returned = weakref.ref(new)
        if earlier is not None:
            self._raise(earlier, new)  # after a fault, this step changed nothing either
        if fault is not None and isinstance(fault.code, jax.core.Tracer):
            result = _faults.report(fault, result)
        elif fault is not None:
            self._unchecked = fault, new
        return new, result.unpack()

    def _accumulated(
        self,
        state: TrainState,
        buffers: StateDict,
        halted: jax.Array,
        batches: list[_Batch],
        shares: Sequence[ArrayLike],
    ) -> tuple[TrainState, Packed, Fault | None]:
        """Each batch is a call of its own, so that only one's activations are ever in memory."""
        weights, version = state.replace(opt_state=None), self._step.guards.version()
        sums: StateDict = {}
        changed: StateDict = {}
        parts, auxes = [], []
        for index, (batch, share) in enumerate(zip(batches, shares, strict=True)):
            dense, part, aux, written = self._compiled_part(
                weights, buffers | changed, _pytrees.pack(batch), index, share, version
            )
            sums = _accumulate.add_dense(sums, dense) if sums else dense
            del dense
            sharding.block_on_cpu_devices(part.loss)
            changed |= written
            parts.append(part)
            auxes.append(aux.unpack())
        parts = _accumulate.of_equal_length(parts)
        state, losses, fault = self._compiled_finish(state, buffers, halted, changed, sums, parts)
        results = losses if self._step.has_aux is False else list(zip(losses, auxes, strict=True))
        return state, _pytrees.pack(results), fault

    def _adopted(self, state: TrainState) -> TrainState:
        """A state from elsewhere, such as a file, in this model's and this optimizer's form."""
        state, optimizer = upgrade_keys(self._model, state), self._step.optimizer
        opt_state = adopt_state(optimizer, state.opt_state, state.params, steps=state.step)
        has_average(opt_state)  # refuses one that could not follow the weights
        return state.replace(opt_state=opt_state)

    def _place(self, state: TrainState, batch: PyTree) -> tuple[TrainState, PyTree]:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, batch))):
            return state, batch
        if _placement(state) != self._placed_as:  # not what the last step returned
            self._layout = sharding.as_layout(self._mesh, like=state)
            state = self._layout.place(state, self._model.variables.sparse_tables)
            self._placed_as = _placement(state)
        return state, sharding.place_batch(batch, self._layout)

    def _arguments(
        self, state: TrainState, earlier: Fault | None, batch: _Batch
    ) -> tuple[TrainState, StateDict, jax.Array, Packed, int]:
        # Buffers stay out of the donation and, unless the step changes them, out of the result, so
        # a read-only table may share its memory with the caller.
        halted = _zero_beside(state.step) if earlier is None else earlier.code
        version = self._step.guards.version()
        return state.replace(buffers={}), state.buffers, halted, _pytrees.pack(batch), version

    def _raise(self, fault: Fault, state: TrainState) -> None:
        self._unchecked = None
        if (error := fault.error()) is not None:
            error.state = state
            error.add_note(
                "The training step that met this changed nothing, and nor did any call after it. "
                "Go on from error.state."
            )
            raise error


def _placement(state: TrainState) -> object:
    leaves, structure = jax.tree.flatten(state)
    return structure, [getattr(leaf, "sharding", None) for leaf in leaves]


def _zero_beside(step: object) -> jax.Array:
    """An int32 0 that is placed as a step's results are, so that both compile the same program."""
    if isinstance(step, jax.core.Tracer) or not isinstance(step, jax.Array):
        return jnp.zeros((), jnp.int32)
    return _zero(step.sharding if step.committed else None)


@functools.lru_cache(maxsize=16)
def _zero(device: jax.sharding.Sharding | None) -> jax.Array:
    with jax.ensure_compile_time_eval():
        return jnp.zeros((), jnp.int32, device=device)


class _Step:
    """The traced part of a step.

    It does not refer to its `TrainStep`, since a cycle would delay freeing the compiled code.
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        has_aux: bool | None,
        defer_plateau: bool,
    ) -> None:
        self.loss, self.optimizer, self.trace_count = loss, optimizer, 0
        self.guards = Guards(loss.function, loss.model.module, loss.method)
        self._gradient = value_grad_and_reach(
            functools.partial(_forward, loss, has_aux),
            has_aux=True,
            tables=loss.model.variables.sparse_tables,
        )
        self.has_aux, self._warned = has_aux, False
        self._extra_args: dict[str, object] = {"defer_plateau": True} if defer_plateau else {}

    def train_step(
        self,
        state: TrainState,
        buffers: StateDict,
        halted: jax.Array,
        inputs: Packed,
        _version: int,
    ) -> tuple[TrainState, Packed, Fault | None]:
        """The next state, the loss and any fault. `halted` is the code of the step before's."""
        mesh = sharding.mesh_of(state)
        with self.guards.tracing():
            key, step_key = jax.random.split(state.key)
            gradient, aux, changed = self._differentiate(state, buffers, step_key, inputs)
            state, skip = self._advance(state, buffers, halted, key, changed, *gradient)
        _, _, loss, fault = gradient
        loss = loss if skip is None else jnp.where(skip, jnp.nan, loss)
        result = _pytrees.pack(loss if self.has_aux is False else (loss, aux.unpack()))
        self.trace_count += is_tracing_for_jit()
        return sharding.constrain_sharding((state, result, fault), mesh)

    def part(
        self,
        state: TrainState,
        buffers: StateDict,
        inputs: Packed,
        index: jax.Array,
        share: jax.Array,
        _version: int,
    ) -> tuple[StateDict, Part, Packed, StateDict]:
        """What batch `index` of a step adds to it, its aux, and the buffers that it changed."""
        with self.guards.tracing():
            key = jax.random.fold_in(jax.random.split(state.key)[1], index)
            gradient, aux, changed = self._differentiate(state, buffers, key, inputs)
        dense, part = _accumulate.weighted(state.params, *gradient, share)
        self.trace_count += is_tracing_for_jit()
        return sharding.constrain_sharding((dense, part, aux, changed), sharding.mesh_of(state))

    def finish(
        self,
        state: TrainState,
        buffers: StateDict,
        halted: jax.Array,
        changed: StateDict,
        sums: StateDict,
        parts: list[Part],
    ) -> tuple[TrainState, list[jax.Array], Fault | None]:
        """The state after a step of these `parts`, the loss of each, and any fault."""
        mesh, key = sharding.mesh_of(state), jax.random.split(state.key)[0]
        gradient = _accumulate.combined(state.params, sums, parts)
        state, skip = self._advance(state, buffers, halted, key, changed, *gradient)
        losses = [p.loss if skip is None else jnp.where(skip, jnp.nan, p.loss) for p in parts]
        return sharding.constrain_sharding((state, losses, gradient[-1]), mesh)

    def _differentiate(
        self, state: TrainState, buffers: StateDict, key: jax.Array, inputs: Packed
    ) -> tuple[tuple[StateDict, Reached, jax.Array, Fault | None], Packed, StateDict]:
        """A batch's gradients, their reach, its loss and fault; its aux; the changed buffers."""
        mesh = sharding.mesh_of(state)
        batch = sharding.share_batch(inputs.unpack(), mesh)
        reached: Reached = {}

        def gradient() -> PyTree:
            *results, reaches = self._gradient(sharding.unpad(state.params), buffers, key, batch)
            reached.update(reaches())
            return *results, {k: x for k, x in reached.items() if not isinstance(x, bool)}

        results = with_fewer_transposes(gradient) if mesh is None else gradient()
        (loss, (aux, changed, fault)), grads, by_data = results
        # Every device gets all the rows of a sparse gradient. Otherwise each would add its own
        # to a table, and XLA would sum whole tables.
        grads = {
            name: sharding.constrain_sharding(grad, mesh) if is_selected_rows(grad) else grad
            for name, grad in grads.items()
        }
        return (grads, reached | by_data, loss, fault), aux, changed

    def _advance(
        self,
        state: TrainState,
        buffers: StateDict,
        halted: jax.Array,
        key: jax.Array,
        changed: StateDict,
        grads: StateDict,
        reached: Reached,
        loss: jax.Array,
        fault: Fault | None,
    ) -> tuple[TrainState, jax.Array | None]:
        """The next state, and whether a fault has left it as it was; None if none can."""
        skip = None if fault is None else (fault.code != 0) | (halted != 0)
        params, opt_state = self._update(grads, reached, state, loss, skip)
        rest = changed, key, state.step + 1
        if skip is not None:
            before = {name: buffers[name] for name in changed}, state.key, state.step
            rest = jax.tree.map(functools.partial(_unless, skip), rest, before)
        state = state.replace(
            params=params, opt_state=opt_state, buffers=rest[0], key=rest[1], step=rest[2]
        )
        return state, skip

    def _update(
        self,
        grads: StateDict,
        reached: Reached,
        state: TrainState,
        loss: jax.Array,
        skip: jax.Array | None,
    ) -> tuple[StateDict, optax.OptState]:
        """The next params and optimizer state, or the old ones if `skip` is true."""
        old, optimizer = (state.params, state.opt_state), self.optimizer
        is_ours = isinstance(inner := unwrapped(state.opt_state), OptimizerState)
        if isinstance(optimizer, SparseTransformation) or (is_ours and inner is not old[1]):
            # A sharded table is updated with its padding. Padding it anew would touch every row.
            grads = {key: _padded_like(state.params[key], grad) for key, grad in grads.items()}
            params, moments = jax.tree.map(_with_padding, old, is_leaf=sharding.is_row_sharded)
        else:
            self._warn_if_sparse(grads)
            optimizer = optax.with_extra_args_support(optimizer)
            (params, moments), grads = sharding.unpad(old), densify(grads)
        if skip is not None:
            grads = {key: _without_rows(grad, skip) for key, grad in grads.items()}
        extra = self._extra_args | ({"reached": reached} if is_ours else {})
        if has_average(moments):
            extra["skip"] = skip
        tables: dict[str, tuple[int, ...]] = {}  # the shapes of those that are updated by row

        def apply() -> tuple[StateDict, optax.OptState]:
            updates, new = optimizer.update(grads, moments, params, value=loss, **extra)
            tables.update({k: params[k].shape for k in params if is_selected_rows(updates[k])})
            return apply_updates(params, updates), new

        if skip is None:
            return sharding.pad_like(old, apply())
        jaxpr, shapes = jax.make_jaxpr(apply, return_shape=True)()
        # A skipped step gives these tables and their moments no rows. To choose between old and
        # new would read them all.
        olds = [
            None if any(tables.get(getattr(p, "key", "")) == jnp.shape(x) for p in path) else x
            for path, x in jax.tree.leaves_with_path((params, moments))
        ]
        chosen = _results_unless(skip, jaxpr, olds)
        return sharding.pad_like(old, jax.tree.unflatten(jax.tree.structure(shapes), chosen))

    def _warn_if_sparse(self, grads: StateDict) -> None:
        tables = [key for key, grad in grads.items() if is_selected_rows(grad)]
        if tables and not self._warned:
            self._warned = True
            warnings.warn(
                f"The optimizer is a stock optax transform, so {', '.join(tables)} gets a dense "
                "gradient and each step touches every row. An optimizer of jf.optimizer updates "
                "only the rows present. So does jf.optimizer.lazy(transform), which refuses a "
                "transform that needs the whole table or that accumulates gradients.",
                JaxfluidWarning,
                stacklevel=2,
            )


def _forward(
    loss: Loss,
    has_aux: bool | None,
    params: StateDict,
    buffers: StateDict,
    key: jax.Array,
    batch: _Batch,
) -> tuple[jax.Array, tuple[Packed, StateDict, Fault | None]]:
    """The loss of `batch`, then its aux, the buffers that it changed, and its fault."""

    def attempt(convert: Convert) -> tuple[PyTree, StateDict]:
        # A copy of the containers, in case a first attempt changes a list.
        args, named = _pytrees.tree_map(lambda leaf: leaf, batch)

        def call(net: object) -> PyTree:
            return convert(loss.function)(with_method(net, loss.method, convert), *args, **named)

        return run(loss.model, params, buffers, call, loss.training, key)

    with loss.explaining_arguments(*batch):
        captured, fault = _faults.collect(lambda: flow.capture(attempt, loss.max_loop_steps))
    result, changed = captured
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux is not None and is_pair != has_aux:
        expected = "(loss, aux), as has_aux is True" if has_aux else "a loss, or set has_aux=True"
        raise ArgumentTypeError(f"loss_fn must return {expected}.")
    value, aux = result if is_pair else (result, None)
    return value, (_pytrees.pack(aux), changed, fault)


# Leaving the state as it was after a fault.


def _results_unless(
    skip: jax.Array, jaxpr: core.ClosedJaxpr, olds: list[jax.Array | None]
) -> list[jax.Array]:
    """The results of `jaxpr`, or if `skip` the `olds` that are not None.

    Each is chosen as soon as it is computed. Were the weights to read a moment from before the
    choice, XLA could not update that moment in place, and would copy it in every step.
    """
    pairs = zip(jaxpr.jaxpr.outvars, olds, strict=True)
    early = {id(variable): old for variable, old in pairs if old is not None}
    chosen: set[tuple[int, int]] = set()

    def rule(eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        results = bind(eqn, inputs)
        for i, variable in enumerate(eqn.outvars):
            if (old := early.get(id(variable))) is not None:
                results[i] = _unless(skip, results[i], old)
                chosen.add((id(results[i]), id(old)))
        return results

    return [
        new if old is None or (id(new), id(old)) in chosen else _unless(skip, new, old)
        for new, old in zip(interpret(jaxpr, [], rule), olds, strict=True)
    ]


def _unless(skip: jax.Array, after: jax.Array, before: jax.Array) -> jax.Array:
    """The array `after`, or if `skip` the array `before`, with the type of `after`."""
    if after is before or jnp.shape(after) != jnp.shape(before):
        return after
    if jnp.result_type(after) != jnp.result_type(before):
        before = jnp.asarray(before, jnp.result_type(after))
    return jax.lax.select(skip, before, after)


def _without_rows(grad: PyTree, skip: jax.Array) -> PyTree:
    if not is_selected_rows(grad):
        return grad
    return dataclasses.replace(grad, rows=jnp.where(skip, grad.height, grad.rows))


# Tables that are sharded by row, and so padded.


def _with_padding(leaf: PyTree) -> PyTree:
    return leaf.array if sharding.is_row_sharded(leaf) else leaf


def _padded_like(param: PyTree, grad: PyTree) -> PyTree:
    if not sharding.is_row_sharded(param):
        return grad
    height = len(param.array)
    if not is_selected_rows(grad):
        return sharding.pad_rows(grad, height)
    rows = jnp.where(grad.rows < grad.height, grad.rows, height)
    return dataclasses.replace(grad, rows=rows, height=height)
