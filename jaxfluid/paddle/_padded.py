"""Arrays whose true shape is only known when compiled code runs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """An array in the first corner of a larger one, whose shape does not depend on the data.

    Attributes:
        data: The values, followed along each axis by zeros.
        sizes: The true size of each axis, as an int or an int32 `[]`.
        lod: For packed sequences, their lengths: a `Padded` vector for each level, outermost first.
    """

    data: jax.Array
    sizes: tuple[Any, ...]
    lod: tuple["Padded", ...] = ()

    @classmethod
    def rows(cls, data: jax.Array, count: Any, lod: tuple["Padded", ...] = ()) -> "Padded":
        """`data`, of which the first `count` rows are real."""
        return cls(data, (count, *data.shape[1:]), lod)

    @property
    def count(self) -> Any:
        """The true number of rows."""
        return self.sizes[0]

    @property
    def mask(self) -> jax.Array:
        """Booleans in the shape of `data`, true where it is real."""
        real = jnp.ones(self.data.shape, bool)
        for axis, size in enumerate(self.sizes):
            real &= jax.lax.broadcasted_iota(jnp.int32, self.data.shape, axis) < size
        return real
