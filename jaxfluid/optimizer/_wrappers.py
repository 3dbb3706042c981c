"""The states of what wraps an optimizer: `averaged`, and `optax.inject_hyperparams`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import optax
from optax import OptState, Params

from jaxfluid._pytrees import PyTree
from jaxfluid.optimizer._patterns import map_keys


class AverageState(NamedTuple):
    """The state of `averaged`. The average of a weight `p` is `p + lag * scale / mass`.

    Attributes:
        inner: the state of the optimizer.
        lag: by key, for each parameter that has ever been trained, a float32 array of its shape.
        scale: a factor that all of `lag` shares, and that takes the decay for it.
        mass: the sum of the steps' weights in the average, which rises from 0 towards 1.
    """

    inner: OptState
    lag: dict[str, PyTree]
    scale: jax.Array
    mass: jax.Array


def with_average(state: OptState, params: Params, frozen: Callable[[str], bool]) -> AverageState:
    """`state` with an average, of all that is not `frozen`. What it lacks of one starts now."""
    if not isinstance(state, AverageState):
        state = AverageState(state, {}, jnp.ones((), jnp.float32), jnp.zeros((), jnp.float32))
    lag = dict(state.lag)

    def cover(key: str, param: PyTree) -> None:
        if key not in lag and not frozen(key):
            lag[key] = jax.tree.map(
                lambda p: jnp.zeros_like(p, jnp.promote_types(jnp.result_type(p), "float32")), param
            )

    map_keys(cover, params)
    return state._replace(lag=lag)


def without_average(state: OptState) -> OptState:
    """The state of the optimizer that `averaged` wraps, or else `state`."""
    return state.inner if isinstance(state, AverageState) else state


def is_injection(node: object) -> TypeGuard[Any]:
    """Whether `node` is the state of `optax.inject_hyperparams`."""
    return isinstance(node, optax.InjectStatefulHyperparamsState | optax.InjectHyperparamsState)


def injections_in(state: OptState) -> list[Any]:
    """The outermost states of `optax.inject_hyperparams` in `state`."""
    return list(filter(is_injection, jax.tree.leaves(state, is_injection)))


def with_injections_of(
    optimizer: optax.GradientTransformation, state: OptState, params: Params, *, restart: bool
) -> OptState:
    """`state` with the hyper-parameters that `optimizer` starts from, and if `restart` at step 0.

    Otherwise the scheduled ones stay as they are.
    """
    if not injections_in(state):
        return state

    def starts(params: Params) -> list[Any]:
        return [node._replace(inner_state=None) for node in injections_in(optimizer.init(params))]

    fresh = iter(jax.jit(starts)(params))  # which never computes the moments

    def replace(node: Any) -> Any:
        if not is_injection(node):
            return node
        new = next(fresh)._replace(inner_state=node.inner_state)
        scheduled = getattr(node, "hyperparams_states", {})
        if restart or scheduled.keys() != getattr(new, "hyperparams_states", {}).keys():
            return new
        kept = {name: node.hyperparams[name] for name in scheduled}
        return node._replace(hyperparams=new.hyperparams | kept)

    return jax.tree.map(replace, state, is_leaf=is_injection)


def unwrapped(state: OptState) -> OptState:
    """The state inside any wrappers of these two kinds, which hand gradients on as they are."""
    while is_injection(state) or isinstance(state, AverageState):
        state = state.inner_state if is_injection(state) else state.inner
    return state
