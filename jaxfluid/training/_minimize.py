"""The compiled training step."""

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
import optax

from jaxfluid import _faults, _pytrees
from jaxfluid._checks import optional_number
from jaxfluid._inputs import checked_inputs
from jaxfluid._repr import counted, outline
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidError
from jaxfluid.jit import (
    Guards,
    PartialProgram,
    as_model,
    compiling,
    flow,
    is_tracing_for_jit,
    trains_in_train_mode,
)
from jaxfluid.nn import Method, bound_method, layout, run, upgrade_keys
from jaxfluid.optimizer import adopt_state
from jaxfluid.sharding import (
    MeshLike,
    as_layout,
    block_on_cpu_devices,
    constrain_sharding,
    mesh_of,
    place_batch,
    share_batch,
    unpad,
)
from jaxfluid.sparse import is_selected_rows, value_and_grad
from jaxfluid.training._loss_fn import check_loss_fn, explaining_arguments
from jaxfluid.training._state import TrainState, was_donated
from jaxfluid.training._update import check_optimizer, unless, updater


class TrainStep:
    """`state, loss = step(state, *batch)`, as `jf.minimize` returns it.

    The batch is whatever arrays the loss function takes, and `loss` is a scalar `[]`.

    A step that meets a fault, such as an id outside its table, leaves the state as it was and
    returns a loss of NaN. The next call raises the error, so that no call waits for its own step;
    `check` raises it at once. The error's `state` is the state to go on from.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        *,
        name: str,
        model: Any,
        guards: Guards,
        optimizer: optax.GradientTransformation,
        donate: bool,
        mesh: MeshLike,
        tables: Collection[str],
    ) -> None:
        traces = self._traces = {"count": 0}

        def counting(state: Any, buffers: Any, halted: Any, inputs: Any, _version: int) -> Any:
            # It does not refer to self: a cycle would delay freeing the compiled steps.
            with guards.tracing():
                result = step(state, buffers, halted, inputs)
            traces["count"] += is_tracing_for_jit()
            return result

        counting.__name__, self._guards = step.__name__, guards
        self._compiled = jax.jit(counting, static_argnums=4, donate_argnums=(0,) if donate else ())
        self._name, self._optimizer, self._donates = name, optimizer, donate
        self._model = model
        self._returned: Callable[[], TrainState | None] = lambda: None
        self._mesh, self._tables, self._layout = mesh, tables, as_layout(mesh)
        self._is_trivial = self._layout.is_trivial
        self._placed_as: Any = None
        self._unchecked: tuple[_faults.Fault, TrainState] | None = None

    def __repr__(self) -> str:
        donation = f"{'donates' if self._donates else 'keeps'} the old state"
        traced = f"{counted(self._traces['count'], 'signature')} traced"
        return outline(f"TrainStep of {self._name}, {donation}, {traced}")

    def __call__(self, state: TrainState, /, *batch: Any, **named: Any) -> tuple[TrainState, Any]:
        """The next state, and the loss `[]` before the update; with `has_aux`, `(loss, aux)`."""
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
            return self._take(state, batch, named)
        except JaxfluidError as error:
            if error.state is None:  # raised before the step ran, so nothing was donated
                error.state = state
            raise

    def _take(self, state: TrainState, batch: Any, named: Any) -> tuple[TrainState, Any]:
        batch = checked_inputs(self._model, batch, "batch")
        named = checked_inputs(self._model, named, "batch")
        if state is not self._returned():
            if self._unchecked is not None:
                self._raise(self._unchecked[0], state)
            state = self._adopted(state)
        if not self._is_trivial:
            state, (batch, named) = self._place(state, (batch, named))
            block_on_cpu_devices(state.step)
        earlier = None if self._unchecked is None else self._unchecked[0]
        arguments = _arguments(state, earlier, batch, named)
        with compiling():
            new, result, fault = self._compiled(*arguments, self._guards.version())
        new = new.replace(buffers=state.buffers | new.buffers)
        self._returned = weakref.ref(new)
        if earlier is not None:
            self._raise(earlier, new)  # after a fault, this step changed nothing either
        if fault is not None and isinstance(fault.code, jax.core.Tracer):
            result = _faults.report(fault, result)
        elif fault is not None:
            self._unchecked = fault, new
        return new, result.unpack()

    def check(self) -> None:
        """Wait for the latest step, and raise its fault if it met one. Call it after the last."""
        if self._unchecked is not None:
            self._raise(*self._unchecked)

    def lower(self, state: TrainState, /, *batch: Any, **named: Any) -> jax.stages.Lowered:
        """The step lowered for these shapes, to read its HLO or its memory analysis."""
        state = self._adopted(state)
        if not self._is_trivial:
            state, (batch, named) = self._place(state, (batch, named))
        return self._compiled.lower(*_arguments(state, None, batch, named), self._guards.version())

    def _adopted(self, state: TrainState) -> TrainState:
        state = upgrade_keys(self._model, state)
        opt_state = adopt_state(self._optimizer, state.opt_state, state.params, steps=state.step)
        return state.replace(opt_state=opt_state)

    def _raise(self, fault: _faults.Fault, state: TrainState) -> None:
        self._unchecked = None
        if (error := fault.error()) is not None:
            error.state = state
            error.add_note(
                "The training step that met this changed nothing, and nor did any call after it. "
                "Go on from error.state."
            )
            raise error

    def _place(self, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, batch))):
            return state, batch
        if _placement(state) != self._placed_as:  # not what the last step returned
            self._layout = as_layout(self._mesh, like=state)
            state = self._layout.place(state, self._tables)
            self._placed_as = _placement(state)
        return state, place_batch(batch, self._layout)


def _arguments(
    state: TrainState, earlier: _faults.Fault | None, batch: Any, named: Any
) -> tuple[Any, ...]:
    # Buffers stay out of the donation and, unless the step changes them, out of the result, so a
    # read-only table may share its memory with the caller.
    halted = _zero_beside(state.step) if earlier is None else earlier.code
    return state.replace(buffers={}), state.buffers, halted, _pytrees.pack((batch, named))


def _zero_beside(step: Any) -> jax.Array:
    """An int32 0 that is placed as a step's results are, so that both compile the same program."""
    if isinstance(step, jax.core.Tracer) or not isinstance(step, jax.Array):
        return jnp.zeros((), jnp.int32)
    return _zero(step.sharding if step.committed else None)


@functools.lru_cache(maxsize=16)
def _zero(sharding: jax.sharding.Sharding | None) -> jax.Array:
    with jax.ensure_compile_time_eval():
        return jnp.zeros((), jnp.int32, device=sharding)


class _Running(functools.partial[Any]):
    """A bound model whose call runs another of its methods."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[0], name)


def running(net: linen.Module, method: Method, convert: Callable[[Any], Any]) -> Any:
    """What a loss function gets as `net`: the bound model, but with `method` as its call."""
    if method is None:
        return net
    run_method = convert(bound_method(net, method))
    return _Running(lambda _, /, *args, **kwargs: run_method(*args, **kwargs), net)


def _placement(state: TrainState) -> Any:
    leaves, structure = jax.tree.flatten(state)
    return structure, [getattr(leaf, "sharding", None) for leaf in leaves]


def minimize(
    model: linen.Module | PartialProgram,
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    has_aux: bool | None = False,
    donate: bool = True,
    max_loop_steps: int | None = None,
    defer_plateau: bool = False,
    mesh: MeshLike = None,
) -> TrainStep:
    """Compile one training step: `state, loss = step(state, *batch)`.

    Args:
        model: a module or a program. It runs with a fresh random key each step, and in train mode
            unless it came from `program.eval()`. `net(...)` runs a program's `method`.
        loss_fn: `(net, *batch)` to a scalar `[]`, where `net` is the model bound to the state.
        optimizer: any optax transform. Those of `jf.optimizer` update sparse tables row by row.
            They refuse a state with another rate or schedule than their own, unless
            `jf.optimizer.with_schedule` set it.
        has_aux: if True, `loss_fn` returns `(loss, aux)` and the step `(state, (loss, aux))`.
            None accepts either kind of `loss_fn`, with None for a missing `aux`.
        donate: let the step reuse the state's memory, after which the old state is gone.
            Without it every step copies the tables.
        max_loop_steps: as for `to_static`. A loop that reaches it is a fault; see `TrainStep`.
        defer_plateau: the optimizer gets each step's loss as `value=`. If True, a plateau schedule
            of `jf.optimizer` ignores it and waits for `jf.optimizer.report_metric`.
        mesh: the devices that share each batch; see `jf.sharding.Layout`. By default those that the
            state is on, or else all. The batch, the loss and batch norm are the global ones.
    """
    check_optimizer(optimizer)
    check_loss_fn(loss_fn)
    module, training = as_model(model), trains_in_train_mode(model)
    method = model.method if isinstance(model, PartialProgram) else None
    if max_loop_steps is None and isinstance(model, PartialProgram):
        max_loop_steps = model.max_loop_steps
    max_loop_steps = optional_number("max_loop_steps", max_loop_steps)

    def loss_of(params: Any, buffers: Any, key: jax.Array, batch: Any, named: Any) -> Any:
        def body(convert: Any) -> Any:
            def call(net: Any) -> Any:
                # A copy of the containers, in case a first attempt changes a list.
                args, kwargs = _pytrees.tree_map(lambda leaf: leaf, (batch, named))
                return convert(loss_fn)(running(net, method, convert), *args, **kwargs)

            return run(module, params, buffers, call, training, key)

        with explaining_arguments(loss_fn, batch, named):
            captured, fault = _faults.collect(lambda: flow.capture(body, max_loop_steps))
        result, changed = captured
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if has_aux is not None and is_pair != has_aux:
            expected = (
                "(loss, aux), as has_aux is True" if has_aux else "a loss, or set has_aux=True"
            )
            raise ArgumentTypeError(f"loss_fn must return {expected}.")
        loss, aux = result if is_pair else (result, None)
        return loss, (_pytrees.pack(aux), changed, fault)

    tables = layout(module).sparse_tables
    gradient = value_and_grad(loss_of, has_aux=True, tables=tables)
    update = updater(optimizer)
    deferral = {"defer_plateau": True} if defer_plateau else {}

    def train_step(state: TrainState, buffers: Any, halted: jax.Array, inputs: Any) -> Any:
        key, step_key = jax.random.split(state.key)
        devices = mesh_of(state)
        batch, named = share_batch(inputs.unpack(), devices)
        params = unpad(state.params)
        (loss, (aux, changed, fault)), grads = gradient(params, buffers, step_key, batch, named)
        # Every device gets all the rows of a sparse gradient. Otherwise each would add its own
        # to a table, and XLA would sum whole tables.
        grads = {
            k: constrain_sharding(g, devices) if is_selected_rows(g) else g
            for k, g in grads.items()
        }
        skip = None if fault is None else (fault.code != 0) | (halted != 0)
        params, opt_state = update(
            grads, state.opt_state, state.params, skip, value=loss, **deferral
        )
        rest = changed, key, state.step + 1
        if skip is not None:
            before = {name: buffers[name] for name in changed}, state.key, state.step
            rest = jax.tree.map(functools.partial(unless, skip), rest, before)
            loss = jnp.where(skip, jnp.nan, loss)
        state = state.replace(
            params=params, opt_state=opt_state, buffers=rest[0], key=rest[1], step=rest[2]
        )
        result = _pytrees.pack(loss if has_aux is False else (loss, aux.unpack()))
        return constrain_sharding((state, result, fault), devices)

    name = f"{type(module).__name__} with {getattr(loss_fn, '__name__', type(loss_fn).__name__)}"
    return TrainStep(
        train_step,
        name=name,
        model=module,
        guards=Guards(loss_fn, module, method),
        optimizer=optimizer,
        donate=donate,
        mesh=mesh,
        tables=tables,
    )
