"""The compiled training step."""

import warnings
from collections.abc import Callable
from typing import Any

import flax.linen as linen
import jax
import optax

from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.jit import flow
from jaxfluid.jit._program import PartialProgram, as_model, checked_bound, compiling
from jaxfluid.jit._state import TrainState
from jaxfluid.nn._apply import run
from jaxfluid.nn._variables import layout
from jaxfluid.optimizer import SparseTransformation
from jaxfluid.sparse import apply_updates, densify, is_selected_rows, value_and_grad
from jaxfluid.utils import check_integers


class TrainStep:
    """`state, loss = step(state, *batch)`, as `jf.minimize` returns it."""

    def __init__(self, step: Callable[..., Any], donate: bool) -> None:
        self._compiled = jax.jit(step, donate_argnums=(0,) if donate else ())

    def __call__(self, state: TrainState, /, *batch: Any, **named: Any) -> tuple[TrainState, Any]:
        if not isinstance(state, TrainState):
            raise ArgumentTypeError(
                f"A step takes a jf.TrainState first, not {type(state).__name__}. Make one with "
                "jf.TrainState.create(params, buffers, optimizer, key)."
            )
        if isinstance(state.step, jax.Array) and _was_donated(state.step):
            raise ArgumentError(
                "This state was donated to an earlier step. Go on from the state that the step "
                "returned (state, loss = step(state, ...)), or pass donate=False to jf.minimize."
            )
        check_integers(batch, "batch")
        check_integers(named, "batch")
        # Buffers stay out of the donation and, unless the step changes them, out of the result, so
        # a read-only table may share its memory with the caller.
        with compiling():
            new, result = self._compiled(state.replace(buffers={}), state.buffers, *batch, **named)
        return new.replace(buffers=state.buffers | new.buffers), result

    def lower(self, state: TrainState, /, *batch: Any, **named: Any) -> jax.stages.Lowered:
        """The step lowered for these shapes, to read its HLO or its memory analysis."""
        return self._compiled.lower(state.replace(buffers={}), state.buffers, *batch, **named)


def _was_donated(array: jax.Array) -> bool:
    return not isinstance(array, jax.core.Tracer) and array.is_deleted()


def minimize(
    model: linen.Module | PartialProgram,
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    has_aux: bool | None = False,
    donate: bool = True,
    max_loop_steps: int | None = None,
    defer_plateau: bool = False,
) -> TrainStep:
    """Compile one training step: `state, loss = step(state, *batch)`.

    Args:
        model: a module or a program. It runs in train mode, with a fresh random key each step.
        loss_fn: `(net, *batch)` to a scalar, where `net` is the model bound to the state.
        optimizer: any optax transform. Those of `jf.optimizer` update sparse tables row by row.
        has_aux: if True, `loss_fn` returns `(loss, aux)` and the step `(state, (loss, aux))`.
            None accepts either kind of `loss_fn`, with None for a missing `aux`.
        donate: let the step reuse the state's memory, after which the old state is gone.
            Without it every step copies the tables.
        max_loop_steps: as for `to_static`. A loop that reaches it makes the loss NaN.
        defer_plateau: the optimizer gets each step's loss as `value=`. If True, a plateau schedule
            of `jf.optimizer` ignores it and waits for `jf.optimizer.report_metric`.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ArgumentTypeError(
            f"optimizer must be an optax transform such as jf.optimizer.Adam(), not {optimizer!r}."
        )

    module = as_model(model)
    if max_loop_steps is None and isinstance(model, PartialProgram):
        max_loop_steps = model.max_loop_steps
    checked_bound(max_loop_steps)

    def loss_of(params: Any, buffers: Any, key: jax.Array, batch: Any, named: Any) -> Any:
        def body(convert: Any) -> Any:
            def call(net: Any) -> Any:
                return convert(loss_fn)(net, *batch, **named)

            return run(module, params, buffers, call, True, key)

        result, changed = flow.capture(body, max_loop_steps).result
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if has_aux is not None and is_pair != has_aux:
            expected = (
                "(loss, aux), as has_aux is True" if has_aux else "a loss, or set has_aux=True"
            )
            raise ArgumentTypeError(f"loss_fn must return {expected}.")
        loss, aux = result if is_pair else (result, None)
        return loss, (aux, changed)

    gradient = value_and_grad(loss_of, has_aux=True, tables=layout(module).sparse_tables)
    update = _sparse_safe_update(optimizer)
    deferral = {"defer_plateau": True} if defer_plateau else {}

    def train_step(state: TrainState, buffers: Any, /, *batch: Any, **named: Any) -> Any:
        key, step_key = jax.random.split(state.key)
        (loss, (aux, changed)), grads = gradient(state.params, buffers, step_key, batch, named)
        updates, opt_state = update(grads, state.opt_state, state.params, value=loss, **deferral)
        state = state.replace(
            params=apply_updates(state.params, updates),
            buffers=changed,
            opt_state=opt_state,
            key=key,
            step=state.step + 1,
        )
        return state, (loss if has_aux is False else (loss, aux))

    return TrainStep(train_step, donate)


def _sparse_safe_update(optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    if isinstance(optimizer, SparseTransformation):
        return optimizer.update
    warned = False

    def update(grads: Any, opt_state: Any, params: Any, **extra: Any) -> Any:
        nonlocal warned
        tables = [key for key, grad in grads.items() if is_selected_rows(grad)]
        if tables and not warned:
            warned = True
            warnings.warn(
                f"The optimizer is a stock optax transform, so {', '.join(tables)} gets a dense "
                "gradient and each step touches every row. Use an optimizer of jf.optimizer, or "
                "wrap this one in jf.optimizer.lazy.",
                JaxfluidWarning,
                stacklevel=2,
            )
        stock = optax.with_extra_args_support(optimizer)
        return stock.update(densify(grads), opt_state, params, **extra)

    return update
