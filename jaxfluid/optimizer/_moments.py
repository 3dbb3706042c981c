"""A rule's state, taken apart by parameter; and the float32 digits of 16-bit weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import GradientTransformation, OptState, Params, Updates

from jaxfluid._pytrees import PyTree
from jaxfluid.optimizer._lazy import UpdateResult


class Outline:
    """The form of a rule's state: some trees that are shaped as the parameters, and counters."""

    def __init__(self, rule: GradientTransformation) -> None:
        self.structure: Any
        leaves, self.structure = jax.tree.flatten(jax.eval_shape(rule.init, np.zeros(1, "float16")))
        self._is_tree = [bool(leaf.ndim) for leaf in leaves]

    def trees(self, moments: OptState) -> list[PyTree]:
        """The trees of `moments`. A ValueError if that has another form."""
        parts = zip(self._is_tree, self.structure.flatten_up_to(moments), strict=True)
        return [part for is_tree, part in parts if is_tree]

    def map(self, function: Callable[..., PyTree], states: Sequence[OptState]) -> OptState:
        """The first of `states`, with each tree replaced by `function` of that tree of them all."""
        parts = zip(self._is_tree, *map(self.structure.flatten_up_to, states), strict=True)
        return self.structure.unflatten(function(*own) if tree else own[0] for tree, *own in parts)


class MasterState(NamedTuple):
    """What each 16-bit weight lacks of its float32 master weight; a scalar 0 for a wider one."""

    remainder: Params


def with_master_weights(rule: GradientTransformation) -> GradientTransformation:
    """`rule` in float32. The state has only the remainders, so weights may still be replaced."""

    def init(params: Params) -> OptState:
        state = rule.init(jax.tree.map(_widened, params))
        zeros = jax.tree.map(
            lambda p: jnp.zeros_like(p, "float32", None if _is_narrow(p) else ()), params
        )
        return *(state if type(state) is tuple else [state]), MasterState(zeros)

    def update(grads: Updates, state: OptState, params: Params, **extra: Any) -> UpdateResult:
        *inner, (remainder,) = state
        is_chain = type(jax.eval_shape(rule.init, params)) is tuple
        masters = jax.tree.map(lambda p, r: p + r if _is_narrow(p) else p, params, remainder)
        steps, new = optax.with_extra_args_support(rule).update(
            jax.tree.map(_widened, grads), tuple(inner) if is_chain else inner[0], masters, **extra
        )
        masters = jax.tree.map(jnp.add, masters, steps)
        # Without the barrier XLA may leave out the rounding, as excess precision.
        rounded = jax.tree.map(
            lambda p, m: _widened(jax.lax.optimization_barrier(m.astype(p.dtype))), params, masters
        )
        updates = jax.tree.map(
            lambda p, r, s: r - p if _is_narrow(p) else s, params, rounded, steps
        )
        remainder = jax.tree.map(
            lambda p, m, r, old: m - r if _is_narrow(p) else old,
            params,
            masters,
            rounded,
            remainder,
        )
        return updates, (*(new if is_chain else [new]), MasterState(remainder))

    return optax.GradientTransformationExtraArgs(init, update)


def _is_narrow(array: jax.Array) -> bool:
    return jnp.result_type(array).itemsize < 4


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if _is_narrow(array) else array
