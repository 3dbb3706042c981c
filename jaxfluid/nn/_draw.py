"""Drawing a random array of any size in little more than its own memory, also over a mesh."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid.sharding import AXIS, by_row, padded_height

_BLOCK = 2**20

# The mesh over which the array now being drawn is split by row, if it is.
drawing_over = jax.make_user_context(default_value=None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def draw(
    sample: Callable[..., jax.Array],
    shape: tuple[int, ...],
    dtype: Any,
    key: jax.Array,
    *arguments: float,
) -> jax.Array:
    """`sample` in blocks of rows: one draw needs four times the result's memory."""
    if math.prod(shape) <= _BLOCK:
        return sample(key, shape, dtype, *arguments)
    rows = max(_BLOCK // math.prod(shape[1:]), 1)
    blocks = -(-shape[0] // rows)

    def values(block: Any) -> jax.Array:
        return sample(jax.random.fold_in(key, block), (rows, *shape[1:]), dtype, *arguments)

    def fill(block: Any, table: jax.Array) -> jax.Array:
        # The last block is moved up to fit, over a part of the one before.
        return jax.lax.dynamic_update_slice_in_dim(table, values(block), block * rows, axis=0)

    if (mesh := drawing_over.value) is None:
        return jax.lax.fori_loop(0, blocks, fill, jnp.zeros(shape, dtype))
    own = padded_height(shape[0], mesh.size) // mesh.size

    def shard() -> jax.Array:
        top = jax.lax.axis_index(AXIS) * own

        def fill_own(block: Any, part: jax.Array) -> jax.Array:
            places = jnp.minimum(block * rows, shape[0] - rows) - top + jnp.arange(rows)
            return part.at[places].set(values(block), mode="drop", wrap_negative_indices=False)

        stop = jnp.minimum((top + own) // rows + 2, blocks)
        return jax.lax.fori_loop(top // rows, stop, fill_own, jnp.zeros((own, *shape[1:]), dtype))

    split = by_row(mesh).spec
    padded = jax.shard_map(shard, mesh=mesh, in_specs=(), out_specs=split, check_vma=False)()
    return padded[: shape[0]]
