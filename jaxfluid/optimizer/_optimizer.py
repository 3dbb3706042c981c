"""What all optimizers share: freeze, clip, penalise, apply the rule, advance the schedule."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.tree_util import PyTreeDef
from optax import GradientTransformation, OptState, Params, Updates

from jaxfluid._repr import brief, keywords
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.optimizer._checks import check_arguments
from jaxfluid.optimizer._lazy import (
    SparseTransformation,
    UpdateResult,
    has_selected_rows,
    update_rows,
)
from jaxfluid.optimizer._options import Freezer, L1Decay, L2Decay, Options, keys_of
from jaxfluid.optimizer._schedule import LearningRate, as_schedule
from jaxfluid.optimizer._schedule_state import ScheduleState, advance, next_rate, to_spec
from jaxfluid.optimizer._state import (
    OptimizerState,
    Origin,
    Thawed,
    another_optimizer,
    check_kind,
    check_schedule,
    is_traced,
    refit,
)
from jaxfluid.sparse import densify

# The optax transform for one learning rate, a scalar array or a float.
Rule = Callable[[Any], GradientTransformation]


class Optimizer(SparseTransformation):
    """An optax transform whose state holds its schedule. `update` takes a plateau's `value=`.

    Gradients and updates have the structure and shapes of the parameters, or are `SelectedRows`.
    Every optimizer takes a number or a schedule as `learning_rate`, and these keywords:

    - `grad_clip`: `ClipGradByValue`, `ClipGradByNorm` or `ClipGradByGlobalNorm`.
    - `weight_decay`: `L1Decay`, `L2Decay` or a number, added to the clipped gradient.
    - `frozen`: parameters to leave alone: keys, layer names, globs, or a function of the key.
      It may differ from that of the optimizer that made the state.

    In the optimizers' formulas `p` is a parameter, `g` its gradient and `lr` the step's rate.

    Attributes:
        kind: the name of the function that made it.
        arguments: the rule's hyper-parameters, and `learning_rate`.
        frozen: whether a key is frozen.
    """

    kind: str
    arguments: Mapping[str, Any]
    frozen: Callable[[str], bool]
    _call: str

    def __repr__(self) -> str:
        return self._call


def make_optimizer(
    maker: Callable[..., Optimizer],
    rule: Rule,
    learning_rate: LearningRate,
    arguments: Mapping[str, object],
    options: Mapping[str, Any],
    *,
    why_dense: str = "",
    reads_params: bool = False,
) -> Optimizer:
    """The optimizer that `maker` returns. `why_dense` is why its rule cannot work row by row."""
    kind, by_rows = maker.__name__, arguments.get("lazy_mode", True) and not why_dense
    check_arguments(kind, arguments)
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(dict.fromkeys(["learning_rate", *arguments, *Options.__annotations__]))
        raise ArgumentTypeError(f"{kind} has no argument {min(unknown)!r}. It takes {known}.")
    schedule = as_schedule(learning_rate)
    schedule._check_counts_steps()
    clip, decay = options.get("grad_clip"), options.get("weight_decay")
    if clip is not None and (isinstance(clip, type) or not callable(clip)):
        raise ArgumentTypeError(f"grad_clip must be like ClipGradByGlobalNorm(1.0), not {clip!r}.")
    if callable(decay) and not isinstance(decay, L1Decay | L2Decay):
        raise ArgumentTypeError(
            f"weight_decay must be a number, or like L1Decay(1e-4) or L2Decay(1e-4), not {decay!r}."
        )
    penalty = decay if decay is None or callable(decay) else L2Decay(decay)
    freezer = Freezer(options.get("frozen"))
    warned = False
    origin = Origin(kind, own := to_spec(schedule))

    def transform(rate: jax.Array, thawed: Thawed) -> GradientTransformation:
        def update(grads: Updates, moments: OptState, params: Params = None) -> UpdateResult:
            grads = grads if clip is None else clip(grads)
            if penalty is not None:
                grads = jax.tree.map(lambda grad, param: grad + penalty(param), grads, params)
            step = optax.with_extra_args_support(rule(rate))
            return step.update(grads, moments, params, thawed=thawed)

        return GradientTransformation(rule(rate).init, update)

    def init(params: Params) -> OptimizerState:
        freezer.check(params)
        start = ScheduleState.create(schedule, own=True)
        return OptimizerState(start, rule(start.rate).init(freezer.drop(params)), origin)

    @functools.cache
    def outline() -> tuple[list[jax.ShapeDtypeStruct], PyTreeDef]:
        """The moments of one vector: a vector for each tree of parameters, and any counter."""
        return jax.tree.flatten(jax.eval_shape(rule(0.0).init, np.zeros(1, np.float32)))

    def accept(state: OptState, grads: Updates, params: Params) -> OptimizerState:
        """`state`, if it is this optimizer's, with moments for just what is not frozen."""
        if not isinstance(state, OptimizerState):
            raise ArgumentTypeError(f"{kind} needs the state from its init, not {type(state)}.")
        check_kind(state, kind, repr(result))
        try:
            parts = zip(outline()[0], outline()[1].flatten_up_to(state.moments), strict=True)
        except ValueError:
            raise another_optimizer(repr(result)) from None
        check_schedule(state, own)
        if state.origin is None and not is_traced(state):
            state = state._replace(origin=origin)
        freezer.check(grads if params is None else params)
        live = keys_of(freezer.drop(grads))
        if any(like.ndim and keys_of(tree) != live for like, tree in parts):
            return refit(state, init(densify(grads) if params is None else params), repr(result))
        return state

    def update(
        grads: Updates, state: OptState, params: Params = None, **extra: Any
    ) -> UpdateResult:
        nonlocal warned
        state = accept(state, grads, params)
        if params is None and (reads_params or penalty is not None):
            raise ArgumentError(f"{kind} reads the weights: call update(grads, state, params).")
        live = freezer.drop(grads)
        if not by_rows and has_selected_rows(live):
            if why_dense and not warned:
                message = f"{kind} makes sparse gradients dense, because {why_dense}."
                warnings.warn(message, JaxfluidWarning, stacklevel=2)
            live, warned = densify(live), True
        rate, thawed = next_rate(state.schedule, schedule), state.origin and state.origin.thawed
        weights = None if params is None else freezer.drop(params)
        updates, moments = update_rows(transform(rate, thawed), live, state.moments, weights)
        # A float32 rate must not widen bfloat16 moments, or the next step would retrace.
        moments = jax.tree.map(lambda new, old: new.astype(old.dtype), moments, state.moments)
        value = None if extra.get("defer_plateau") else extra.get("value")
        state = OptimizerState(advance(state.schedule, schedule, value), moments, state.origin)
        return freezer.restore(updates, grads), state

    result = Optimizer(init, update)
    result.kind, result.arguments = kind, {"learning_rate": learning_rate, **arguments}
    result.frozen = freezer
    defaults = dict.fromkeys(options) | {
        name: parameter.default for name, parameter in inspect.signature(maker).parameters.items()
    }
    given = [f"learning_rate={brief(learning_rate)}", *keywords({**arguments, **options}, defaults)]
    result._call = f"{kind}({', '.join(given)})"
    return result
