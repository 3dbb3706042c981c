"""Adding up the gradients of several batches for one update, with tables kept as rows."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _pytrees, sharding
from jaxfluid._faults import Fault, Site
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError
from jaxfluid.nn import StateDict
from jaxfluid.sparse import SelectedRows, apply_updates, is_selected_rows

# Whether the backward pass reaches each parameter: an array where the data decides it.
Reached = dict[str, bool | jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """What one batch adds to a step, beside its dense gradients. `rows` are weighted by `share`."""

    share: jax.Array
    loss: jax.Array
    fault: Fault | None
    rows: dict[str, SelectedRows]
    maybe_reached: dict[str, jax.Array]
    reached: frozenset[str] = dataclasses.field(metadata={"static": True})


def shares_of(batches: Sequence[PyTree], weights: Sequence[float] | None) -> list[np.float32]:
    """Each batch's part of the whole: by `weights`, or else by the rows of its first array."""

    def rows(batch: PyTree) -> int:
        leaves = _pytrees.leaves(batch, sharding.is_row_sharded)
        return next((len(leaf) for leaf in leaves if getattr(leaf, "ndim", 0)), 1)

    sizes = list(map(rows, batches) if weights is None else map(float, weights))
    if len(sizes) != len(batches) or not all(0 < size < math.inf for size in sizes):
        raise ArgumentError(
            f"The {len(batches)} batches have the weights {sizes}. Each needs one above 0, which "
            "by default is its number of rows."
        )
    return [np.float32(size / sum(sizes)) for size in sizes]


def weighted(
    params: StateDict,
    grads: StateDict,
    reached: Reached,
    loss: jax.Array,
    fault: Fault | None,
    share: jax.Array,
) -> tuple[StateDict, Part]:
    """Inside jit: a batch's dense gradients times `share`, and the rest. Both have 32 bits."""

    def scaled(leaf: jax.Array) -> jax.Array:
        return leaf * share if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf

    grads = jax.tree.map(scaled, grads)
    rows = {key: grad for key, grad in grads.items() if is_selected_rows(grad)}
    dense = {k: sharding.pad_like(params[k], grad) for k, grad in grads.items() if k not in rows}
    maybe = {key: flag for key, flag in reached.items() if not isinstance(flag, bool)}
    sure = frozenset(key for key, flag in reached.items() if flag is True)
    return dense, Part(share, loss, fault, rows, maybe, sure)


@functools.partial(jax.jit, donate_argnums=0)
def add_dense(sums: StateDict, grads: StateDict) -> StateDict:
    """`sums` with `grads` added in place."""
    return sums | {
        key: jax.tree.map(jnp.add, sums[key], grad) if key in sums else grad
        for key, grad in grads.items()
    }


def of_equal_length(parts: Sequence[Part]) -> list[Part]:
    """`parts` padded to the most rows, or each mix of lengths would compile the update again."""

    def padded(key: str, grad: SelectedRows) -> SelectedRows:
        most = max(len(part.rows[key].rows) for part in parts if key in part.rows)
        return grad if len(grad.rows) == most else _padded(grad, most)

    return [
        dataclasses.replace(part, rows={key: padded(key, x) for key, x in part.rows.items()})
        for part in parts
    ]


@functools.partial(jax.jit, static_argnums=1)
def _padded(grad: SelectedRows, length: int) -> SelectedRows:
    rows = jnp.pad(grad.rows, (0, length - len(grad.rows)), constant_values=grad.height)
    return SelectedRows(rows, sharding.pad_rows(grad.values, length), grad.height)


def combined(
    params: StateDict, sums: StateDict, parts: Sequence[Part]
) -> tuple[StateDict, Reached, jax.Array, Fault | None]:
    """Inside jit: the gradients, reach, loss and first fault of all the batches together."""
    params, sums = sharding.unpad((params, sums))

    def gradient(key: str) -> PyTree:
        total = sums.get(key)
        if pieces := [part.rows[key] for part in parts if key in part.rows]:
            rows = jax.tree.map(lambda *each: jnp.concatenate(each), *pieces)
            if total is None:
                if rows.dtype != params[key].dtype:  # so that repeats add up before the rounding
                    rows = rows.merge()
                return dataclasses.replace(rows, values=rows.values.astype(params[key].dtype))
            total = apply_updates(total, rows)
        return jax.tree.map(lambda x, param: x.astype(param.dtype), total, params[key])

    def reach(key: str) -> bool | jax.Array:
        if any(key in part.reached for part in parts):
            return True
        flags = [part.maybe_reached[key] for part in parts if key in part.maybe_reached]
        return jnp.stack(flags).any() if flags else False

    loss = jnp.stack([part.loss * part.share for part in parts]).sum()
    fault = _first_fault([part.fault for part in parts if part.fault is not None])
    return {k: gradient(k) for k in params}, {k: reach(k) for k in params}, loss, fault


def _first_fault(faults: Sequence[Fault]) -> Fault | None:
    """Batches of other shapes are traced apart, so each may have sites of its own."""
    if not faults:
        return None
    sites: list[Site] = []
    offsets = {}
    for own in dict.fromkeys(fault.sites for fault in faults):
        offsets[own] = len(sites)
        sites += own
    codes = jnp.stack([f.code + offsets[f.sites] * jnp.sign(f.code) for f in faults])
    first = jnp.argmax(codes != 0)
    return Fault(codes[first], jnp.stack([f.value for f in faults])[first], tuple(sites))
