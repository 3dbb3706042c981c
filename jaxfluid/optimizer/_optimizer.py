"""What all optimizers share: check the state, freeze, take a step, advance the schedule."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from optax import OptState, Params, Updates

from jaxfluid._repr import brief, keywords
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.optimizer._checks import check_arguments
from jaxfluid.optimizer._lazy import SparseTransformation, UpdateResult
from jaxfluid.optimizer._options import DecoupledOptions, Freezer, Options
from jaxfluid.optimizer._patterns import Abridged, Table, keys_of
from jaxfluid.optimizer._schedule import LearningRate, as_schedule
from jaxfluid.optimizer._schedule_state import ScheduleState, advance, next_rate, to_spec
from jaxfluid.optimizer._state import (
    INJECTED,
    OptimizerState,
    Origin,
    another_optimizer,
    check_kind,
    check_schedule,
    is_injected,
    is_traced,
    refit,
)
from jaxfluid.optimizer._step import Rule, Stepper
from jaxfluid.sparse import densify


class Optimizer(SparseTransformation):
    """An optax transform whose state holds its schedule. `update` takes a plateau's `value=`.

    Gradients and updates have the structure and shapes of the parameters, or are `SelectedRows`.
    Every optimizer takes a number or a schedule as `learning_rate`, and these keywords:

    - `grad_clip`: `ClipGradByValue`, `ClipGradByNorm` or `ClipGradByGlobalNorm`.
    - `weight_decay`: `L1Decay`, `L2Decay` or a number, added to the clipped gradient.
    - `frozen`: parameters to leave alone: keys, layer names, globs, or a function of the key.
      It may differ from that of the optimizer that made the state.
    - `lr_ratio`: a factor on the rate: a dict by such patterns, or a function of the key.
    - `groups`: other arguments of the rule for some parameters, as `{"head": {"beta1": 0.5}}`.
    - `skip_unused`: parameters, picked as for `frozen`, that wait for a gradient other than 0.
      With True, all wait until the loss reads them.
    - `multi_precision`: steps 16-bit weights in float32, and keeps the digits that they lack.
    - `paddle_sparse`: "cpu" or "gpu", to step a sparse gradient as Paddle does on that device.

    `grad_clip` and the weight decays take a dict by pattern too. A key has the first entry that
    matches it, or else the argument's default.

    In the optimizers' formulas `p` is a parameter, `g` its gradient and `lr` the step's rate.

    Attributes:
        kind: the name of the function that made it.
        arguments: the rule's hyper-parameters, and `learning_rate`.
        frozen: whether a key is frozen.
        arguments_for: the rule's hyper-parameters for a key, which `groups` may have changed.
    """

    kind: str
    arguments: Mapping[str, Any]
    frozen: Callable[[str], bool]
    arguments_for: Callable[[str], Mapping[str, Any]]
    _rule: Rule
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
    own_decay: Table | None = None,
) -> Optimizer:
    """The optimizer that `maker` returns.

    `why_dense` is why its rule cannot work row by row, and `own_decay` a decay that is in the rule.
    """
    kind = maker.__name__
    if isinstance(options.get("options"), Mapping):  # as `optax.inject_hyperparams` passes them
        options = {**options["options"], **{k: v for k, v in options.items() if k != "options"}}
    check_arguments(kind, {k: v for k, v in arguments.items() if "weight_decay" not in k})
    taken = (DecoupledOptions if own_decay else Options).__annotations__
    if unknown := options.keys() - taken.keys():
        known = ", ".join(dict.fromkeys(["learning_rate", *arguments, *taken]))
        raise ArgumentTypeError(f"{kind} has no argument {min(unknown)!r}. It takes {known}.")
    # An array is a rate that may differ at each step, as `optax.inject_hyperparams` makes it.
    injected = learning_rate if isinstance(learning_rate, jax.Array) else None
    is_unknown = isinstance(learning_rate, jax.core.Tracer)
    schedule = as_schedule(0.0 if is_unknown else learning_rate)
    schedule._check_counts_steps()
    stepper = Stepper(maker, rule, arguments, options, why_dense, own_decay)
    reads_params = reads_params or stepper.reads_params
    freezer = Freezer(options.get("frozen"))
    own = to_spec(schedule)
    origin = Origin(kind, own if injected is None else INJECTED)

    def at_injected_rate(state: ScheduleState) -> ScheduleState:
        return state.replace(rate=jnp.array(injected, state.rate.dtype).reshape(()))

    def check_patterns(params: Params) -> None:
        keys = keys_of(params)
        for patterns in (freezer, *stepper.patterns):
            patterns.check(keys)

    def init(params: Params) -> OptimizerState:
        check_patterns(params)
        start, live = ScheduleState.create(schedule, own=True), freezer.drop(params)
        start = start if injected is None else at_injected_rate(start)
        counts = "beta1" in arguments or (kind == "SGD" and stepper.all_wait)
        waiting = filter(stepper.waits, keys_of(live)) if counts else ()
        thawed = {key: jnp.zeros((), jnp.int32) for key in waiting} or None
        moments = stepper.rule(start.rate).init(live)
        return OptimizerState(start, moments, origin.replace(thawed=thawed))

    def accept(state: OptState, grads: Updates, params: Params) -> OptimizerState:
        """`state`, if it is this optimizer's, with moments for just what is not frozen."""
        if not isinstance(state, OptimizerState):
            raise ArgumentTypeError(f"{kind} needs the state from its init, not {type(state)}.")
        check_kind(state, kind, repr(result))
        try:
            trees = stepper.outline.trees(state.moments)
        except ValueError:
            raise another_optimizer(repr(result)) from None
        if injected is not None and (is_injected(state) or is_unknown):
            state = state._replace(schedule=at_injected_rate(state.schedule))
        else:
            check_schedule(state, own)
        if state.origin is None and not is_traced(state):
            state = state._replace(origin=Origin(kind, own))
        check_patterns(grads if params is None else params)
        live = keys_of(freezer.drop(grads))
        if any(keys_of(tree) != live for tree in trees):
            return refit(state, init(densify(grads) if params is None else params), repr(result))
        return state

    def update(
        grads: Updates, state: OptState, params: Params = None, **extra: Any
    ) -> UpdateResult:
        state = accept(state, grads, params)
        if params is None and reads_params:
            raise ArgumentError(f"{kind} reads the weights: call update(grads, state, params).")
        rate, thawed = next_rate(state.schedule, schedule), state.origin and state.origin.thawed
        weights = None if params is None else freezer.drop(params)
        updates, moments, thawed = stepper.step(
            freezer.drop(grads), state.moments, weights, rate, thawed, extra.get("reached")
        )
        # A float32 rate must not widen bfloat16 moments, or the next step would retrace.
        moments = jax.tree.map(lambda new, old: new.astype(old.dtype), moments, state.moments)
        value = None if extra.get("defer_plateau") else extra.get("value")
        whose = state.origin and state.origin.replace(thawed=thawed)
        state = OptimizerState(advance(state.schedule, schedule, value), moments, whose)
        return freezer.restore(updates, grads), state

    result = Optimizer(init, update)
    result.kind, result.arguments = kind, {"learning_rate": learning_rate, **arguments}
    result.frozen, result._rule = freezer, rule
    result.arguments_for = lambda key: stepper.groups(key).arguments
    defaults = dict.fromkeys(options) | {
        name: parameter.default for name, parameter in inspect.signature(maker).parameters.items()
    }
    shown = {
        k: Abridged(v) if isinstance(v, Mapping) else brief(v) if isinstance(v, jax.Array) else v
        for k, v in (*arguments.items(), *options.items())
    }
    given = [f"learning_rate={brief(learning_rate)}", *keywords(shown, defaults)]
    result._call = f"{kind}({', '.join(given)})"
    return result
