"""The compiled training step."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as linen
import jax
import optax

from jaxfluid._checks import optional_number
from jaxfluid._repr import counted, outline
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.jit import flow
from jaxfluid.jit._eager import compiling, is_tracing_for_jit
from jaxfluid.jit._loss_fn import check_loss_fn, explaining_arguments
from jaxfluid.jit._program import PartialProgram, as_model
from jaxfluid.jit._state import TrainState, was_donated
from jaxfluid.jit._update import check_optimizer, updater
from jaxfluid.nn._apply import run
from jaxfluid.nn._variables import layout
from jaxfluid.sharding import MeshLike, place_batch, unpad
from jaxfluid.sharding._layout import as_layout
from jaxfluid.sharding._pace import keep_pace
from jaxfluid.sharding._traced import mesh_of, settle, share_batch
from jaxfluid.sparse import is_selected_rows, value_and_grad
from jaxfluid.utils import check_integers


class TrainStep:
    """`state, loss = step(state, *batch)`, as `jf.minimize` returns it.

    The batch is whatever arrays the loss function takes, and `loss` is a scalar `[]`.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        *,
        name: str,
        donate: bool,
        mesh: MeshLike,
        tables: Collection[str],
    ) -> None:
        traces = self._traces = {"count": 0}

        @functools.wraps(step)
        def counting(*args: Any, **named: Any) -> Any:
            # It does not refer to self: a cycle would delay freeing the compiled steps.
            result = step(*args, **named)
            traces["count"] += is_tracing_for_jit()
            return result

        self._compiled = jax.jit(counting, donate_argnums=(0,) if donate else ())
        self._name, self._donates = name, donate
        self._mesh, self._tables, self._layout = mesh, tables, as_layout(mesh)
        self._is_trivial = self._layout.is_trivial
        self._placed_as: Any = None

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
        check_integers(batch, "batch")
        check_integers(named, "batch")
        if not self._is_trivial:
            state, (batch, named) = self._place(state, (batch, named))
            keep_pace(state.step)
        # Buffers stay out of the donation and, unless the step changes them, out of the result, so
        # a read-only table may share its memory with the caller.
        with compiling():
            new, result = self._compiled(state.replace(buffers={}), state.buffers, *batch, **named)
        return new.replace(buffers=state.buffers | new.buffers), result

    def lower(self, state: TrainState, /, *batch: Any, **named: Any) -> jax.stages.Lowered:
        """The step lowered for these shapes, to read its HLO or its memory analysis."""
        if not self._is_trivial:
            state, (batch, named) = self._place(state, (batch, named))
        return self._compiled.lower(state.replace(buffers={}), state.buffers, *batch, **named)

    def _place(self, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, batch))):
            return state, batch
        if _placement(state) != self._placed_as:  # not what the last step returned
            self._layout = as_layout(self._mesh, like=state)
            state = self._layout.place(state, self._tables)
            self._placed_as = _placement(state)
        return state, place_batch(batch, self._layout)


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
        model: a module or a program. It runs in train mode, with a fresh random key each step.
        loss_fn: `(net, *batch)` to a scalar `[]`, where `net` is the model bound to the state.
        optimizer: any optax transform. Those of `jf.optimizer` update sparse tables row by row.
            Their learning rate comes from the state, so from the optimizer that the state was
            created with; `jf.optimizer.with_schedule` changes it.
        has_aux: if True, `loss_fn` returns `(loss, aux)` and the step `(state, (loss, aux))`.
            None accepts either kind of `loss_fn`, with None for a missing `aux`.
        donate: let the step reuse the state's memory, after which the old state is gone.
            Without it every step copies the tables.
        max_loop_steps: as for `to_static`. A loop that reaches it makes the loss NaN.
        defer_plateau: the optimizer gets each step's loss as `value=`. If True, a plateau schedule
            of `jf.optimizer` ignores it and waits for `jf.optimizer.report_metric`.
        mesh: the devices that share each batch; see `jf.sharding.Layout`. By default those that the
            state is on, or else all. The batch, the loss and batch norm are the global ones.
    """
    check_optimizer(optimizer)
    check_loss_fn(loss_fn)
    module = as_model(model)
    if max_loop_steps is None and isinstance(model, PartialProgram):
        max_loop_steps = model.max_loop_steps
    max_loop_steps = optional_number("max_loop_steps", max_loop_steps)

    def loss_of(params: Any, buffers: Any, key: jax.Array, batch: Any, named: Any) -> Any:
        def body(convert: Any) -> Any:
            def call(net: Any) -> Any:
                return convert(loss_fn)(net, *batch, **named)

            return run(module, params, buffers, call, True, key)

        with explaining_arguments(loss_fn, batch, named):
            result, changed = flow.capture(body, max_loop_steps).result
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if has_aux is not None and is_pair != has_aux:
            expected = (
                "(loss, aux), as has_aux is True" if has_aux else "a loss, or set has_aux=True"
            )
            raise ArgumentTypeError(f"loss_fn must return {expected}.")
        loss, aux = result if is_pair else (result, None)
        return loss, (aux, changed)

    tables = layout(module).sparse_tables
    gradient = value_and_grad(loss_of, has_aux=True, tables=tables)
    update = updater(optimizer)
    deferral = {"defer_plateau": True} if defer_plateau else {}

    def train_step(state: TrainState, buffers: Any, /, *batch: Any, **named: Any) -> Any:
        key, step_key = jax.random.split(state.key)
        devices = mesh_of(state)
        batch, named = share_batch((batch, named), devices)
        params = unpad(state.params)
        (loss, (aux, changed)), grads = gradient(params, buffers, step_key, batch, named)
        # Every device gets all the rows of a sparse gradient. Otherwise each would add its own
        # to a table, and XLA would sum whole tables.
        grads = {k: settle(g, devices) if is_selected_rows(g) else g for k, g in grads.items()}
        params, opt_state = update(grads, state.opt_state, state.params, value=loss, **deferral)
        state = state.replace(
            params=params,
            buffers=changed,
            opt_state=opt_state,
            key=key,
            step=state.step + 1,
        )
        return settle((state, loss if has_aux is False else (loss, aux)), devices)

    name = f"{type(module).__name__} with {getattr(loss_fn, '__name__', type(loss_fn).__name__)}"
    return TrainStep(train_step, name=name, donate=donate, mesh=mesh, tables=tables)
