"""The learning rate as part of the optimizer's state."""

from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from jaxfluid.errors import ArgumentError

LearningRate = float | Callable[[Any], Any]


@flax.struct.dataclass
class ScheduleState:
    """A schedule's position (`count`, the steps taken) and the `rate` of the next step."""

    count: jax.Array
    rate: jax.Array


def start(learning_rate: LearningRate) -> ScheduleState:
    count = jnp.zeros((), jnp.int32)
    rate = learning_rate(count) if callable(learning_rate) else learning_rate
    return ScheduleState(count, jnp.asarray(rate, jnp.float32))


def advance(state: ScheduleState, learning_rate: LearningRate) -> ScheduleState:
    count = state.count + 1
    rate = learning_rate(count) if callable(learning_rate) else state.rate
    return ScheduleState(count, jnp.asarray(rate, jnp.float32))


def current_lr(opt_state: Any) -> jax.Array:
    """The learning rate of the next step, from the optimizer's state alone."""
    leaves = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, ScheduleState))
    found = [leaf for leaf in leaves if isinstance(leaf, ScheduleState)]
    if len(found) != 1:
        raise ArgumentError(f"Expected the state of one jf.optimizer, but found {len(found)}.")
    return found[0].rate
