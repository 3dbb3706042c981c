"""Products of vectors and matrices, and their lengths."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import array, axis_of, operands, widened
from jaxfluid.functional._reduction import norm


def linear(
    x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, *, name: str | None = None
) -> jax.Array:
    """`x @ weight + bias`: `[..., in]` with `[in, out]` and `[out]` gives `[..., out]`."""
    x, weight = jnp.asarray(x), jnp.asarray(weight)
    if x.shape[-1:] != weight.shape[:1]:
        raise ArgumentError(
            f"A linear layer with {weight.shape[0]} input features got an input of shape {x.shape}."
        )
    # As one matrix, or XLA:CPU makes the gradient of a wide output once for each of its shapes.
    # JAX refuses that for a product of symbolic sizes whose sign it cannot prove.
    rows = math.prod(x.shape[:-1])
    y = (x.reshape(rows, x.shape[-1]) if jax.core.max_dim(rows, 0) == rows else x) @ weight
    y = y if bias is None else y + jnp.broadcast_to(bias, y.shape)
    return y.reshape(*x.shape[:-1], *weight.shape[1:])


def matmul(
    x: ArrayLike,
    y: ArrayLike,
    transpose_x: bool = False,
    transpose_y: bool = False,
    *,
    name: str | None = None,
) -> jax.Array:
    """`x @ y`, after swapping the last two axes of either. A vector is never transposed."""
    x, y = array(x), array(y)
    x, y = x.mT if transpose_x and x.ndim > 1 else x, y.mT if transpose_y and y.ndim > 1 else y
    return linear(x, y) if y.ndim == 2 else x @ y


def addmm(
    input: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    beta: float = 1.0,
    alpha: float = 1.0,
    *,
    name: str | None = None,
) -> jax.Array:
    """`beta * input + alpha * (x @ y)`. With a `beta` of 0, a NaN in `input` is ignored."""
    input, product = operands(input, matmul(x, y))
    return beta * (input if beta else jnp.zeros_like(input)) + alpha * product


def dot(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> jax.Array:
    """The inner product of two vectors, or of each pair of rows: not NumPy's matrix product."""
    return jnp.multiply(*operands(x, y)).sum(-1)


def cross(
    x: ArrayLike, y: ArrayLike, axis: int | None = None, *, name: str | None = None
) -> jax.Array:
    """The cross product along `axis`: by default the first of size 3, where NumPy has the last."""
    x, y = operands(x, y)
    if axis is None and 3 in x.shape:
        axis = x.shape.index(3)
    if axis is None or x.shape[axis_of(x, axis)] != 3:
        raise ArgumentError(f"A cross product needs an axis of size 3, in the shape {x.shape}.")
    return jnp.cross(x, y, axis=axis)


def dist(x: ArrayLike, y: ArrayLike, p: float = 2, *, name: str | None = None) -> jax.Array:
    """The `p`-norm of all of `x - y`."""
    return norm(jnp.subtract(*operands(x, y)).ravel(), p)


def _at_most(x: jax.Array, length: jax.Array, max_norm: float) -> jax.Array:
    is_long = length > max_norm
    return x * jnp.where(is_long, max_norm / jnp.where(is_long, length, 1), 1)


def clip_by_norm(x: ArrayLike, max_norm: float) -> jax.Array:
    """`x`, scaled down if its 2-norm exceeds `max_norm`."""
    return _at_most(x := array(x), norm(x.ravel()), max_norm)


def renorm(x: ArrayLike, p: float, axis: int, max_norm: float) -> jax.Array:
    """`x`, with each slice along `axis` scaled down if its `p`-norm exceeds `max_norm`."""
    rows = jnp.moveaxis(array(x), axis, 0)
    flat = rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))
    flat = _at_most(flat, norm(flat, p, 1, keepdim=True), max_norm)
    return jnp.moveaxis(flat.reshape(rows.shape), 0, axis)


def attention_weights(
    query: ArrayLike, key: ArrayLike, attn_mask: ArrayLike | None = None
) -> jax.Array:
    """How much each query attends to each key: float32 `[batch, heads, queries, keys]`.

    Args:
        query: `[batch, queries, heads, width]`, as `key` is `[batch, keys, heads, width]`.
        attn_mask: broadcasts to the result. Floats are added to the scores; with booleans or
            integers, a key is hidden where the mask is 0.
    """
    query = jnp.asarray(query)
    scores = widened(jnp.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key))
    if attn_mask is None:
        return jax.nn.softmax(scores)
    mask = jnp.asarray(attn_mask)
    pairs = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
    if mask.ndim > 4 or any(size not in (1, wanted) for size, wanted in pairs):
        raise ArgumentError(
            f"attn_mask has shape {mask.shape}, which does not broadcast to (batch, heads, queries,"
            f" keys) = {scores.shape}. For a padding mask [batch, keys], pass mask[:, None, None]."
        )
    if not jnp.issubdtype(mask.dtype, jnp.floating):
        mask = jnp.where(mask, 0.0, -1e9)  # finite, so a query that sees no key gives no NaN
    return jax.nn.softmax(scores + jnp.broadcast_to(mask, scores.shape))
