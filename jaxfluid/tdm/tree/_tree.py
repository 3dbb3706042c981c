"""`Tree`, whose leaves are the items to retrieve, and adding and removing those leaves."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxfluid._atomic import PathLike, local_path
from jaxfluid._checks import whole_number
from jaxfluid._files import as_path
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning
from jaxfluid.tdm.tree import _files
from jaxfluid.tdm.tree._tables import CHILDREN, ITEM, LAYER, PARENT, Sources, as_ids, check_tree

TRAVEL_KEY, INFO_KEY, LAYER_KEY = "TDM_Tree_Travel", "TDM_Tree_Info", "TDM_Tree_Layer"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """An immutable tree of N nodes, with L layers below the root and at most C children a node.

    Node 0 is the root, and also pads the tables. Leaves may sit on any layer. Every way of making
    a tree checks it, and a `FormatError` names the file and row of a fault. Trees hash and compare
    by identity, so one can be a field of a layer.

    Attributes:
        travel: int32 `[items, L]`. Row i is the path down to item i's leaf, without the root.
        info: int32 `[N, 3 + C]`. Row n is node n's item id (0 unless it is a leaf), its layer (the
            root's is 0), its parent, then its children.
        layers: L int32 arrays with the node ids of each layer, top first, in any order.
        embeddings: `[N, E]` starting embeddings, or None. An array that is passed is not copied.

    Example:
        >>> tree = jf.tdm.Tree.balanced(5)
        >>> tree.travel[4].tolist()
        [2, 6, 11]
        >>> tree.save("tree")
        >>> jf.tdm.Tree.load("tree")
        Tree(n_items=5, n_nodes=12, n_layers=3, branching=2)
    """

    travel: np.ndarray
    info: np.ndarray
    layers: tuple[np.ndarray, ...]
    embeddings: np.ndarray | None = None
    _sources: Sources = dataclasses.field(default_factory=Sources, kw_only=True)

    def __post_init__(self) -> None:
        sources = self._sources
        object.__setattr__(self, "travel", as_ids(self.travel, sources.travel, ndim=2))
        object.__setattr__(self, "info", as_ids(self.info, sources.info, ndim=2))
        layers = (as_ids(ids, sources.layer(i), ndim=1) for i, ids in enumerate(self.layers))
        object.__setattr__(self, "layers", tuple(layers))
        if self.embeddings is not None:
            embeddings = np.asanyarray(self.embeddings).view()
            embeddings.flags.writeable = False
            object.__setattr__(self, "embeddings", embeddings)
        self.validate()

    def validate(self) -> None:
        """Raises a `FormatError`, naming the file and row, unless the tables describe one tree."""
        check_tree(self, self._sources)

    @property
    def n_items(self) -> int:
        """The number of leaves. Item ids run from 0 to `n_items - 1`."""
        return len(self.travel)

    @property
    def n_nodes(self) -> int:
        """N, the root included."""
        return len(self.info)

    @property
    def n_layers(self) -> int:
        """L, the number of layers below the root."""
        return len(self.layers)

    @property
    def branching(self) -> int:
        """C, the most children that a node can have."""
        return self.info.shape[1] - CHILDREN

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        """The number of nodes on each of the L layers, top first."""
        return tuple(len(ids) for ids in self.layers)

    def __repr__(self) -> str:
        extra = "" if self.embeddings is None else f", embeddings={list(self.embeddings.shape)}"
        return (
            f"Tree(n_items={self.n_items}, n_nodes={self.n_nodes}, n_layers={self.n_layers}, "
            f"branching={self.branching}{extra})"
        )

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads a folder with PaddleRec's four tree files.

        They are `layer_list.txt`, `travel_list.npy`, `tree_info.npy` and, optionally,
        `tree_emb.npy`. They are read whole, and during a save all come from one version.
        """
        return cls._from_saved(_files.read_folder(as_path(path)))

    @classmethod
    def from_files(
        cls,
        layer_path: PathLike,
        travel_path: PathLike,
        info_path: PathLike,
        emb_path: PathLike | None = None,
    ) -> Self:
        """Like `load`, for files with other names or in different folders."""
        return cls._from_saved(_files.read_files(layer_path, travel_path, info_path, emb_path))

    @classmethod
    def _from_saved(cls, saved: _files.Saved) -> Self:
        if saved.save_died:
            warnings.warn(
                f"A save of {saved.sources.layers} did not finish, so the tree from before it is "
                "used. Save the tree again.",
                JaxfluidWarning,
                stacklevel=3,
            )
        return cls(*saved.tables, _sources=saved.sources)

    def save(
        self, path: PathLike, ids: Iterable[str | int] | None = None, *, overwrite: bool = False
    ) -> None:
        """Writes the files that `load` and PaddleRec read into the folder `path`.

        After a failure or a kill, `load` gives the whole old tree or the whole new one, and
        `item_ids.csv` is that tree's or is missing. Other files in the folder are left alone.

        Args:
            path: A new folder, or one with a tree that this method wrote.
            ids: Each item's own id, for `item_ids.csv`; an apostrophe precedes those that a
                spreadsheet would run or rewrite. Without them, an earlier tree's list is renamed
                `item_ids.previous.csv`, with a warning.
            overwrite: Also replaces or deletes tree files from elsewhere, such as PaddleRec's or a
                `tree_emb.npy` of your own.
        """
        _files.write_folder(local_path(path), self, ids, overwrite)

    def buffers(self) -> dict[str, np.ndarray]:
        """The tables under the names that they have in a state dict.

        `TDM_Tree_Travel` is `[items, L]`, `TDM_Tree_Info` is `[N, 3 + C]`, and `TDM_Tree_Layer` is
        `[N - 1, 1]`: the layers' node ids, one layer after another.
        """
        layer = np.concatenate(self.layers)[:, None]
        return {TRAVEL_KEY: self.travel, INFO_KEY: self.info, LAYER_KEY: layer}

    @classmethod
    def from_buffers(cls, state_dict: Mapping[str, Any]) -> Self:
        """The tree that a TDM model's state dict holds, without embeddings. Undoes `buffers`."""
        for key in (TRAVEL_KEY, INFO_KEY, LAYER_KEY):
            if key not in state_dict:
                raise FormatError(
                    f"The state dict has no {key!r}, so it holds no tree. "
                    "Use the parameters and buffers of a TDM model."
                )
        info = as_ids(state_dict[INFO_KEY], INFO_KEY, ndim=2)
        nodes = as_ids(np.ravel(state_dict[LAYER_KEY]), LAYER_KEY, ndim=1)
        # Only the info table says where one layer ends. The checks report any id out of range.
        column = info[:, LAYER : LAYER + 1]
        depths = column.take(nodes, mode="clip") if column.size else np.zeros_like(nodes)
        layers = tuple(np.split(nodes, np.flatnonzero(np.diff(depths)) + 1))
        sources = Sources(TRAVEL_KEY, INFO_KEY, LAYER_KEY)
        return cls(state_dict[TRAVEL_KEY], info, layers, _sources=sources)

    @classmethod
    def balanced(cls, n_items: int, branching: int = 2) -> Self:
        """The shallowest tree over `n_items` items, with every leaf on the last layer.

        The layers above it are full, and share the leaves evenly. Nodes are numbered breadth
        first, and item i is the i-th leaf from the left.
        """
        n_items = whole_number("n_items", n_items, 2)
        branching = whole_number("branching", branching, 2)
        sizes = [1]
        while sizes[-1] < n_items:
            sizes.append(min(sizes[-1] * branching, n_items))
        if sum(sizes) > np.iinfo(np.int32).max:
            raise ArgumentError(
                f"A tree over n_items={n_items} has {sum(sizes)} nodes, too many for int32 ids. "
                "Use fewer items or a larger branching."
            )

        starts = np.cumsum([0, *sizes])
        info = np.zeros((starts[-1], CHILDREN + branching), np.int32)
        layers = []
        for depth in range(1, len(sizes)):
            rank = np.arange(sizes[depth])
            parent_rank = rank * sizes[depth - 1] // sizes[depth]
            nodes, parents = starts[depth] + rank, starts[depth - 1] + parent_rank
            info[nodes, LAYER], info[nodes, PARENT] = depth, parents
            info[parents, CHILDREN + rank - np.searchsorted(parent_rank, parent_rank)] = nodes
            layers.append(nodes)
        info[layers[-1], ITEM] = np.arange(n_items)

        paths = np.empty((len(layers), n_items), np.int32)
        paths[-1] = layers[-1]
        for depth in range(len(layers) - 1, 0, -1):
            paths[depth - 1] = info[paths[depth], PARENT]
        return cls(paths.T, info, tuple(layers))


def add_leaves(tree: Tree, parents: ArrayLike) -> Tree:
    """A tree in which item `n_items + j` is node `n_nodes + j`, a child of node `parents[j]`.

    Existing ids stay, and the branching grows if a parent is full. If the tree has embeddings, a
    new leaf starts with its parent's.
    """
    parents = _ids(parents, "node", tree.n_nodes)
    taken = np.count_nonzero(tree.info[parents, CHILDREN:], axis=1)
    if not taken.all():
        raise ArgumentError(
            f"Node {parents[taken.argmin()]} is a leaf, so it cannot have children. "
            "Add the item under that node's parent."
        )
    if not len(parents):
        return tree
    new = np.arange(len(parents))
    nodes, depths = tree.n_nodes + new, tree.info[parents, LAYER] + 1
    by_parent = np.argsort(parents, kind="stable")
    taken[by_parent] += new - np.searchsorted(parents[by_parent], parents[by_parent])

    info = np.pad(tree.info, ((0, len(new)), (0, max(0, taken.max() + 1 - tree.branching))))
    info[nodes, ITEM], info[nodes, LAYER], info[nodes, PARENT] = tree.n_items + new, depths, parents
    info[parents, CHILDREN + taken] = nodes

    paths, above = np.zeros((len(new), tree.n_layers), np.int32), nodes.copy()
    for depth in range(tree.n_layers, 0, -1):
        deep = depths >= depth
        paths[deep, depth - 1] = above[deep]
        above[deep] = info[above[deep], PARENT]
    layers = tuple(np.append(ids, nodes[depths == i]) for i, ids in enumerate(tree.layers, 1))
    embeddings = tree.embeddings
    if embeddings is not None:
        embeddings = np.concatenate([embeddings, embeddings[parents]])
    return Tree(np.concatenate([tree.travel, paths]), info, layers, embeddings)


def remove_leaves(tree: Tree, items: ArrayLike) -> tuple[Tree, np.ndarray]:
    """A tree without `items` and the nodes above only them, and each of its nodes' old id.

    The remaining items and nodes are numbered anew, in their old order. The branching stays; a
    layer goes if no node is left on it.
    """
    stays = np.ones(tree.n_items, bool)
    stays[_ids(items, "item", tree.n_items)] = False
    if not stays.any():
        raise ArgumentError(f"Cannot remove all {tree.n_items} items: a tree needs at least one.")
    travel = tree.travel[stays]
    alive = np.zeros(tree.n_nodes, bool)
    alive[0] = alive[travel] = True
    old_ids = np.flatnonzero(alive)
    new_ids = np.where(alive, np.cumsum(alive, dtype=np.int32) - 1, 0)

    info = tree.info[old_ids]
    info[:, PARENT:] = new_ids[info[:, PARENT:]]
    children = info[:, CHILDREN:]
    children[...] = np.take_along_axis(children, np.argsort(children == 0, kind="stable"), axis=1)
    leaves = children[:, 0] == 0
    info[leaves, ITEM] = (np.cumsum(stays) - 1)[info[leaves, ITEM]]
    layers = tuple(new_ids[ids[alive[ids]]] for ids in tree.layers if alive[ids].any())
    embeddings = None if tree.embeddings is None else tree.embeddings[old_ids]
    return Tree(new_ids[travel[:, : len(layers)]], info, layers, embeddings), old_ids


def _ids(values: ArrayLike, kind: str, count: int) -> np.ndarray:
    ids = np.asarray(values)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ArgumentError(
            f"Expected a list of {kind} ids, not {ids.dtype} of shape {list(ids.shape)}."
        )
    ids = ids.astype(np.int64)
    if (outside := (ids < 0) | (ids >= count)).any():
        raise ArgumentError(
            f"The tree has no {kind} {ids[outside.argmax()]}: its {kind}s are 0 to {count - 1}."
        )
    return ids
