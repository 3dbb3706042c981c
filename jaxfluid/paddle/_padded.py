"""Arrays whose true shape is only known when compiled code runs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.export import register_value

_LEAST_BUCKET = 32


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


class Unbounded(Exception):
    """What an entry raises to be called again with the keyword `bound`, which is at least `size`.

    `at_most` is a bound that always holds, for a caller's trace, where `size` cannot be read.
    """

    def __init__(self, size: Any, at_most: int | None = None) -> None:
        super().__init__(size, at_most)
        self.size, self.at_most = size, at_most


def bucket(size: int) -> int:
    """The padded size for `size`. Few distinct ones mean few compilations."""
    return max(_LEAST_BUCKET, 1 << max(size - 1, 0).bit_length())


def resized(x: Any, shape: tuple[int, ...]) -> Any:
    """The first corner of `x`, or `x` followed by zeros, in `shape`.

    It goes through NumPy unless `x` is traced, since XLA would compile for each pair of shapes.
    """
    if x.shape == shape:
        return x
    if isinstance(x, jax.core.Tracer):
        edges = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
        return jax.lax.pad(x, np.zeros((), x.dtype), edges)
    corner = tuple(map(slice, map(min, shape, x.shape)))
    result = np.zeros(shape, x.dtype)
    result[corner] = np.asarray(x)[corner]
    return result


register_value(Padded, Padded)
