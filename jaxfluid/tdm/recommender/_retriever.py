"""A trained network with its weights: searching with it, and changing its items or its tree."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults, nn
from jaxfluid.tdm._search import ACCELERATOR_ELEMENTS, Ranking, best_leaves
from jaxfluid.tdm.recommender._data import Histories, query_blocks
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

_CPU_ELEMENTS = 2**22  # of a block's temporaries, which page-fault on every call above 32 MB
_MOST_PROGRAMS = 16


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
    def _abstract(self) -> Network:
        """The network without its tree's contents, which a search reads from the buffers."""
        return self.network.clone(tree=_AbstractTree(self.network.tree))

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

    def search(
        self, histories: Histories, k: int, beam: int, exclude_seen: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Items and logits, `[U, k]`. Empty slots, and all those of an empty history, have -1."""
        items = np.full((len(histories), k), -1, np.int32)
        logits = np.full(items.shape, -np.inf, np.float32)
        window, size = self.network.settings.history, block_size(self.network, beam)
        # The best k start any longer list, so one program serves many k.
        program = _compiled_search(self._abstract, max(16, 1 << (k - 1).bit_length()), beam)
        for users, recent, seen in query_blocks(histories, window, size, exclude_seen):
            found = program(self.params, self.buffers, recent, seen)
            items[users], logits[users] = (np.asarray(part)[:, :k] for part in found)
        return items, logits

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


def block_size(network: Network, beam: int) -> int:
    """How many queries to search for at once."""
    tree, settings = network.tree, network.settings
    is_product = settings.scorer == "dot" and beam >= max(tree.layer_sizes[:-1], default=0)
    each = min(beam * tree.branching, tree.n_items) * (8 if is_product else settings.dim)
    most = _CPU_ELEMENTS if jax.default_backend() == "cpu" else ACCELERATOR_ELEMENTS
    return int(np.clip(most // each, 1, 256))


def search_block(net: Network, recent: jax.Array, seen: jax.Array, k: int, beam: int) -> Ranking:
    """`best_leaves` for one block of queries, on a bound network."""
    return best_leaves(net(recent, beam), k, seen)


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled_search(network: Network, k: int, beam: int) -> Callable[..., Ranking]:
    """`search_block` under `jax.jit`, whose own cache would keep every network for good."""

    def search(
        params: nn.StateDict, buffers: nn.StateDict, recent: jax.Array, seen: jax.Array
    ) -> Ranking:
        # The items come from the catalog, so none is out of range, and no search need wait for
        # the check's result.
        (found, _), _ = _faults.collect(
            lambda: nn.apply(network, params, buffers, recent, seen, k, beam, method=search_block)
        )
        return found

    return jax.jit(search)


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
