"""The Transformer: its encoder, its decoder, and their layers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._attention import AnyCache, MultiHeadAttention, StaticCache
from jaxfluid.nn._basic import Dropout, Linear
from jaxfluid.nn._containers import Children, LayerList, hold
from jaxfluid.nn._layer import Attr, Layer
from jaxfluid.nn._norm import LayerNorm

Attrs = Attr | Sequence[Attr]


class _Block(Layer):
    """What the layers of the encoder and of the decoder share."""

    d_model: int
    nhead: int
    dim_feedforward: int
    dropout: float = 0.1
    activation: str = "relu"
    attn_dropout: float | None = None
    act_dropout: float | None = None
    normalize_before: bool = False
    weight_attr: Attrs = None
    bias_attr: Attrs = None
    layer_norm_eps: float = 1e-5

    @linen.nowrap
    def _make(self, *attentions: str) -> None:
        """Makes the attentions of those names, the network, and a norm for each."""
        parts = len(attentions) + 1
        weights, biases = _each(self.weight_attr, parts), _each(self.bias_attr, parts)
        attn, act = (
            self.dropout if p is None else p for p in (self.attn_dropout, self.act_dropout)
        )
        for name, weight, bias in zip(attentions, weights, biases, strict=False):
            layer = MultiHeadAttention(
                self.d_model, self.nhead, attn, weight_attr=weight, bias_attr=bias
            )
            setattr(self, name, layer)
        self.linear1 = Linear(
            self.d_model, self.dim_feedforward, weights[-1], biases[-1], self.activation
        )
        self.linear2 = Linear(self.dim_feedforward, self.d_model, weights[-1], biases[-1])
        for number in range(1, parts + 1):
            setattr(self, f"norm{number}", LayerNorm(self.d_model, epsilon=self.layer_norm_eps))
        self.drop_hidden, self.drop_branch = Dropout(act), Dropout(self.dropout)

    @linen.nowrap
    def _attend(
        self,
        x: jax.Array,
        norm: LayerNorm,
        attention: MultiHeadAttention,
        memory: ArrayLike | None,
        mask: ArrayLike | None,
        cache: AnyCache | None,
    ) -> tuple[jax.Array, AnyCache | None]:
        result = attention(norm(x) if self.normalize_before else x, memory, memory, mask, cache)
        y, cache = (result, None) if cache is None else result
        return self._joined(x, y, norm), cache

    @linen.nowrap
    def _network(self, x: jax.Array, norm: LayerNorm) -> jax.Array:
        hidden = self.linear1(norm(x) if self.normalize_before else x)
        return self._joined(x, self.linear2(self.drop_hidden(hidden)), norm)

    @linen.nowrap
    def _joined(self, x: jax.Array, branch: jax.Array, norm: LayerNorm) -> jax.Array:
        y = x + self.drop_branch(branch)
        return y if self.normalize_before else norm(y)


def _each(attr: Attrs, parts: int) -> Sequence[Attr]:
    if not isinstance(attr, Sequence):
        return [attr] * parts
    if len(attr) != parts:
        which = "two for attention" if parts == 2 else "three for self-attention, cross-attention"
        raise ArgumentError(f"Give one initialiser, or {which} and network, not {attr}.")
    return attr


class TransformerEncoderLayer(_Block):
    """Self-attention, then a two-layer network, on `[batch, steps, d_model]`.

    Each has a residual connection and a layer norm, which comes first if `normalize_before`.
    `attn_dropout` and `act_dropout` default to `dropout`. `weight_attr` and `bias_attr` may be
    pairs, for the attention and for the network. With a `cache`, it returns `(output, cache)`.
    """

    def setup(self) -> None:
        self._make("self_attn")

    def __call__(
        self, src: ArrayLike, src_mask: ArrayLike | None = None, cache: AnyCache | None = None
    ) -> PyTree:
        x, cache = self._attend(jnp.asarray(src), self.norm1, self.self_attn, None, src_mask, cache)
        x = self._network(x, self.norm2)
        return x if cache is None else (x, cache)

    def gen_cache(self, src: ArrayLike) -> AnyCache:
        """An empty `Cache` for the batch of `src`."""
        return self.self_attn.gen_cache(src)


class TransformerDecoderLayer(_Block):
    """Self-attention on `tgt` `[batch, steps, d_model]`, attention to `memory`, then a network.

    The arguments are those of `TransformerEncoderLayer`, but `weight_attr` and `bias_attr` may be
    triples. With a `cache`, it returns `(output, cache)`.
    """

    def setup(self) -> None:
        self._make("self_attn", "cross_attn")

    def __call__(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        cache: Sequence[AnyCache] | None = None,
    ) -> PyTree:
        if cache is not None and (isinstance(cache, AnyCache) or len(cache) != 2):
            raise ArgumentError("cache must be the pair (Cache, StaticCache) from gen_cache.")
        if memory is None and cache is None:
            raise ArgumentTypeError("memory must be the encoder's output, not None.")
        past, static = (None, None) if cache is None else cache
        x, past = self._attend(jnp.asarray(tgt), self.norm1, self.self_attn, None, tgt_mask, past)
        x, static = self._attend(x, self.norm2, self.cross_attn, memory, memory_mask, static)
        x = self._network(x, self.norm3)
        return x if cache is None else (x, (past, static))

    def gen_cache(self, memory: ArrayLike) -> tuple[AnyCache, AnyCache]:
        """An empty `Cache` for the self-attention, and the `StaticCache` of `memory`."""
        static = self.cross_attn.gen_cache(memory, memory, StaticCache)
        return self.self_attn.gen_cache(memory), static


class _Stack(Layer):
    num_layers: int
    children: Children = dataclasses.field(repr=False)

    def setup(self) -> None:
        (_, first), *norm = self.children.named
        names = {field.name for field in dataclasses.fields(first) if field.init}
        arguments = {name: getattr(first, name) for name in names - {"name", "parent"}}
        copies = [type(first)(**arguments) for _ in range(self.num_layers - 1)]
        self.layers = LayerList([first, *copies])
        self.norm = dict(norm).get("norm")

    @linen.nowrap
    def _run(
        self, x: ArrayLike, others: Sequence[PyTree], cache: Sequence[PyTree] | None
    ) -> PyTree:
        if cache is not None and len(cache) != self.num_layers:
            raise ArgumentError(
                f"cache has {len(cache)} items for {self.num_layers} layers. Pass what gen_cache "
                "or the last call returned."
            )
        x, updated = jnp.asarray(x), []
        for position, layer in enumerate(self.layers):
            if cache is None:
                x = layer(x, *others)
            else:
                x, own = layer(x, *others, cache[position])
                updated.append(own)
        x = x if self.norm is None else self.norm(x)
        return x if cache is None else (x, updated)


def _parts(name: str, layer: object, num_layers: int, norm: object) -> Children:
    if not isinstance(layer, linen.Module):
        raise ArgumentTypeError(f"{name} must be a layer, not {layer!r}.")
    if num_layers < 1:
        raise ArgumentError(f"num_layers must be given and at least 1, got {num_layers}.")
    return hold([(name, layer), *([] if norm is None else [("norm", norm)])])


class TransformerEncoder(_Stack):
    """`num_layers` layers like `encoder_layer`, each with its own weights, then `norm` if given.

    It maps `[batch, steps, d_model]` to the same shape. With a `cache`, it returns
    `(output, cache)`.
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
        children = children or _parts("encoder_layer", encoder_layer, num_layers, norm)
        _Stack.__init__(self, num_layers, children, **module_args)

    def __call__(
        self,
        src: ArrayLike,
        src_mask: ArrayLike | None = None,
        cache: Sequence[AnyCache] | None = None,
    ) -> PyTree:
        return self._run(src, [src_mask], cache)

    def gen_cache(self, src: ArrayLike) -> list[AnyCache]:
        """For each layer, an empty `Cache` for the batch of `src`."""
        return [layer.gen_cache(src) for layer in self.layers]


class TransformerDecoder(_Stack):
    """`num_layers` layers like `decoder_layer`, each with its own weights, then `norm` if given.

    It maps `tgt` `[batch, steps, d_model]` to the same shape. With a `cache`, `tgt` holds only the
    new steps, and it returns `(output, cache)`.
    """

    def __init__(
        self,
        decoder_layer: linen.Module | None = None,
        num_layers: int = 0,
        norm: linen.Module | None = None,
        *,
        children: Children | None = None,
        **module_args: Any,
    ) -> None:
        children = children or _parts("decoder_layer", decoder_layer, num_layers, norm)
        _Stack.__init__(self, num_layers, children, **module_args)

    def __call__(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        cache: Sequence[Sequence[AnyCache]] | None = None,
    ) -> PyTree:
        return self._run(tgt, [memory, tgt_mask, memory_mask], cache)

    def gen_cache(self, memory: ArrayLike, do_zip: bool = False) -> list[tuple[AnyCache, ...]]:
        """Each layer's `(Cache, StaticCache)`; with `do_zip`, all of one kind, then the other."""
        cache = [layer.gen_cache(memory) for layer in self.layers]
        return list(zip(*cache, strict=True)) if do_zip else cache


class Transformer(Layer):
    """An `encoder` of `src` and a `decoder` of `tgt`, each `[batch, steps, d_model]`.

    The result has the shape of `tgt`. `weight_attr` and `bias_attr` may be pairs, for the
    attentions and the networks, or triples, with the cross-attention in the middle.
    `custom_encoder` and `custom_decoder` replace the standard ones, under the same keys.

    Example:
        >>> model = nn.Transformer(8, 2, 1, 1, 16)
        >>> params, buffers = jf.init(model, jax.random.key(0))
        >>> src, tgt = jnp.ones((1, 5, 8)), jnp.ones((1, 3, 8))
        >>> mask = model.generate_square_subsequent_mask(3)
        >>> jf.apply(model, params, buffers, src, tgt, tgt_mask=mask)[0].shape
        (1, 3, 8)
    """

    d_model: int = 512
    nhead: int = 8
    num_encoder_layers: int = 6
    num_decoder_layers: int = 6
    dim_feedforward: int = 2048
    dropout: float = 0.1
    activation: str = "relu"
    attn_dropout: float | None = None
    act_dropout: float | None = None
    normalize_before: bool = False
    weight_attr: Attrs = None
    bias_attr: Attrs = None
    custom_encoder: Any = dataclasses.field(default=None, repr=False)
    custom_decoder: Any = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("custom_encoder", "custom_decoder"):
            if not isinstance(given := getattr(self, name), Children | None):
                # Or linen would adopt it under the name of the field.
                object.__setattr__(self, name, hold([given]))
        super().__post_init__()

    def setup(self) -> None:
        if self.custom_encoder is None:
            layer = self._block(TransformerEncoderLayer, lambda attrs: attrs[::2])
            self.encoder = TransformerEncoder(
                layer, self.num_encoder_layers, LayerNorm(self.d_model)
            )
        else:
            self.encoder = self.custom_encoder.named[0][1]
        if self.custom_decoder is None:
            layer = self._block(TransformerDecoderLayer, lambda attrs: attrs)
            self.decoder = TransformerDecoder(
                layer, self.num_decoder_layers, LayerNorm(self.d_model)
            )
        else:
            self.decoder = self.custom_decoder.named[0][1]

    def __call__(
        self,
        src: ArrayLike,
        tgt: ArrayLike,
        src_mask: ArrayLike | None = None,
        tgt_mask: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
    ) -> jax.Array:
        memory = self.encoder(src, src_mask=src_mask)
        return self.decoder(tgt, memory, tgt_mask=tgt_mask, memory_mask=memory_mask)

    @linen.nowrap
    def generate_square_subsequent_mask(self, length: int) -> jax.Array:
        """`[length, length]`: 0 where a step may see another, and `-inf` for the later ones."""
        return jnp.triu(jnp.full((length, length), -jnp.inf, jnp.float32), 1)

    @linen.nowrap
    def _block(self, kind: type[_Block], pick: Callable[[Sequence[Attr]], Attrs]) -> _Block:
        weights, biases = (
            pick(_triple(attr)) if isinstance(attr, Sequence) else attr
            for attr in (self.weight_attr, self.bias_attr)
        )
        return kind(
            self.d_model,
            self.nhead,
            self.dim_feedforward,
            self.dropout,
            self.activation,
            self.attn_dropout,
            self.act_dropout,
            self.normalize_before,
            weights,
            biases,
        )


def _triple(attrs: Sequence[Attr]) -> Sequence[Attr]:
    """For self-attention, cross-attention and network."""
    if not 1 <= len(attrs) <= 3:
        raise ArgumentError(f"Give one, two or three initialisers, not {attrs}.")
    return attrs if len(attrs) == 3 else (attrs[0], attrs[0], attrs[-1])
