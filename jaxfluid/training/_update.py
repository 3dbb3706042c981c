"""The optimizer's part of a training step."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxfluid._jaxprs import bind, interpret
from jaxfluid.errors import ArgumentTypeError, JaxfluidWarning
from jaxfluid.optimizer import SparseTransformation
from jaxfluid.sharding import RowSharded, is_row_sharded, pad_rows, unpad
from jaxfluid.sparse import apply_updates, densify, is_selected_rows

# `(grads, opt_state, params, skip, **extra)` to the new `(params, opt_state)`. `skip` is None, or a
# boolean `[]` that leaves both as they were.
Update = Callable[..., tuple[Any, Any]]


def check_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ArgumentTypeError(
            f"optimizer must be an optax transform such as jf.optimizer.Adam(), not {optimizer!r}."
        )


def updater(optimizer: optax.GradientTransformation) -> Update:
    """What applies `optimizer`, given sparse gradients and sharded tables too."""
    if isinstance(optimizer, SparseTransformation):
        return _by_rows(optimizer)
    return _dense(optax.with_extra_args_support(optimizer))


def _by_rows(optimizer: SparseTransformation) -> Update:
    def update(grads: Any, opt_state: Any, params: Any, skip: Any, **extra: Any) -> tuple[Any, Any]:
        # The padded arrays are updated in place. Padding them anew would touch every row.
        grads = {key: _padded_like(params[key], grad) for key, grad in grads.items()}
        arrays, moments = jax.tree.map(_with_padding, (params, opt_state), is_leaf=is_row_sharded)
        new = _applied(optimizer, grads, moments, arrays, skip, extra)
        return _sharded_like((params, opt_state), new)

    return update


def _dense(optimizer: optax.GradientTransformationExtraArgs) -> Update:
    warned = False

    def update(grads: Any, opt_state: Any, params: Any, skip: Any, **extra: Any) -> tuple[Any, Any]:
        nonlocal warned
        tables = [key for key, grad in grads.items() if is_selected_rows(grad)]
        if tables and not warned:
            warned = True
            warnings.warn(
                f"The optimizer is a stock optax transform, so {', '.join(tables)} gets a dense "
                "gradient and each step touches every row. An optimizer of jf.optimizer updates "
                "only the rows present. So does jf.optimizer.lazy(transform), which refuses a "
                "transform that needs the whole table or that accumulates gradients.",
                JaxfluidWarning,
                stacklevel=2,
            )
        arrays, moments = unpad((params, opt_state))
        new = _applied(optimizer, densify(grads), moments, arrays, skip, extra)
        return _sharded_like((params, opt_state), new)

    return update


def _applied(
    optimizer: Any, grads: Any, moments: Any, params: Any, skip: Any, extra: Any
) -> tuple[Any, Any]:
    tables: dict[str, tuple[int, ...]] = {}

    def apply(grads: Any) -> tuple[Any, Any]:
        updates, new_moments = optimizer.update(grads, moments, params, **extra)
        tables.update({key: params[key].shape for key in params if is_selected_rows(updates[key])})
        return apply_updates(params, updates), new_moments

    if skip is None:
        return apply(grads)
    grads = {key: _without_rows(grad, skip) for key, grad in grads.items()}
    jaxpr, shapes = jax.make_jaxpr(lambda: apply(grads), return_shape=True)()
    # These tables and their moments got no rows. To choose between old and new would read them all.
    olds = [
        None if any(tables.get(getattr(p, "key", "")) == jnp.shape(old) for p in path) else old
        for path, old in jax.tree.leaves_with_path((params, moments))
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), _results_unless(skip, jaxpr, olds))


def _results_unless(skip: jax.Array, jaxpr: Any, olds: list[Any]) -> list[Any]:
    """The results of `jaxpr`, or if `skip` the `olds` that are not None.

    Each is chosen as soon as it is computed. Were the weights to read a moment from before the
    choice, XLA could not update that moment in place, and would copy it in every step.
    """
    pairs = zip(jaxpr.jaxpr.outvars, olds, strict=True)
    early = {id(variable): old for variable, old in pairs if old is not None}
    chosen: set[tuple[int, int]] = set()

    def rule(eqn: Any, inputs: list[Any]) -> list[Any]:
        results = bind(eqn, inputs)
        for i, variable in enumerate(eqn.outvars):
            if (old := early.get(id(variable))) is not None:
                results[i] = unless(skip, results[i], old)
                chosen.add((id(results[i]), id(old)))
        return results

    return [
        new if old is None or (id(new), id(old)) in chosen else unless(skip, new, old)
        for new, old in zip(interpret(jaxpr, [], rule), olds, strict=True)
    ]


def unless(skip: jax.Array, after: Any, before: Any) -> Any:
    """The array `after`, or if `skip` the array `before`, with the type of `after`."""
    if after is before or jnp.shape(after) != jnp.shape(before):
        return after
    if jnp.result_type(after) != jnp.result_type(before):
        before = jnp.asarray(before, jnp.result_type(after))
    return jax.lax.select(skip, before, after)


def _without_rows(grad: Any, skip: jax.Array) -> Any:
    if not is_selected_rows(grad):
        return grad
    return dataclasses.replace(grad, rows=jnp.where(skip, grad.height, grad.rows))


def _with_padding(leaf: Any) -> Any:
    return leaf.array if is_row_sharded(leaf) else leaf


def _padded_like(param: Any, grad: Any) -> Any:
    if not is_row_sharded(param):
        return grad
    height = len(param.array)
    if not is_selected_rows(grad):
        return pad_rows(grad, height)
    rows = jnp.where(grad.rows < grad.height, grad.rows, height)
    return dataclasses.replace(grad, rows=rows, height=height)


def _sharded_like(old: Any, new: Any) -> Any:
    if not any(map(is_row_sharded, jax.tree.leaves(old, is_row_sharded))):
        return new

    def wrap(before: Any, after: Any) -> Any:
        if is_row_sharded(before):
            return RowSharded(pad_rows(after, len(before.array)), before.height)
        return after

    return jax.tree.map(wrap, old, new, is_leaf=is_row_sharded)
