"""The TDM network, under PaddleRec's parameter names, and its training loss."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any, ClassVar

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid import nn
from jaxfluid._checks import whole_number
from jaxfluid._repr import keywords
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.functional import activation, checked_ids, take_rows
from jaxfluid.tdm._sampler import (
    TreeTables,
    draw_negatives,
    draw_shared_negatives,
    item_paths,
    negative_counts,
    sorted_positions,
)
from jaxfluid.tdm.tree import INFO_KEY, LAYER, LAYER_KEY, TRAVEL_KEY, Tree

TABLE_KEY, INPUT_KEY = "TDM_Tree_Emb", "trans.input_fc.weight"
_MOST_SLICES = 16
_FIELDS = (
    "tree",
    "input_emb_size",
    "node_emb_size",
    "neg_sampling_list",
    "output_positive",
    "act",
    "share_negatives",
)


class TDM(nn.Layer):
    """Scores how well a node of `tree` fits a query.

    On layer l, with the node's embedding e:

        u = act(layer_fc[l](input_fc(query)))
        h = act(concat_fc[l]([u, e]))
        score = softmax(cls_fc(h))[1]

    Train it by minimizing `loss`, and retrieve items with `search`.

    Attributes:
        tree: N nodes on L layers. Its tables are the model's buffers.
        input_emb_size: I, the width of a query.
        node_emb_size: E, the width of a node's embedding and of the hidden layers.
        neg_sampling_list: How many negatives to draw on each layer. The default is 6, or all that
            a smaller layer can give.
        output_positive: Whether the nodes on an item's path are among the samples.
        act: The name of the activation.
        share_negatives: How many neighbouring queries of a batch share each draw of negatives.
            The expected loss is the same, and a step touches fewer rows. With 1, each draws alone.

    Example:
        >>> model = jf.tdm.TDM(jf.tdm.Tree.balanced(4), input_emb_size=3, node_emb_size=8)
        >>> params, buffers = jf.init(model, jax.random.key(0))
        >>> scores, _ = jf.to_static(model)(params, buffers, jnp.ones((1, 3)), jnp.array([[1, 2]]))
        >>> scores.shape
        (1, 2)
    """

    keys_are_names: ClassVar[bool] = True  # PaddleRec names each variable itself

    tree: Tree
    input_emb_size: int
    node_emb_size: int = 64
    neg_sampling_list: Sequence[int] | None = None
    output_positive: bool = True
    act: str = "tanh"
    share_negatives: int = 8

    def __post_init__(self) -> None:
        if not isinstance(self.tree, Tree):
            raise ArgumentTypeError(f"tree must be a jf.tdm.Tree, not {type(self.tree).__name__}.")
        for name in ("input_emb_size", "node_emb_size", "share_negatives"):
            whole_number(name, getattr(self, name))
        activation(self.act)
        self.neg_sampling_list = negative_counts(self.tree.layer_sizes, self.neg_sampling_list)
        if not self.output_positive and not any(self.neg_sampling_list):
            raise ArgumentError("With output_positive off, neg_sampling_list cannot be all zeros.")
        super().__post_init__()

    def __repr__(self) -> str:
        # Without the children, which exist only to give the weights PaddleRec's names.
        fields = {name: getattr(self, name) for name in (*_FIELDS, "compute_dtype")}
        return f"{type(self).__name__}({', '.join(keywords(fields, {'compute_dtype': None}))})"

    def setup(self) -> None:
        tree, width = self.tree, self.node_emb_size
        self.table = self.create_parameter(TABLE_KEY, (tree.n_nodes, width))
        # These only hold weights. Their nesting spells PaddleRec's names for them.
        input_fc = nn.Linear(self.input_emb_size, width)
        layer_fc = _PerLayerLinear(tree.n_layers, width, width)
        self.trans = nn.LayerList([("input_fc", input_fc), ("layer_fc", layer_fc)])
        self.cls = nn.LayerList([("concat_fc", _PerLayerLinear(tree.n_layers, 2 * width, width))])
        self.tdm = nn.LayerList([("cls_fc", nn.Linear(width, 2))])
        self.tables = declare_tables(self, tree)

    @linen.nowrap
    def sparse_tables(self) -> Sequence[str]:
        return (TABLE_KEY,)

    def __call__(self, queries: ArrayLike, nodes: ArrayLike) -> jax.Array:
        """The scores `[B, n]` of `nodes` (`[B, n]`, from any layers) for `queries` (`[B, I]`).

        Node 0, which pads, scores 0.
        """
        scorer = Scorer(self, queries)
        ids = checked_ids(nodes, self.tree.n_nodes, "node")
        if ids.ndim != 2 or len(ids) != scorer.batch_size:
            raise ArgumentError(f"nodes must have shape [{scorer.batch_size}, n], got {ids.shape}.")
        rows = F.embedding(ids, self.table, padding_idx=0, sparse=True)
        depths = take_rows(self.tables.info, ids, fill=1)[..., LAYER]
        scores = jnp.zeros(ids.shape, rows.dtype)
        for layer in range(self.tree.n_layers):
            logits = scorer.layer_logits(layer, rows @ scorer.node_weight(layer))
            scores = jnp.where(depths == layer + 1, jax.nn.sigmoid(logits), scores)
        return scores

    def loss(self, queries: ArrayLike, items: ArrayLike) -> jax.Array:
        """The mean cross-entropy over samples for `items` (`[B]`) and `queries` (`[B, I]`)."""
        return self.loss_and_scores(queries, items)[0]

    def loss_and_scores(
        self, queries: ArrayLike, items: ArrayLike
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array, jax.Array]]:
        """The `loss` for `queries` (`[B, I]`) and `items` (`[B]`), and what a metric needs.

        That is `(scores, labels, mask)` of the S samples of each query, each `[S, B]`.
        """
        scorer, paths = Scorer(self, queries), item_paths(self.tables, items)
        if paths.shape[1] != scorer.batch_size:
            raise ArgumentError(f"Got {scorer.batch_size} queries but {paths.shape[1]} items.")
        logits, labels, mask = _score_samples(self, scorer, paths)
        losses = jax.nn.softplus(jnp.where(labels, -logits, logits))
        loss = jnp.where(mask, losses, 0).sum() / jnp.maximum(mask.sum(), 1)
        loss = jnp.where(jnp.any(paths < 0), jnp.nan, loss)
        return loss, (jax.nn.sigmoid(logits), labels, mask)


def declare_tables(layer: nn.Layer, tree: Tree) -> TreeTables:
    """The tables of `tree`, as buffers of `layer`. Call it in `setup()`."""
    travel = layer.create_buffer(TRAVEL_KEY, lambda: jax.device_put(tree.travel, may_alias=True))
    info = layer.create_buffer(INFO_KEY, lambda: jax.device_put(tree.info, may_alias=True))
    nodes = layer.create_buffer(LAYER_KEY, lambda: tree.buffers()[LAYER_KEY])
    return TreeTables(
        jnp.asarray(travel.value), jnp.asarray(info.value), jnp.ravel(nodes.value), tree.layer_sizes
    )


class _PerLayerLinear(nn.Layer):
    """One weight and bias for each layer of the tree: "weight.0", "bias.0", ..."""

    n_layers: int
    in_features: int
    out_features: int

    def setup(self) -> None:
        self.weight = nn.ParameterList([(self.in_features, self.out_features)] * self.n_layers)
        self.bias = nn.ParameterList(
            [(self.out_features,)] * self.n_layers, jax.nn.initializers.zeros
        )


def checked_queries(queries: ArrayLike, width: int) -> jax.Array:
    """`queries`, which must be `[B, width]`."""
    queries = jnp.asarray(queries)
    if queries.shape[1:] != (width,):
        raise ArgumentError(
            f"queries must have shape [batch, {width}] (input_emb_size), got {queries.shape}."
        )
    return queries


class Scorer:
    """A bound `TDM` with queries `[B, I]` fed in, ready to score nodes.

    `concat_fc([u, e])` is `u @ top half + e @ bottom half`. The query's term is the same for all
    nodes of a layer, and the node's term for all queries, so each is computed once.
    """

    def __init__(self, net: TDM, queries: ArrayLike) -> None:
        queries = checked_queries(queries, net.input_emb_size)
        layer_fc, concat_fc, head = net.trans["layer_fc"], net.cls["concat_fc"], net.tdm["cls_fc"]
        self.query = net.trans["input_fc"](queries)
        self.batch_size, self.width = self.query.shape
        self.layer_weights, self.layer_biases = layer_fc.weight(), layer_fc.bias()
        self.concat_weights, self.concat_biases = concat_fc.weight(), concat_fc.bias()
        self.head_weight, self.head_bias = head.weight, head.bias
        self.act = activation(net.act)

    def query_terms(self, layers: Sequence[int]) -> jax.Array:
        """The queries' part of `concat_fc`, `[G, B, E]` for G layers."""

        def stack(arrays: Sequence[jax.Array]) -> jax.Array:
            return jnp.stack([arrays[layer] for layer in layers])

        query = _repeated(self.query[None], 0, len(layers))
        own = self.act(query @ stack(self.layer_weights) + stack(self.layer_biases)[:, None])
        top = jnp.stack([self.concat_weights[layer][: self.width] for layer in layers])
        return own @ top + stack(self.concat_biases)[:, None]

    def node_weight(self, layer: int) -> jax.Array:
        """The nodes' half of `concat_fc` on one layer, `[E, E]`."""
        return self.concat_weights[layer][self.width :]

    def head(self) -> tuple[jax.Array, jax.Array]:
        """The weight `[E]` and the bias that give the log-odds."""
        # A softmax over two logits is the sigmoid of their difference.
        weight, bias = self.head_weight, self.head_bias
        return weight[:, 1] - weight[:, 0], bias[1] - bias[0]

    def logits(self, joined: jax.Array) -> jax.Array:
        """From the output of `concat_fc`, `[..., E]`, to the log-odds `[...]`."""
        weight, bias = self.head()
        return self.act(joined) @ weight + bias

    def layer_logits(self, layer: int, node_terms: jax.Array) -> jax.Array:
        """The log-odds `[B, n]` of one layer's nodes, from their terms `[B or 1, n, E]`."""
        own = self.act(F.linear(self.query, self.layer_weights[layer], self.layer_biases[layer]))
        top = self.concat_weights[layer][: self.width]
        return self.logits(node_terms + F.linear(own, top, self.concat_biases[layer])[:, None])


def _score_samples(net: TDM, scorer: Scorer, paths: jax.Array) -> tuple[jax.Array, ...]:
    """Draws S samples for each of `paths` (`[L, B]`): their log-odds, labels and mask, `[S, B]`.

    Consecutive layers of one kind are scored in one batched product.
    """
    tables, counts, batch = net.tables, net.neg_sampling_list, scorer.batch_size
    assert counts is not None
    draws, positive = -(-batch // net.share_negatives), int(net.output_positive)

    def kind(layer: int) -> int | None:
        """None for a narrow layer, with fewer nodes than samples; else its count of negatives."""
        samples = counts[layer] * draws + positive * batch
        return None if tables.layer_sizes[layer] < samples else counts[layer]

    if is_shared := draws < batch:
        negatives = draw_shared_negatives(tables, draws, counts, net.next_key())
    else:
        negatives = draw_negatives(tables, paths, counts, net.next_key())
    parts = []
    for count, group in groupby(range(len(counts)), kind):
        layers = _Layers(net, scorer, list(group), count is None, paths)
        most = max(counts[layers.span])
        turns = np.arange(-positive, most)
        mask = (layers.positives > 0) & (turns < np.array(counts[layers.span])[:, None])[..., None]
        drawn = (part[layers.span, : most + is_shared] for part in negatives)
        logits = (layers.shared_logits if is_shared else layers.logits)(mask, *drawn)
        labels = mask & (turns < 0)[None, :, None]
        parts.append([jax.lax.collapse(x, 0, 2) for x in (logits, labels, mask)])
    return tuple(map(jnp.concatenate, zip(*parts, strict=True)))


class _Layers:
    """G consecutive layers of one kind, on which each of B queries has K samples."""

    def __init__(
        self, net: TDM, scorer: Scorer, layers: Sequence[int], is_narrow: bool, paths: jax.Array
    ) -> None:
        self.net, self.scorer, self.layers, self.is_narrow = net, scorer, layers, is_narrow
        self.span = slice(layers[0], layers[-1] + 1)
        self.positives = paths[self.span, None]
        # What `_terms` knows the positives by, if they are among the samples: `[G, 1 or 0, B]`.
        own = _path_positions(net.tables, layers, paths)[:, None] if is_narrow else self.positives
        self.own = own[:, : int(net.output_positive)]

    def logits(self, mask: jax.Array, nodes: jax.Array, positions: jax.Array) -> jax.Array:
        """`[G, K, B]`, from what `draw_negatives` gave."""
        samples = jnp.concatenate([self.own, positions if self.is_narrow else nodes], axis=1)
        queries = self.scorer.query_terms(self.layers)[:, None]
        return self.scorer.logits(self._terms(samples, mask) + queries)

    def shared_logits(self, mask: jax.Array, nodes: jax.Array, positions: jax.Array) -> jax.Array:
        """`[G, K, B]`, from what `draw_shared_negatives` gave."""
        (count, positive, batch), draws = self.own.shape, nodes.shape[2]
        share = min(self.net.share_negatives, batch)

        def by_draw(x: jax.Array) -> jax.Array:  # from `[G, k, B, ...]` to `[G, k, D, share, ...]`
            room = [(0, draws * share - batch if axis == 2 else 0) for axis in range(x.ndim)]
            return jnp.pad(x, room).reshape(*x.shape[:2], draws, share, *x.shape[3:])

        wanted = by_draw(mask[:, positive:])
        hits = wanted & (nodes[:, 1:, :, None] == by_draw(self.positives))
        used = jnp.concatenate([hits.any(1, keepdims=True), wanted & ~hits], axis=1).any(-1)
        pairs = (self.own, positions if self.is_narrow else nodes), (mask[:, :positive], used)
        samples, live = (
            jnp.concatenate([jax.lax.collapse(x, 1) for x in pair], axis=1) for pair in pairs
        )
        own, shared = jnp.split(self._terms(samples[:, None], live[:, None]), [positive * batch], 2)
        queries = self.scorer.query_terms(self.layers)[:, None]
        shared = shared.reshape(count, -1, draws, 1, self.scorer.width)
        drawn = self.scorer.logits(
            _repeated(shared, 3, share) + _repeated(by_draw(queries), 1, shared.shape[1])
        )
        logits = jax.lax.collapse(jnp.where(hits, drawn[:, :1], drawn[:, 1:]), 2)[..., :batch]
        if not positive:
            return logits
        return jnp.concatenate([self.scorer.logits(own + queries), logits], axis=1)

    def _terms(self, samples: jax.Array, mask: jax.Array) -> jax.Array:
        """The nodes' part of `concat_fc`, for positions on narrow layers and for ids on others."""
        if self.is_narrow:
            return _narrow_terms(self.net, self.scorer, self.layers, samples, mask)
        table = self.net.table
        rows = take_rows(table, jnp.where(mask, samples, len(table)), sparse=True, fill=0)
        weights = jnp.stack([self.scorer.node_weight(layer) for layer in self.layers])
        return jnp.einsum("gkbe,gef->gkbf", rows, weights)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _repeated(x: jax.Array, axis: int, count: int) -> jax.Array:
    """`x`, broadcast along `axis`. Its gradient adds slices, which a CPU does faster than a sum."""
    return jnp.broadcast_to(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))


@_repeated.defjvp
def _repeated_jvp(axis: int, count: int, primals: Any, tangents: Any) -> Any:
    y = _repeated(primals[0], axis, count)
    if count > _MOST_SLICES:
        return y, jnp.broadcast_to(tangents[0], y.shape)
    return y, jnp.concatenate([tangents[0]] * count, axis)


def _narrow_terms(
    net: TDM, scorer: Scorer, layers: Sequence[int], positions: jax.Array, mask: jax.Array
) -> jax.Array:
    """The nodes' part of `concat_fc` on narrow layers, computed once for each node."""
    table, nodes = net.table, net.tables.nodes_on(layers)
    starts = [0, *accumulate(net.tables.layer_sizes[layer] for layer in layers[:-1])]
    positions = positions + np.array(starts)[:, None, None]
    # A node that no sample drew must stay out of the gradient, or its moments would decay.
    drawn = jnp.zeros(len(nodes), bool)
    drawn = drawn.at[jnp.where(mask, positions, len(nodes))].set(True, mode="drop")
    rows = take_rows(table, jnp.where(drawn, nodes, len(table)), sparse=True, fill=0)
    pieces = zip(layers, jnp.split(rows, starts[1:]), strict=True)
    terms = jnp.concatenate([piece @ scorer.node_weight(layer) for layer, piece in pieces])

    def fenced(terms: jax.Array) -> jax.Array:
        """Keeps XLA:CPU from redoing the concatenation for every element gathered from it."""
        places = jnp.where(drawn, jnp.arange(len(nodes)), len(nodes))
        return jnp.zeros_like(terms).at[places].set(terms, mode="drop")

    return jax.lax.platform_dependent(terms, cpu=fenced, default=lambda terms: terms)[positions]


def _path_positions(tables: TreeTables, layers: Sequence[int], paths: jax.Array) -> jax.Array:
    """The positions `[G, B]` of the paths' nodes within their layers."""
    nodes = tables.nodes_on(layers)
    order = jnp.argsort(nodes)
    found = order[sorted_positions(nodes[order], paths[layers[0] : layers[-1] + 1])]
    return found - (np.take(tables.layer_starts, layers) - tables.layer_starts[layers[0]])[:, None]
