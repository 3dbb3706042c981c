"""Making an embedding table shard by shard, with the values that one device would get."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid.nn._draw import drawing_over
from jaxfluid.nn.initializer import Assign, Initializer
from jaxfluid.sharding import RowSharded, by_row, pad_rows, padded_height, shard_rows

# While `jf.init` runs: the mesh, and the keys of the parameters to split over it.
splitting = jax.make_user_context(default_value=(None, frozenset()))


@dataclasses.dataclass(frozen=True)
class WithZeroRow:
    """The initialiser `draw`, with zeros in one row."""

    draw: Initializer
    row: int

    def __call__(self, *args: Any) -> jax.Array:
        return jnp.asarray(self.draw(*args)).at[self.row].set(0)


def create_sharded(
    mesh: Any, draw: Initializer, key: jax.Array, shape: tuple[int, ...], dtype: Any
) -> RowSharded:
    """`draw(key, shape, dtype)` split over `mesh`; no device holds more than its own rows."""
    height = shape[0]
    if isinstance(draw, WithZeroRow):
        row, table = draw.row % height, create_sharded(mesh, draw.draw, key, shape, dtype)

        def clear(array: jax.Array) -> jax.Array:
            return jnp.where(jax.lax.broadcasted_iota(int, array.shape, 0) == row, 0, array)

        cleared = jax.jit(clear, out_shardings=by_row(mesh), donate_argnums=0)(table.array)
        return RowSharded(cleared, height)
    if isinstance(draw, Assign):  # jit would bake the whole array into each device's program
        return shard_rows(draw._checked(shape), mesh, dtype)

    def create(data: jax.Array) -> jax.Array:
        own = jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
        return pad_rows(jnp.asarray(draw(own, shape, dtype)), padded_height(height, mesh.size))

    with drawing_over(mesh):
        data = jax.device_get(jax.random.key_data(key))
        return RowSharded(jax.jit(create, out_shardings=by_row(mesh))(data), height)
