"""Multi-head attention and the Transformer encoder."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._basic import Dropout, Linear
from jaxfluid.nn._containers import Children, LayerList, hold
from jaxfluid.nn._layer import Attr, Layer
from jaxfluid.nn._norm import LayerNorm


class MultiHeadAttention(Layer):
    """Attend from `query` `[batch, queries, embed_dim]` to `key` and `value` `[batch, keys, *]`.

    `key` and `value` each default to `query`, and the result has its shape. With `need_weights`
    it is paired with the weights; `F.attention_weights` describes them and `attn_mask`.
    """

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
    ) -> PyTree:
        q = self.q_proj(query)
        k = self.k_proj(query if key is None else key)
        v = self.v_proj(query if value is None else value)
        if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or q.shape[0] != k.shape[0]:
            raise ArgumentError(
                "Attention needs a query [batch, queries, features] and a key and a value "
                f"[batch, keys, features], but they start {[x.shape[:-1] for x in (q, k, v)]}."
            )
        heads = (self.num_heads, self.embed_dim // self.num_heads)
        q, k, v = (x.reshape(*x.shape[:2], *heads) for x in (q, k, v))
        weights = self.drop(F.attention_weights(q, k, attn_mask))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)
        output = self.out_proj(mixed.reshape(*mixed.shape[:2], self.embed_dim))
        return (output, weights) if self.need_weights else output


class TransformerEncoderLayer(Layer):
    """Self-attention, then a two-layer network, on `[batch, steps, d_model]`.

    Each has a residual connection and a layer norm, which comes first if `normalize_before`.
    `attn_dropout` and `act_dropout` default to `dropout`. `weight_attr` and `bias_attr` may be
    pairs, for the attention and for the network.
    """

    d_model: int
    nhead: int
    dim_feedforward: int
    dropout: float = 0.1
    activation: str = "relu"
    attn_dropout: float | None = None
    act_dropout: float | None = None
    normalize_before: bool = False
    weight_attr: Attr | Sequence[Attr] = None
    bias_attr: Attr | Sequence[Attr] = None
    layer_norm_eps: float = 1e-5

    def setup(self) -> None:
        weights, biases = _pair(self.weight_attr), _pair(self.bias_attr)
        attn, act = (
            self.dropout if p is None else p for p in (self.attn_dropout, self.act_dropout)
        )
        self.self_attn = MultiHeadAttention(
            self.d_model, self.nhead, attn, weight_attr=weights[0], bias_attr=biases[0]
        )
        self.linear1 = Linear(
            self.d_model, self.dim_feedforward, weights[1], biases[1], self.activation
        )
        self.linear2 = Linear(self.dim_feedforward, self.d_model, weights[1], biases[1])
        self.norm1 = LayerNorm(self.d_model, epsilon=self.layer_norm_eps)
        self.norm2 = LayerNorm(self.d_model, epsilon=self.layer_norm_eps)
        self.drop_hidden, self.drop_branch = Dropout(act), Dropout(self.dropout)

    def __call__(self, src: ArrayLike, src_mask: ArrayLike | None = None) -> jax.Array:
        x = self._block(jnp.asarray(src), self.norm1, lambda x: self.self_attn(x, x, x, src_mask))
        return self._block(x, self.norm2, lambda x: self.linear2(self.drop_hidden(self.linear1(x))))

    @linen.nowrap
    def _block(self, x: jax.Array, norm: LayerNorm, branch: Callable[..., jax.Array]) -> jax.Array:
        if self.normalize_before:
            return x + self.drop_branch(branch(norm(x)))
        return norm(x + self.drop_branch(branch(x)))


def _pair(attr: Attr | Sequence[Attr]) -> Sequence[Attr]:
    if not isinstance(attr, Sequence):
        return attr, attr
    if len(attr) != 2:
        raise ArgumentError(f"Give one initialiser, or two for attention and network, not {attr}.")
    return attr


class _Encoder(Layer):
    num_layers: int
    children: Children = dataclasses.field(repr=False)

    def setup(self) -> None:
        parts = dict(self.children.named)
        first = parts["encoder_layer"]
        names = {field.name for field in dataclasses.fields(first) if field.init}
        arguments = {name: getattr(first, name) for name in names - {"name", "parent"}}
        copies = [type(first)(**arguments) for _ in range(self.num_layers - 1)]
        self.layers = LayerList([first, *copies])
        self.norm = parts.get("norm")

    def __call__(self, src: ArrayLike, src_mask: ArrayLike | None = None) -> jax.Array:
        x = jnp.asarray(src)
        for layer in self.layers:
            x = layer(x, src_mask)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Encoder):
    """`num_layers` layers like `encoder_layer`, each with its own weights, then `norm` if given.

    It maps `[batch, steps, d_model]` to the same shape.
    """

    def __init__(
        self,
        encoder_layer: linen.Module | None = None,
        num_layers: int = 0,
        norm: linen.Module | None = None,
        *,
        children: Children | None = None,  # how linen's clone() passes the layers back in
        **module_args: Any,
    ) -> None:
        if children is None and not isinstance(encoder_layer, linen.Module):
            raise ArgumentTypeError(f"encoder_layer must be a layer, not {encoder_layer!r}.")
        if num_layers < 1:
            raise ArgumentError(f"num_layers must be given and at least 1, got {num_layers}.")
        parts = [("encoder_layer", encoder_layer), *([] if norm is None else [("norm", norm)])]
        _Encoder.__init__(self, num_layers, children or hold(parts), **module_args)
