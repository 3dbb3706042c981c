"""Running an element-wise optax transform on only the rows that a gradient names."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._embedding import take_rows
from jaxfluid.functional._fusion import stored
from jaxfluid.sparse import SelectedRows, is_selected_rows


class SparseTransformation(optax.GradientTransformationExtraArgs):
    """An optax transform that accepts `SelectedRows` gradients; `jf.minimize` looks for it."""


def lazy(transform: optax.GradientTransformation) -> SparseTransformation:
    """Make an element-wise optax transform accept `SelectedRows` gradients.

    Repeated rows are summed, `transform` runs on the rows present, and the other rows and their
    moments stay bit-identical. Counters, such as Adam's, are global. Dense gradients pass through.
    """
    transform = optax.with_extra_args_support(transform)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(grads, is_leaf=is_selected_rows)
        if not any(map(is_selected_rows, leaves)):
            return transform.update(grads, state, params, **extra)
        leaves = [leaf.merge() if is_selected_rows(leaf) else leaf for leaf in leaves]
        merged = jax.tree.unflatten(structure, leaves)
        owners = jax.tree.unflatten(
            jax.tree.structure(state), _row_owners(transform, leaves, structure)
        )
        updates, rows = transform.update(
            jax.tree.unflatten(structure, [g.values if is_selected_rows(g) else g for g in leaves]),
            jax.tree.map(_gather, state, owners),
            None if params is None else jax.tree.map(_gather, params, merged),
            **extra,
        )
        return jax.tree.map(_like, updates, merged), jax.tree.map(_scatter, state, owners, rows)

    return SparseTransformation(transform.init, update)


def _row_owners(transform: Any, leaves: list[Any], structure: Any) -> list[SelectedRows | None]:
    """For each leaf of the state, the sparse gradient whose rows it has, if any.

    optax does not say, so `init` runs abstractly with a telltale height for each table.
    """
    base = 1 + max(max(jnp.shape(leaf), default=0) for leaf in leaves)

    def state_shapes(offset: int) -> list[tuple[int, ...]]:
        shapes = [
            jax.ShapeDtypeStruct(
                (offset + i, *leaf.shape[1:]) if is_selected_rows(leaf) else jnp.shape(leaf),
                jnp.result_type(leaf.dtype if is_selected_rows(leaf) else leaf),
            )
            for i, leaf in enumerate(leaves)
        ]
        state = jax.eval_shape(transform.init, structure.unflatten(shapes))
        return [leaf.shape for leaf in jax.tree.leaves(state)]

    owners = []
    for shape, other in zip(state_shapes(base), state_shapes(base + len(leaves)), strict=True):
        owner = None if shape == other else dict(enumerate(leaves)).get(shape[0] - base)
        if shape != other and not (is_selected_rows(owner) and owner.shape[1:] == shape[1:]):
            raise ArgumentError(
                "jf.optimizer.lazy needs an element-wise transform, but this one keeps statistics "
                "across a table's rows. Use it without lazy, on dense gradients."
            )
        owners.append(owner)
    return owners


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
