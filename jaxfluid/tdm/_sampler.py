"""Walking a tree inside jit: training samples for an item, and the children of a node."""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid._inputs import check_key
from jaxfluid.errors import ArgumentError
from jaxfluid.functional import checked_ids, take_rows
from jaxfluid.tdm.tree import CHILDREN, INFO_KEY, LAYER_KEY, TRAVEL_KEY, Tree

_MOST_UNROLLED = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TreeTables:
    """A tree's tables as a pytree. A `Tree` used inside jit is baked into the program; this is not.

    Attributes:
        travel: `[items, L]`, as in `Tree`.
        info: `[N, 3 + C]`, as in `Tree`.
        nodes: `[N - 1]`, the layers' node ids, one layer after another.
        layer_sizes: the number of nodes on each of the L layers.
    """

    travel: jax.Array
    info: jax.Array
    nodes: jax.Array
    layer_sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: "Tree | TreeTables") -> "TreeTables":
        """The tables of `tree`, on the device."""
        if isinstance(tree, TreeTables):
            return tree
        tables = jax.tree.map(jnp.asarray, tree.buffers())
        return cls(tables[TRAVEL_KEY], tables[INFO_KEY], tables[LAYER_KEY][:, 0], tree.layer_sizes)

    @property
    def layer_starts(self) -> tuple[int, ...]:
        """Where each layer starts in `nodes`, then where the last one ends."""
        return (0, *accumulate(self.layer_sizes))

    def nodes_on(self, layers: Sequence[int]) -> jax.Array:
        """The node ids `[n]` of consecutive `layers`, counted from 0."""
        return self.nodes[self.layer_starts[layers[0]] : self.layer_starts[layers[-1] + 1]]

    def __repr__(self) -> str:
        return f"TreeTables(layer_sizes={self.layer_sizes})"


def tdm_sampler(
    tree: Tree | TreeTables,
    items: ArrayLike,
    neg_sampling_list: Sequence[int] | None,
    key: jax.Array,
    *,
    output_positive: bool = True,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Draws training samples for items, as Paddle's `tdm_sampler` does.

    Each layer, top first, gives the node on the item's path (label 1), then distinct other nodes
    of that layer (label 0), drawn uniformly. Layers below an item's leaf are all zeros.

    Args:
        tree: The tree, or its `TreeTables`.
        items: Item ids, `[B]` or `[B, 1]`. An unknown one is an error.
        neg_sampling_list: How many negatives to draw on each layer. None draws 6, or all that a
            smaller layer can give.
        key: A random key.
        output_positive: Whether the nodes on the item's path are among the samples.

    Returns:
        `(nodes, labels, mask)`, each int32 `[B, S]`, for S samples an item.

    Example:
        >>> tree = jf.tdm.Tree.balanced(4)
        >>> nodes, labels, mask = jf.tdm.tdm_sampler(tree, [0], [1, 2], jax.random.key(0))
        >>> labels.tolist()
        [[1, 0, 1, 0, 0]]
        >>> nodes[labels == 1].tolist() == tree.travel[0].tolist()
        True
    """
    tables = TreeTables.of(tree)
    counts = negative_counts(tables.layer_sizes, neg_sampling_list)
    paths = item_paths(tables, items)
    nodes, labels, mask = [], [], []
    negatives, _ = draw_negatives(tables, paths, counts, check_key(key))
    for layer, count in enumerate(counts):
        path, drawn = paths[layer][None], negatives[layer, :count]
        samples = jnp.concatenate([path, drawn]) if output_positive else drawn
        valid = jnp.broadcast_to(path > 0, samples.shape)
        nodes.append(jnp.where(valid, samples, path))
        labels.append(valid & (samples == path))
        mask.append(valid)
    return tuple(jnp.concatenate(part).T.astype(jnp.int32) for part in (nodes, labels, mask))  # type: ignore[return-value]


def tdm_child(tree: Tree | TreeTables, nodes: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The children of `nodes` (`[...]`), and which of them are leaves: two int32 `[..., C]`.

    0 pads, so leaves and node 0 have only zeros for children. An unknown node is an error.
    """
    info = jnp.asarray(tree.info)
    ids = checked_ids(nodes, len(info), "node")
    children = jnp.where(ids[..., None] == 0, 0, take_rows(info, ids, fill=-1)[..., CHILDREN:])
    # Item 0 exists, so an item id of 0 does not tell an inner node; having a child does.
    leaves = (children > 0) & (take_rows(info, children, fill=-1)[..., CHILDREN] == 0)
    return children, leaves.astype(jnp.int32)


def negative_counts(layer_sizes: Sequence[int], counts: Sequence[int] | None) -> tuple[int, ...]:
    """`counts` checked against the layers; by default 6, or all that a smaller layer can give."""
    if counts is None:
        return tuple(min(6, size - 1) for size in layer_sizes)
    if np.ndim(counts) != 1 or len(counts) != len(layer_sizes):
        raise ArgumentError(
            f"neg_sampling_list must have one count for each of the tree's {len(layer_sizes)} "
            f"layers, got {counts}. Leave it out to derive it from the tree."
        )
    for layer, (count, size) in enumerate(zip(counts, layer_sizes, strict=True)):
        if not isinstance(count, int | np.integer) or not 0 <= count < size:
            raise ArgumentError(
                f"neg_sampling_list[{layer}] is {count}, but that layer has {size} nodes, so it "
                f"can give from 0 to {size - 1} negatives."
            )
    return tuple(map(int, counts))


def item_paths(tables: TreeTables, items: ArrayLike) -> jax.Array:
    """The paths of `items`, `[L, B]`: 0 below a leaf."""
    ids = checked_ids(items, len(tables.travel), "item")
    if ids.ndim == 0 or ids.shape[1:] not in ((), (1,)):
        raise ArgumentError(f"items must have shape [batch] or [batch, 1], got {ids.shape}.")
    return take_rows(tables.travel, ids.reshape(-1), fill=-1).T


def draw_negatives(
    tables: TreeTables, paths: jax.Array, counts: Sequence[int], key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each node of `paths` (`[L, B]`), that layer's count of distinct other nodes.

    Returns their ids and their positions within their layers, both `[L, largest count, B]`. A
    layer's rows past its own count mean nothing.
    """
    starts = np.array(tables.layer_starts[:-1])[:, None, None]
    last = np.array(tables.layer_sizes)[:, None, None] - 1
    positions = _draw_positions(last, counts, paths.shape[1], key)
    # The last node stands in for the positive, whose position therefore need not be known.
    positions = jnp.where(tables.nodes[starts + positions] == paths[:, None], last, positions)
    return tables.nodes[starts + positions], positions


def draw_shared_negatives(
    tables: TreeTables, draws: int, counts: Sequence[int], key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """As `draw_negatives`, for any paths: `[L, 1 + largest count, draws]`.

    Row 0 is the layer's last node, which a query must take in place of a draw that is its positive.
    """
    starts = np.array(tables.layer_starts[:-1])[:, None, None]
    last = np.array(tables.layer_sizes, np.int32)[:, None, None] - 1
    spare = np.broadcast_to(last, (len(last), 1, draws))
    positions = jnp.concatenate([spare, _draw_positions(last, counts, draws, key)], axis=1)
    return tables.nodes[starts + positions], positions


def _draw_positions(
    last: np.ndarray, counts: Sequence[int], draws: int, key: jax.Array
) -> jax.Array:
    """Distinct positions before each layer's `last` (`[L, 1, 1]`): `[L, largest count, draws]`."""
    turn = np.arange(max(counts))[None, :, None]

    # Floyd's algorithm over all positions but the last: draw i may repeat an earlier one, and
    # then takes the top of its own range, which no earlier draw could reach.
    tops = np.minimum(last - np.array(counts)[:, None, None] + turn, last).astype(np.int32)
    shape = (len(counts), max(counts), draws)
    positions = jax.random.randint(key, shape, 0, tops + 1, jnp.int32)

    def resolve(i: jax.Array, positions: jax.Array) -> jax.Array:
        draw = jax.lax.dynamic_index_in_dim(positions, i, axis=1)
        repeats = jnp.any((positions == draw) & (turn < i), axis=1, keepdims=True)
        return jnp.where(repeats & (turn == i), tops, positions)

    if max(counts) > 1:
        # Each round of a loop is a launch on an accelerator, and a CPU compiles a loop sooner.
        loop = functools.partial(jax.lax.fori_loop, 1, max(counts), resolve)
        unrolled = functools.partial(loop, unroll=_MOST_UNROLLED)
        positions = jax.lax.platform_dependent(positions, cpu=loop, default=unrolled)
    return positions


def sorted_positions(ordered: jax.Array, ids: jax.Array) -> jax.Array:
    """`jnp.searchsorted`, as a loop only on CPU."""
    unrolled = functools.partial(jnp.searchsorted, method="scan_unrolled")
    return jax.lax.platform_dependent(ordered, ids, cpu=jnp.searchsorted, default=unrolled)
