"""What all optimizers share: the order of penalty, rule and schedule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jaxfluid.optimizer import _schedule_state
from jaxfluid.optimizer._lazy import SparseTransformation, lazy
from jaxfluid.optimizer._regularizer import L2Decay, WeightDecay
from jaxfluid.optimizer._schedule_state import LearningRate, ScheduleState


class OptimizerState(NamedTuple):
    """The state of an optimizer: its schedule, and the optax state of its rule."""

    schedule: ScheduleState
    moments: Any


def optimizer(
    rule: Callable[[Any], optax.GradientTransformation],
    learning_rate: LearningRate,
    weight_decay: WeightDecay,
) -> SparseTransformation:
    """An optimizer from `rule`, which makes the optax transform for one learning rate."""
    penalty = L2Decay(weight_decay) if isinstance(weight_decay, int | float) else weight_decay

    def penalised(rate: Any) -> optax.GradientTransformation:
        inner = rule(rate)

        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            if penalty is not None:
                grads = jax.tree.map(lambda g, p: g + penalty(p), grads, params)
            return inner.update(grads, state, params)

        return optax.GradientTransformation(inner.init, update)

    def init(params: Any) -> OptimizerState:
        schedule = _schedule_state.start(learning_rate)
        return OptimizerState(schedule, rule(schedule.rate).init(params))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, moments = lazy(penalised(state.schedule.rate)).update(grads, state.moments, params)
        schedule = _schedule_state.advance(state.schedule, learning_rate)
        return updates, OptimizerState(schedule, moments)

    return SparseTransformation(init, update)
