"""Attention in one call, and the masks that Paddle's fused kernels describe in their own ways.

Queries are `[batch, queries, heads, width]`. A mask is true where a query sees a key.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._activation import dropout
from jaxfluid.functional._arrays import is_float


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    *,
    scale: float | None = None,
    dropout_key: jax.Array | None = None,
    name: str | None = None,
) -> jax.Array:
    """`softmax(scale * query @ key.T + attn_mask) @ value` for each head, in the query's layout.

    A query that sees no key gives zeros.

    Args:
        query: `[batch, queries, heads, width]`.
        key: `[batch, keys, heads, width]`. With fewer heads, each serves a run of the
            query's.
        value: likewise.
        attn_mask: broadcasts to `[batch, heads, queries, keys]`. Floats are added to the scores;
            with booleans or integers, a key is hidden where the mask is 0.
        dropout_p: the share of the weights that `dropout_key` drops in training.
        is_causal: query `i` sees only the keys up to `i`.
        scale: by default `width ** -0.5`.
    """
    query, key, value = jnp.asarray(query), jnp.asarray(key), jnp.asarray(value)
    scores = attention_scores(query, key, scale)
    masks = [attn_mask, band_mask(query.shape[1], key.shape[1], after=0) if is_causal else None]
    return attend(scores, value, masks, dropout_p * training, dropout_key)[0]


def attention_scores(query: jax.Array, key: jax.Array, scale: float | None = None) -> jax.Array:
    """`[batch, heads, queries, keys]`, in at least float32."""
    if (query.ndim, key.ndim) != (4, 4) or query.shape[2] % key.shape[2]:
        raise ArgumentError(
            "Attention takes arrays [batch, length, heads, width], where the key's heads divide "
            f"the query's, not {query.shape} and {key.shape}."
        )
    key = jnp.repeat(key, query.shape[2] // key.shape[2], 2)
    wide = jnp.promote_types(query.dtype, jnp.float32)
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=wide)
    return scores * (query.shape[-1] ** -0.5 if scale is None else scale)


def attend(
    scores: jax.Array,
    value: jax.Array,
    masks: list[ArrayLike | None],
    dropout_p: float = 0.0,
    key: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The weighted values, and the `logsumexp` `[batch, heads, queries]` of the masked scores."""
    for mask in (jnp.broadcast_to(mask, scores.shape) for mask in masks if mask is not None):
        scores = scores + mask if is_float(mask) else jnp.where(mask, scores, -jnp.inf)
    is_blind = (scores == -jnp.inf).all(-1, keepdims=True)
    scores = jnp.where(is_blind, 0, scores)
    weights = dropout(jnp.where(is_blind, 0, jax.nn.softmax(scores)), dropout_p, key=key)
    value = jnp.repeat(value, scores.shape[1] // value.shape[2], 2)
    totals = jnp.where(is_blind[..., 0], jnp.inf, jax.nn.logsumexp(scores, -1))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value), totals


def band_mask(
    queries: int, keys: int, before: int = -1, after: int = -1, shift: int = 0
) -> jax.Array:
    """Query `i` sees from `before` keys before key `i + shift` to `after` after; -1 is all."""
    return _within(jnp.arange(keys)[None] - jnp.arange(queries)[:, None] - shift, before, after)


def packed_mask(
    queries: int,
    keys: int,
    query_offsets: jax.Array,
    key_offsets: jax.Array,
    before: int = -1,
    after: int = -1,
    *,
    align_ends: bool = False,
    stride: int | None = None,
) -> jax.Array:
    """`band_mask` within each of the sequences that lie end to end, or one every `stride` rows.

    The offsets `[sequences + 1]` are the running sums of the lengths. `align_ends` matches a
    sequence's last query with its last key, instead of the first with the first.
    """

    def located(count: int, offsets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        rows = jnp.arange(count)
        sequence = rows // stride if stride else (rows[:, None] >= offsets[None, 1:]).sum(1)
        place = rows % stride if stride else rows - offsets[sequence]
        length = jnp.take(jnp.diff(offsets), sequence, mode="fill", fill_value=0)
        return sequence, place - length * align_ends, place < length

    ours, rows, is_query = (x[:, None] for x in located(queries, query_offsets))
    theirs, columns, is_key = (x[None] for x in located(keys, key_offsets))
    return (ours == theirs) & is_query & is_key & _within(columns - rows, before, after)


def column_mask(queries: int, bounds: jax.Array, causal: bool) -> jax.Array:
    """FlashMask's mask, from the rows `[batch, heads, keys, 1, 2 or 4]` that each key hides from.

    The first two bound a run below the diagonal, and the others one above it. What is left out is
    the end of the former and the start of the latter. With `causal`, no run lies above.
    """
    rows, edges = jnp.arange(queries)[None, None, :, None], jnp.unstack(bounds[:, :, None], axis=-1)
    if len(edges) not in ((1, 2) if causal else (2, 4)):
        raise ArgumentError(f"With causal={causal}, a key cannot have {len(edges)} row indices.")
    has_ends = len(edges) == (2 if causal else 4)
    hidden = (rows >= edges[0]) & (rows < edges[1] if has_ends else True)
    if not causal:
        hidden |= (rows < edges[-1]) & (rows >= edges[2] if has_ends else True)
    return ~hidden


def csr_mask(offsets: jax.Array, columns: jax.Array, keys: int) -> jax.Array:
    """The mask of the rows' offsets `[batch, heads, queries + 1]` into `[batch, heads, seen]`."""

    def one(offsets: jax.Array, columns: jax.Array) -> jax.Array:
        rows = jnp.searchsorted(offsets[1:], jnp.arange(columns.size), side="right")
        return jnp.zeros((offsets.size - 1, keys), bool).at[rows, columns].set(True, mode="drop")

    return jax.vmap(jax.vmap(one))(offsets, columns)


def _within(distance: jax.Array, before: int, after: int) -> jax.Array:
    return ((distance >= -before) | (before < 0)) & ((distance <= after) | (after < 0))
