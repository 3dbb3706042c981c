"""`SearchIndex`: a TDM's weights, prepared once for many searches."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid import _compat, nn, sharding
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.functional import activation, take_rows
from jaxfluid.tdm._network import TDM, Scorer, checked_queries
from jaxfluid.tdm._sampler import TreeTables
from jaxfluid.tdm._search import Ranking, as_array, best_leaves, checked_widths, descend, in_blocks
from jaxfluid.tdm.tree import CHILDREN


class SearchIndex:
    """Searches as `jf.tdm.search` does, but faster, with weights that no longer change.

    It holds each node's product with its layer's weights, which takes as much memory as the table.
    It does not need `params` afterwards, so training may go on, or they may be freed.

    Args:
        model: The network.
        params: Its parameters, on one device.
        buffers: Its buffers, which hold the tree.

    Example:
        >>> model = jf.tdm.TDM(jf.tdm.Tree.balanced(4), input_emb_size=3)
        >>> index = jf.tdm.SearchIndex(model, *jf.init(model, jax.random.key(0)))
        >>> items, scores = index.search(jnp.ones((5, 3)), k=2)
        >>> items.shape
        (5, 2)
    """

    def __init__(
        self, model: TDM, params: Mapping[str, PyTree], buffers: Mapping[str, PyTree]
    ) -> None:
        if not isinstance(model, TDM):
            raise ArgumentTypeError(f"model must be a jf.tdm.TDM, not {type(model).__name__}.")
        if sharding.mesh_of(params) is not None:
            raise ArgumentError(
                "A SearchIndex lives on one device, and these weights are on several. Use "
                "jf.tdm.search, or load the weights on one device."
            )
        self._model = model
        self._prepared = _prepare(model, params, buffers)

    def __repr__(self) -> str:
        return f"SearchIndex({self._model.tree})"

    def search(
        self, queries: ArrayLike, k: int = 50, *, beam: int | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """`(items, scores)`, both `[B, k]`, for `queries` (`[B, I]`); see `jf.tdm.search`."""
        search = _on_cpu if _compat.runs_directly_on_cpu() else _anywhere
        settings = self._model.act, self._model.compute_dtype is not None
        return search(self._prepared, as_array(queries), *settings, *checked_widths(k, beam))


class _Prepared(NamedTuple):
    """Each pair is a weight and its bias. Those of the tree's layers are stacked."""

    tables: TreeTables
    node_terms: jax.Array
    input_fc: tuple[jax.Array, jax.Array]
    layer_fc: tuple[jax.Array, jax.Array]
    concat_fc: tuple[jax.Array, jax.Array]  # the queries' half
    head: tuple[jax.Array, jax.Array]


@functools.partial(jax.jit, static_argnums=0)
def _prepare(model: TDM, params: nn.StateDict, buffers: nn.StateDict) -> _Prepared:
    def prepare(net: TDM) -> _Prepared:
        scorer, tables = Scorer(net, jnp.zeros((0, net.input_emb_size))), net.tables
        table, input_fc = jnp.asarray(net.table), net.trans["input_fc"]
        terms = jnp.zeros(table.shape, jnp.result_type(table, scorer.node_weight(0)))
        for layer in range(net.tree.n_layers):
            nodes = tables.nodes_on([layer])
            products = take_rows(table, nodes) @ scorer.node_weight(layer)
            terms = terms.at[nodes].set(products, unique_indices=True)
        tops = [weight[: scorer.width] for weight in scorer.concat_weights]
        return _Prepared(
            TreeTables(tables.travel[:0], tables.info, tables.nodes, tables.layer_sizes),
            terms,
            (input_fc.weight, input_fc.bias),
            (jnp.stack(scorer.layer_weights), jnp.stack(scorer.layer_biases)[:, None]),
            (jnp.stack(tops), jnp.stack(scorer.concat_biases)[:, None]),
            scorer.head(),
        )

    return nn.apply(model, params, buffers, method=prepare)[0]


def _search(
    prepared: _Prepared, queries: jax.Array, act_name: str, casts: bool, k: int, beam: int
) -> Ranking:
    tables, node_terms, input_fc, layer_fc, concat_fc, head = prepared
    act, (width_in, width) = activation(act_name), input_fc[0].shape

    def search_block(block: jax.Array) -> Ranking:
        block = block.astype(input_fc[0].dtype) if casts else block
        query = block @ input_fc[0] + input_fc[1][None]
        query = jnp.broadcast_to(query, (len(tables.layer_sizes), *query.shape))
        query_terms = act(query @ layer_fc[0] + layer_fc[1]) @ concat_fc[0] + concat_fc[1]

        def score(layer: int, nodes: jax.Array) -> jax.Array:
            joined = take_rows(node_terms, nodes) + query_terms[layer][:, None]
            return act(joined) @ head[0] + head[1]

        items, logits = best_leaves(descend(tables, score, beam), k)
        return items, jax.nn.sigmoid(logits)

    candidates = min(beam * (tables.info.shape[1] - CHILDREN), max(tables.layer_sizes))
    return in_blocks(search_block, checked_queries(queries, width_in), candidates * width)


_anywhere = jax.jit(_search, static_argnums=(2, 3, 4, 5))
_on_cpu = jax.jit(_search, static_argnums=(2, 3, 4, 5), compiler_options=_compat.WIDE_VECTORS)
