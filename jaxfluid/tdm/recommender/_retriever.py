"""A trained network with its weights: what a search costs, and changing its items or its tree."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import nn
from jaxfluid.tdm.recommender._network import (
    INPUTS_KEY,
    NODES_KEY,
    Network,
    Settings,
    buffers_of,
    network_for,
)
from jaxfluid.tdm.tree import (
    CHILDREN,
    INFO_KEY,
    LAYER_KEY,
    PARENT,
    TRAVEL_KEY,
    Tree,
    add_leaves,
    build_tree,
    remove_leaves,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Retriever:
    """A network and its parameters. It knows items by their numbers, and never changes."""

    network: Network
    params: nn.StateDict

    @classmethod
    def of(cls, tree: Tree, settings: Settings, params: nn.StateDict) -> "Retriever":
        return cls(network_for(tree, settings), params)

    @functools.cached_property
    def buffers(self) -> dict[str, jax.Array]:
        return {key: jax.device_put(table) for key, table in buffers_of(self.network.tree).items()}

    @functools.cached_property
    def abstract(self) -> Network:
        """The network without its tree's contents, which a search reads from the buffers."""
        return self.network.clone(tree=_AbstractTree(self.network.tree))

    @property
    def widest(self) -> int:
        """The beam from which every leaf is scored."""
        return max(self.network.tree.layer_sizes[:-1], default=0)

    @property
    def item_rows(self) -> np.ndarray:
        """The leaves' rows of the table, `[items, dim]`."""
        return np.asarray(self.params[NODES_KEY])[self.network.tree.travel[:, -1]]

    def nodes_scored(self, beam: int) -> int:
        """For each query, counting the empty places among a node's children."""
        counts: list[int] = []

        def count(net: Network, recent: jax.Array) -> None:
            counts.extend(level.scored for level in net(recent, beam))

        recent = jax.ShapeDtypeStruct((2, self.network.settings.history), np.int32)
        apply = functools.partial(nn.apply, self.network, method=count)
        jax.eval_shape(apply, self.params, self.buffers, recent)
        return sum(counts)

    @functools.cached_property
    def _directions(self) -> np.ndarray:
        rows = self.item_rows
        return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-8)

    def nearest(
        self, items: Sequence[int], k: int, allowed: np.ndarray | None
    ) -> Iterator[list[int]]:
        """For each of `items`, the `k` other `allowed` ones whose rows have the highest cosine."""
        rows = self._directions
        k, size = min(k, len(rows)), max(2**22 // len(rows), 1)
        for start in range(0, len(items), size):
            block = list(items[start : start + size])
            apart = np.where(True if allowed is None else allowed, rows[block] @ -rows.T, np.inf)
            apart[np.arange(len(block)), block] = np.inf
            for each, best in zip(apart, np.argpartition(apart, k - 1)[:, :k], strict=True):
                best = best[np.lexsort((best, each[best]))]
                yield best[each[best] < np.inf].tolist()

    def with_items(self, similar: Sequence[Sequence[int]]) -> "Retriever":
        """Adds an item for each list in `similar`, with the mean rows of that list's items."""
        tree, settings = self.network.tree, self.network.settings
        nodes, inputs = (np.asarray(self.params[key]) for key in (NODES_KEY, INPUTS_KEY))
        leaves = tree.travel[:, -1]
        rows = np.stack([nodes[leaves[list(items)]].mean(0) for items in similar])
        new_inputs = np.stack([inputs[list(items)].mean(0) for items in similar])

        # Every search pays for the widest group, so a full one sends an item to the next best.
        groups, member = np.unique(tree.info[leaves, PARENT], return_inverse=True)
        sizes = np.count_nonzero(tree.info[groups, CHILDREN:], axis=1)
        n_items = tree.n_items + len(rows)
        most = max(2 * settings.branching, 2 * n_items // len(groups), sizes.max())
        centres = np.zeros((len(groups), settings.dim), np.float32)
        np.add.at(centres, member, nodes[leaves])
        centres /= np.linalg.norm(centres, axis=1, keepdims=True).clip(1e-8)
        parents = []
        for row, items in zip(rows, similar, strict=True):
            near = member[list(items)]
            has_room = sizes[near] < most
            near = near[has_room] if has_room.any() else np.flatnonzero(sizes < most)
            chosen = near[np.argmax(centres[near] @ row)]
            sizes[chosen] += 1
            parents.append(groups[chosen])

        grown = {
            NODES_KEY: jnp.concatenate([nodes, rows]),
            INPUTS_KEY: jnp.concatenate([inputs, new_inputs]),
        }
        return Retriever.of(add_leaves(tree, parents), settings, self.params | grown)

    def without_items(self, items: Sequence[int]) -> "Retriever":
        """The other items keep their order and their rows."""
        tree, old_nodes = remove_leaves(self.network.tree, items)
        shrunk = {
            NODES_KEY: self.params[NODES_KEY][old_nodes],
            INPUTS_KEY: jnp.asarray(np.delete(self.params[INPUTS_KEY], items, 0)),
        }
        return Retriever.of(tree, self.network.settings, self.params | shrunk)

    def reclustered(self, seed: int) -> "Retriever":
        """The same leaves in a tree built from their rows, whose inner nodes are untrained."""
        old, settings = self.network.tree, self.network.settings
        branching = settings.branching
        while branching**old.n_layers < old.n_items:  # or a few added items would cost a layer
            branching += 1
        rows = self.item_rows
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        tree = build_tree(rows / lengths.clip(1e-8), branching, seed=seed)
        assert tree.embeddings is not None
        table = tree.embeddings * lengths.mean()
        table[tree.travel[:, -1]] = rows
        params = _without_top_layers(self.params, old.n_layers - tree.n_layers)
        return Retriever.of(tree, settings, params | {NODES_KEY: jnp.asarray(table)})


def _without_top_layers(params: nn.StateDict, count: int) -> nn.StateDict:
    """TDM's network has weights `name.<layer>`, and the leaves must keep theirs."""
    kept = {}
    for key, value in params.items():
        name, _, layer = key.rpartition(".")
        if not layer.isdecimal():
            kept[key] = value
        elif int(layer) >= count:
            kept[f"{name}.{int(layer) - count}"] = value
    return kept


class _AbstractTree(Tree):
    """A tree's sizes, and each layer's lowest and highest id. Equal ones share a program."""

    _sizes: tuple[int, ...]

    def __init__(self, tree: Tree) -> None:
        vars(self).update(
            travel=np.broadcast_to(np.int32(0), tree.travel.shape),
            info=np.broadcast_to(np.int32(0), tree.info.shape),
            layers=tuple(np.array([ids.min(), ids.max()]) for ids in tree.layers),
            _sizes=tree.layer_sizes,
        )

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        return self._sizes

    def buffers(self) -> dict[str, np.ndarray]:
        nodes = np.broadcast_to(np.int32(0), (self.n_nodes - 1, 1))
        return {TRAVEL_KEY: self.travel, INFO_KEY: self.info, LAYER_KEY: nodes}

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.travel.shape, self.info.shape, self._sizes, np.array(self.layers).tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AbstractTree) and self._key == other._key
