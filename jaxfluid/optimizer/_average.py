"""An exponential moving average of the weights, exact and still sparse for tables.

The state holds how far the average lags behind each weight. With `d` the decay, a step that moves
a weight by `u` makes that `d * (lag - mass * u)`. All weights share the factor `d`, so it goes into
one scalar, and a row that a step does not move need not be touched.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformation, OptState, Params, Updates

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.optimizer._checks import checked
from jaxfluid.optimizer._lazy import SparseTransformation, UpdateResult
from jaxfluid.optimizer._patterns import keys_of, map_keys
from jaxfluid.optimizer._wrappers import AverageState, with_average
from jaxfluid.sparse import apply_updates, is_selected_rows

# Below this the scalar is multiplied into the arrays, long before they could overflow.
_SMALLEST_SCALE = 2.0**-40


class _Averaged(optax.GradientTransformationExtraArgs):
    averages: GradientTransformation  # the optimizer, which `adopt_state` looks for
    decay: float

    def frozen(self, key: str) -> bool:
        return hasattr(self.averages, "frozen") and self.averages.frozen(key)

    def __repr__(self) -> str:
        return f"averaged({self.averages!r}, decay={self.decay})"


class _SparseAveraged(_Averaged, SparseTransformation):
    pass


def averaged(optimizer: GradientTransformation, decay: float = 0.999) -> GradientTransformation:
    """`optimizer`, which also keeps an exponential moving average of the weights in its state.

    After step `t` that is the mean of the weights after each step `s`, weighted by
    `decay ** (t - s)`, so the starting weights do not bias it. A `jf.Trainer` evaluates and exports
    it. Read it with `averaged_params`, or `state.averaged()`. Buffers are not averaged.

    Args:
        optimizer: One of `jf.optimizer`, or any optax transform. Wrap the whole of it, last.
        decay: From 0 to below 1. The average spans about `1 / (1 - decay)` steps.

    Example:
        >>> sgd, params = jf.optimizer.averaged(jf.optimizer.SGD(3.0), 0.5), {"w": jnp.zeros(())}
        >>> opt_state = sgd.init(params)
        >>> for _ in range(2):
        ...     updates, opt_state = sgd.update({"w": -jnp.ones(())}, opt_state, params)
        ...     params = jf.apply_updates(params, updates)
        >>> float(params["w"]), float(jf.optimizer.averaged_params(opt_state, params)["w"])
        (6.0, 5.0)
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ArgumentTypeError(
            f"averaged takes an optimizer such as jf.optimizer.Adam(), not {optimizer!r}."
        )
    if isinstance(optimizer, _Averaged):
        raise ArgumentError("This optimizer keeps an average already. Wrap it only once.")
    decay, inner = checked("averaged", "decay", decay), optax.with_extra_args_support(optimizer)

    def init(params: Params) -> AverageState:
        return with_average(inner.init(params), params, result.frozen)

    def update(
        grads: Updates, state: OptState, params: Params = None, **extra: Any
    ) -> UpdateResult:
        if params is None:
            raise ArgumentError("averaged reads the weights: call update(grads, state, params).")
        state = with_average(state, params, result.frozen)
        updates, moments = inner.update(grads, state.inner, params, **extra)
        state = state._replace(inner=moments)
        return updates, _advanced(state, params, updates, decay, extra.get("skip"))

    kind = _SparseAveraged if isinstance(optimizer, SparseTransformation) else _Averaged
    result = kind(init, update)
    result.averages, result.decay = optimizer, decay
    return result


def _advanced(
    state: AverageState, params: Params, updates: Updates, decay: float, skip: jax.Array | None
) -> AverageState:
    """`skip` says that the caller will undo the step, for which it gave the tables no rows."""
    gain, scale = -state.mass / state.scale, state.scale - state.scale * (1 - decay)
    is_due = scale < _SMALLEST_SCALE
    is_due = is_due if skip is None else is_due & ~skip
    dense, tables = dict(state.lag), {}

    def add(key: str, param: jax.Array, update: Updates) -> None:
        if key not in dense or update is None:
            return
        if not is_selected_rows(update):
            dense[key] = dense[key] + gain * _change(param, update)
            return
        if param.dtype.itemsize < 4:
            update = update.merge()
            before = jnp.asarray(param).at[update.rows].get(mode="clip")
            change = _change(
                before, jax.lax.optimization_barrier(update.values.astype(param.dtype))
            )
        else:  # whose rounding is not worth a lookup
            change = update.values
        rows = dataclasses.replace(update, values=gain * change)
        tables[key] = apply_updates(dense.pop(key), rows)

    map_keys(add, params, updates)
    dense = jax.tree.map(lambda lag: lag * jnp.where(is_due, scale, 1), dense)
    if tables:  # A loop of one round or none works in place, where a branch would copy.
        _, tables = jax.lax.while_loop(
            lambda carry: carry[0],
            lambda carry: (jnp.array(False), jax.tree.map(lambda lag: lag * scale, carry[1])),
            (is_due, tables),
        )
    mass = state.mass + (1 - decay) * (1 - state.mass)
    return AverageState(state.inner, dense | tables, jnp.where(is_due, 1, scale), mass)


def _change(param: jax.Array, update: jax.Array) -> jax.Array:
    """How far `update` moves `param` once the sum is rounded, in float32 at least."""
    param = jnp.asarray(param)
    new, wide = (param + update).astype(param.dtype), jnp.promote_types(param.dtype, "float32")
    if wide != param.dtype:  # or XLA may leave out the rounding, as excess precision
        new = jax.lax.optimization_barrier(new)
    return new.astype(wide) - param.astype(wide)


def has_average(opt_state: OptState) -> bool:
    """Whether `opt_state` is that of `averaged`. One that other transforms wrap is refused."""
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, AverageState))
    if any(isinstance(node, AverageState) and node is not opt_state for node in nodes):
        raise ArgumentError(
            "jf.optimizer.averaged is inside another transform, so it may not see the steps that "
            "the weights take. Put it outermost: averaged(optax.chain(...))."
        )
    return isinstance(opt_state, AverageState)


def averaged_params(opt_state: OptState, params: Params) -> Params:
    """The average that `averaged` keeps, in the structure, shapes and dtypes of `params`.

    Args:
        opt_state: The state of that optimizer.
        params: The weights of the same step. What has no average, such as a frozen parameter or a
            buffer in a state dict, is returned as it is.
    """
    if not has_average(opt_state):
        raise ArgumentError(
            "This state keeps no average of the weights. Train with jf.optimizer.averaged(...)."
        )
    if missing := opt_state.lag.keys() - set(keys_of(params)):
        raise ArgumentError(f"params lacks {min(missing)!r}. Pass those that go with this state.")

    def average(key: str, param: PyTree) -> PyTree:
        lag = opt_state.lag.get(key)
        return param if lag is None else _average(param, lag, opt_state.scale, opt_state.mass)

    return _pytrees.tree_map(lambda _, new: new, params, map_keys(average, params))


@jax.jit
def _average(param: PyTree, lag: PyTree, scale: jax.Array, mass: jax.Array) -> PyTree:
    factor = jnp.where(mass > 0, scale / mass, 0)
    return jax.tree.map(lambda p, behind: (p + behind * factor).astype(p.dtype), param, lag)
