"""Running an element-wise optax transform on only the rows that a gradient names."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxfluid.functional import stored, take_rows
from jaxfluid.optimizer._row_wise import check_row_wise, refusal
from jaxfluid.optimizer._state import adopt_state
from jaxfluid.sparse import SelectedRows, is_selected_rows


class SparseTransformation(optax.GradientTransformationExtraArgs):
    """An optax transform that accepts `SelectedRows` gradients; `jf.minimize` looks for it."""


def lazy(transform: optax.GradientTransformation) -> SparseTransformation:
    """Make an element-wise optax transform accept `SelectedRows` gradients.

    Repeated rows are summed, and the rows present get the step that a dense gradient would give
    them. The other rows and their moments stay bit-identical. Counters, such as Adam's, are global.
    Dense gradients pass through.

    At the first sparse gradient, `transform` is refused if a row's step depends on absent rows, if
    it accumulates over several steps, or if it keeps a copy or an average of the weights.
    """
    if isinstance(transform, SparseTransformation):
        return transform
    transform = optax.with_extra_args_support(transform)
    checked = set()

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(grads, is_selected_rows)
        if any(map(is_selected_rows, leaves)):
            signature = structure, *((type(g), jnp.shape(_values(g))[1:]) for g in leaves)
            if signature not in checked:
                check_row_wise(transform, grads, extra)
                checked.add(signature)
            if params is not None:
                state = adopt_state(transform, state, params)
        return update_rows(transform, grads, state, params, **extra)

    return SparseTransformation(transform.init, update)


def update_rows(
    transform: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra: Any
) -> tuple[Any, Any]:
    """`transform.update` on the rows present, for a transform that is known to be element-wise."""
    if not any(map(is_selected_rows, jax.tree.leaves(grads, is_selected_rows))):
        return transform.update(grads, state, params, **extra)
    merged = _map_grads(lambda grad: grad.merge() if is_selected_rows(grad) else grad, grads)
    by_path = _row_owners(transform, merged)
    owners = jax.tree.map_with_path(lambda path, _: by_path.get(path), state)
    updates, rows = transform.update(
        _map_grads(_values, merged),
        jax.tree.map(_gather, state, owners),
        None if params is None else jax.tree.map(_gather, params, merged),
        **extra,
    )
    # By leaf, since a transform may change what its state holds statically.
    leaves, structure = jax.tree.flatten(rows)
    paths, old = zip(*jax.tree.leaves_with_path(state), strict=True) if leaves else ((), ())
    scattered = map(_scatter, old, map(by_path.get, paths), leaves)
    return jax.tree.map(_like, updates, merged), jax.tree.unflatten(structure, scattered)


def _row_owners(transform: optax.GradientTransformation, grads: Any) -> dict[Any, SelectedRows]:
    """By its path, for each leaf of the state that has a table's rows, that table's gradient.

    optax does not say, so `init` runs abstractly with a telltale height for each table.
    """
    leaves, structure = jax.tree.flatten(grads, is_selected_rows)
    base = 1 + max(max(jnp.shape(leaf), default=0) for leaf in leaves)

    def state_shapes(offset: int) -> dict[Any, tuple[int, ...]]:
        shapes = [
            jax.ShapeDtypeStruct(
                (offset + i, *leaf.shape[1:]) if is_selected_rows(leaf) else jnp.shape(leaf),
                jnp.result_type(_values(leaf)),
            )
            for i, leaf in enumerate(leaves)
        ]
        state = jax.eval_shape(transform.init, jax.tree.unflatten(structure, shapes))
        return {path: leaf.shape for path, leaf in jax.tree.leaves_with_path(state)}

    owners, taller = {}, state_shapes(base + len(leaves))
    for path, shape in state_shapes(base).items():
        if shape != taller.get(path):
            owner = dict(enumerate(leaves)).get(shape[0] - base) if shape else None
            if not (is_selected_rows(owner) and owner.shape[1:] == shape[1:]):
                raise refusal("keeps statistics across a table's rows")
            owners[path] = owner
    return owners


def _map_grads(function: Callable[..., Any], grads: Any, *rest: Any) -> Any:
    return jax.tree.map(function, grads, *rest, is_leaf=is_selected_rows)


def _values(grad: Any) -> Any:
    return grad.values if is_selected_rows(grad) else grad


def _gather(table: Any, grad: Any) -> Any:
    if not is_selected_rows(grad):
        return table
    rows = jnp.asarray(grad.rows)

    def take(table: jax.Array) -> jax.Array:
        return take_rows(table, rows, fill=0)

    # Rows with several readers lose the fast loop of take_rows when XLA:CPU fuses them.
    return jax.lax.platform_dependent(
        jnp.asarray(table), cpu=lambda table: stored(take(table)), default=take
    )


def _scatter(table: Any, grad: SelectedRows | None, rows: Any) -> Any:
    if grad is None:
        return rows
    target = jnp.asarray(table).at[grad.rows]
    return target.set(rows.astype(table.dtype), mode="drop", wrap_negative_indices=False)


def _like(update: Any, grad: Any) -> Any:
    return dataclasses.replace(grad, values=update) if is_selected_rows(grad) else update
