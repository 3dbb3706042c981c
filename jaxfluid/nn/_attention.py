"""Multi-head attention, and its caches for decoding step by step."""

from typing import ClassVar, NamedTuple

import flax.linen as linen
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._basic import Dropout, Linear
from jaxfluid.nn._layer import Attr, Layer

_NEEDS = (
    "Attention needs a query [batch, queries, features] "
    "and a key and a value [batch, keys, features]"
)


class Cache(NamedTuple):
    """The keys and values so far, each `[batch, heads, steps, width]`. Each call adds its own."""

    k: jax.Array
    v: jax.Array


class StaticCache(NamedTuple):
    """Keys and values `[batch, heads, steps, width]` that stand in for those of each call."""

    k: jax.Array
    v: jax.Array


AnyCache = Cache | StaticCache


class MultiHeadAttention(Layer):
    """Attend from `query` `[batch, queries, embed_dim]` to `key` and `value` `[batch, keys, *]`.

    `key` and `value` each default to `query`, and the result has its shape. With `need_weights`
    it is paired with the weights; `F.attention_weights` describes them and `attn_mask`. With a
    `cache` from `gen_cache`, the cache for the next call comes last in the result.
    """

    Cache: ClassVar[type] = Cache
    StaticCache: ClassVar[type] = StaticCache

    embed_dim: int
    num_heads: int
    dropout: float = 0.0
    kdim: int | None = None
    vdim: int | None = None
    need_weights: bool = False
    weight_attr: Attr = None
    bias_attr: Attr = None

    def setup(self) -> None:
        if self.num_heads < 1 or self.embed_dim % self.num_heads:
            raise ArgumentError(
                f"embed_dim ({self.embed_dim}) must be a multiple of num_heads ({self.num_heads})."
            )
        rest = (self.embed_dim, self.weight_attr, self.bias_attr)
        self.q_proj = Linear(self.embed_dim, *rest)
        self.k_proj = Linear(self.kdim or self.embed_dim, *rest)
        self.v_proj = Linear(self.vdim or self.embed_dim, *rest)
        self.out_proj = Linear(self.embed_dim, *rest)
        self.drop = Dropout(self.dropout)

    def __call__(
        self,
        query: ArrayLike,
        key: ArrayLike | None = None,
        value: ArrayLike | None = None,
        attn_mask: ArrayLike | None = None,
        cache: AnyCache | None = None,
    ) -> PyTree:
        q = self._heads(self.q_proj(query))
        if isinstance(cache, StaticCache):
            k, v = self._cached(cache, q)
        else:
            k = self._heads(self.k_proj(query if key is None else key))
            v = self._heads(self.v_proj(query if value is None else value))
        if k.shape != v.shape or q.shape[0] != k.shape[0]:
            raise ArgumentError(f"{_NEEDS}, but they start {[x.shape[:2] for x in (q, k, v)]}.")
        if cache is not None and not isinstance(cache, StaticCache):
            k, v = (jnp.concatenate(x, 1) for x in zip(self._cached(cache, q), (k, v), strict=True))
            cache = Cache(k.swapaxes(1, 2), v.swapaxes(1, 2))
        weights = self.drop(F.attention_weights(q, k, attn_mask))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)
        output = self.out_proj(mixed.reshape(*mixed.shape[:2], self.embed_dim))
        extras = [weights] * self.need_weights + [cache] * (cache is not None)
        return (output, *extras) if extras else output

    def compute_kv(self, key: ArrayLike, value: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """The projections of `[batch, keys, *]`, each as `[batch, heads, keys, width]`."""
        k, v = self._heads(self.k_proj(key)), self._heads(self.v_proj(value))
        return k.swapaxes(1, 2), v.swapaxes(1, 2)

    def gen_cache(
        self, key: ArrayLike, value: ArrayLike | None = None, type: type = Cache
    ) -> AnyCache:
        """The cache for a first call.

        A `StaticCache` holds the projections of `key` and `value`. A `Cache` is empty, for the
        batch of `key`; but given a `value`, it holds the two as they are.
        """
        if type is StaticCache:
            return StaticCache(*self.compute_kv(key, key if value is None else value))
        if type is not Cache:
            raise ArgumentTypeError(
                f"type must be MultiHeadAttention.Cache or .StaticCache, not {type!r}."
            )
        if value is not None:
            return Cache(jnp.asarray(key), jnp.asarray(value))
        (key,) = self.cast(jnp.asarray(key))
        shape = (jnp.shape(key)[0], self.num_heads, 0, self.embed_dim // self.num_heads)
        return Cache(jnp.zeros_like(key, shape=shape), jnp.zeros_like(key, shape=shape))

    @linen.nowrap
    def _heads(self, x: jax.Array) -> jax.Array:
        if x.ndim != 3:
            raise ArgumentError(f"{_NEEDS}, but one starts {x.shape[:-1]}.")
        return x.reshape(*x.shape[:2], self.num_heads, self.embed_dim // self.num_heads)

    @linen.nowrap
    def _cached(self, cache: AnyCache, q: jax.Array) -> list[jax.Array]:
        """The arrays of `cache`, in the layout and the dtype of the projected query."""
        if not isinstance(cache, AnyCache):
            raise ArgumentTypeError(
                f"cache must be a Cache or StaticCache from gen_cache, not {type(cache).__name__}."
            )
        batch, _, heads, width = q.shape
        k, v = map(jnp.shape, cache)
        if k != v or (*k[:2], *k[3:]) != (batch, heads, width):
            raise ArgumentError(
                f"The cache must hold two arrays of shape ({batch}, {heads}, steps, {width}), not "
                f"{k} and {v}. Make it with gen_cache, from a batch of the query's size."
            )
        return [jnp.asarray(x, q.dtype).swapaxes(1, 2) for x in cache]
