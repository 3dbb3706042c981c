"""Values whose gradient is not their derivative, such as straight-through estimates."""

import jax
from jax.typing import ArrayLike


@jax.custom_jvp
def with_gradient_of(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """`value`, with the gradient of `surrogate`, which has its shape and dtype.

    Adding `surrogate - stop_gradient(surrogate)` would turn an infinity into NaN.
    """
    return value


with_gradient_of.defjvp(lambda primals, tangents: (with_gradient_of(*primals), tangents[1]))


def scale_gradient(x: jax.Array, factor: ArrayLike) -> jax.Array:
    """`x`, with its gradient multiplied by `factor`."""
    return with_gradient_of(x, (x * jax.lax.stop_gradient(factor)).astype(x.dtype))
