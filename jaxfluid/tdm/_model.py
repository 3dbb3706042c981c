"""The TDM network, under PaddleRec's parameter names."""

from collections.abc import Sequence
from typing import Any, ClassVar, cast

import flax.linen as linen
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid import nn
from jaxfluid._checks import whole_number
from jaxfluid._repr import keywords
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.functional import activation, checked_ids, take_rows
from jaxfluid.tdm._sampler import TreeTables, item_paths, negative_counts
from jaxfluid.tdm._scoring import Scorer, score_samples
from jaxfluid.tdm.tree import INFO_KEY, LAYER, LAYER_KEY, TRAVEL_KEY, Tree

TABLE_KEY, INPUT_KEY = "TDM_Tree_Emb", "trans.input_fc.weight"
_FIELDS = ("tree", "input_emb_size", "node_emb_size", "neg_sampling_list", "output_positive", "act")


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


class _QueryLayers(nn.Layer):
    n_layers: int
    in_features: int
    width: int

    def setup(self) -> None:
        self.input_fc = nn.Linear(self.in_features, self.width)
        self.layer_fc = _PerLayerLinear(self.n_layers, self.width, self.width)


class _JoinLayers(nn.Layer):
    n_layers: int
    width: int

    def setup(self) -> None:
        self.concat_fc = _PerLayerLinear(self.n_layers, 2 * self.width, self.width)


class _Classifier(nn.Layer):
    width: int

    def setup(self) -> None:
        self.cls_fc = nn.Linear(self.width, 2)


class TDM(nn.Layer):
    """Scores how well a node of `tree` fits a query.

    On layer l, with the node's embedding e:

        u = act(layer_fc[l](input_fc(query)))
        h = act(concat_fc[l]([u, e]))
        score = softmax(cls_fc(h))[1]

    Attributes:
        tree: N nodes on L layers. Its tables are the model's buffers.
        input_emb_size: I, the width of a query.
        node_emb_size: E, the width of a node's embedding and of the hidden layers.
        neg_sampling_list: the negatives to draw on each layer; by default 6, or all that a smaller
            layer can give.
        output_positive: whether the nodes on an item's path are among the samples.
        act: the name of the activation.
    """

    keys_are_names: ClassVar[bool] = True  # PaddleRec names each variable itself

    tree: Tree
    input_emb_size: int
    node_emb_size: int = 64
    neg_sampling_list: Sequence[int] | None = None
    output_positive: bool = True
    act: str = "tanh"

    def __post_init__(self) -> None:
        if not isinstance(self.tree, Tree):
            raise ArgumentTypeError(f"tree must be a jf.tdm.Tree, not {type(self.tree).__name__}.")
        for name in ("input_emb_size", "node_emb_size"):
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
        self.trans = _QueryLayers(tree.n_layers, self.input_emb_size, width)
        self.cls = _JoinLayers(tree.n_layers, width)
        self.tdm = _Classifier(width)
        self.tables = declare_tables(self, tree)

    @linen.nowrap
    def sparse_tables(self) -> Sequence[str]:
        return (TABLE_KEY,)

    def __call__(self, queries: ArrayLike, nodes: ArrayLike) -> jax.Array:
        """The scores `[B, n]` of `nodes` (`[B, n]`, from any layers) for `queries` (`[B, I]`).

        Node 0, which pads, scores 0.
        """
        scorer = scorer_for(self, queries)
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
        scorer, paths = scorer_for(self, queries), item_paths(self.tables, items)
        if paths.shape[1] != scorer.batch_size:
            raise ArgumentError(f"Got {scorer.batch_size} queries but {paths.shape[1]} items.")
        counts: Any = self.neg_sampling_list
        logits, labels, mask = score_samples(
            scorer, self.table, self.tables, paths, counts, self.output_positive, self.next_key()
        )
        losses = jax.nn.softplus(jnp.where(labels, -logits, logits))
        loss = jnp.where(mask, losses, 0).sum() / jnp.maximum(mask.sum(), 1)
        loss = jnp.where(jnp.any(paths < 0), jnp.nan, loss)
        return loss, (jax.nn.sigmoid(logits), labels, mask)


def scorer_for(net: TDM, queries: ArrayLike) -> Scorer:
    """A bound network with `queries` (`[B, I]`) fed in, ready to score nodes."""
    queries = jnp.asarray(queries)
    if queries.shape[1:] != (net.input_emb_size,):
        raise ArgumentError(
            f"queries must have shape [batch, {net.input_emb_size}] (input_emb_size), "
            f"got {queries.shape}."
        )
    layer_fc, concat_fc, head = net.trans.layer_fc, net.cls.concat_fc, net.tdm.cls_fc
    return Scorer(
        net.trans.input_fc(queries),
        layer_fc.weight(),
        layer_fc.bias(),
        concat_fc.weight(),
        concat_fc.bias(),
        head.weight,
        cast(jax.Array, head.bias),
        activation(net.act),
    )
