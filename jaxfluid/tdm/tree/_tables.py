"""A tree's tables, and the checks that say where they disagree with each other."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxfluid.errors import FormatError

if TYPE_CHECKING:
    from jaxfluid.tdm.tree._tree import Tree

# The columns of the info table.
ITEM, LAYER, PARENT, CHILDREN = range(4)

_ADVICE = "The tables must describe one tree: correct this one, or build them all again together."
_PATHS_AT_ONCE = 1 << 15  # keeps the temporaries in cache, and small beside the table


@dataclasses.dataclass(frozen=True)
class Sources:
    """What to call each table in a message: a path, a state-dict key or an argument."""

    travel: str = "travel"
    info: str = "info"
    layers: str = "layers"
    embeddings: str = "embeddings"
    lines: tuple[int, ...] = ()  # each layer's line number, if they came from a file

    def layer(self, index: int) -> str:
        if index < len(self.lines):
            return f"{self.layers}, line {self.lines[index]}"
        return f"{self.layers}, layer {index + 1}"


def as_ids(values: ArrayLike, source: str, *, ndim: int) -> np.ndarray:
    """A read-only int32 copy of `values`, range-checked before it is narrowed."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise FormatError(f"{source}: the rows differ in length. Pad them with 0.") from None
    if array.ndim != ndim or array.dtype.kind not in "iuf":
        raise FormatError(
            f"{source}: expected a {ndim}-dimensional array of integers, "
            f"but found {array.dtype} of shape {list(array.shape)}."
        )
    limit = 2.0**31
    if array.size and (array.dtype.kind == "f" or array.min() < 0 or array.max() >= limit):
        bad = ~((array >= 0) & (array < limit) & (array == np.floor(array)))
        if bad.any():
            at = np.unravel_index(bad.argmax(), bad.shape)
            where = f"{source}, row {at[0]}" if ndim == 2 else source
            raise FormatError(
                f"{where}: {array[at]} is not an id. "
                "Ids are whole numbers from 0 to 2**31 - 1, and 0 is the padding."
            )
    # JAX on CPU uses memory that is aligned to 64 bytes as it is, so a model needs no second tree.
    memory = np.empty(array.size + 16, np.int32)
    ids = memory[-memory.ctypes.data % 64 // 4 :][: array.size].reshape(array.shape)
    ids[...] = array
    ids.flags.writeable = False
    return ids


def check_tree(tree: "Tree", sources: Sources) -> None:
    """Raises at the first inconsistency. Each check relies on the ones before it."""
    travel, info, layers = tree.travel, tree.info, tree.layers
    _check_shapes(travel, info, layers, sources)
    _check_layers(info, layers, sources)
    _check_links(info, sources)
    for start in range(0, len(travel), _PATHS_AT_ONCE):
        _check_paths(travel[start : start + _PATHS_AT_ONCE], start, info, sources)
    _check_leaves(travel, info, sources)
    if tree.embeddings is not None:
        _check_embeddings(tree.embeddings, len(info), sources)


def _fault(where: str, cause: str) -> FormatError:
    return FormatError(f"{where}: {cause}. {_ADVICE}")


def _first_row(bad: np.ndarray) -> int | None:
    """The first row with a true value in it."""
    return int(np.unravel_index(bad.argmax(), bad.shape)[0]) if bad.any() else None


def _check_shapes(
    travel: np.ndarray, info: np.ndarray, layers: Sequence[np.ndarray], sources: Sources
) -> None:
    if len(info) < 2 or info.shape[1] <= CHILDREN:
        raise _fault(
            sources.info,
            f"its shape is {list(info.shape)}, but it needs a row for the root and for each node, "
            "with the item id, the layer, the parent and at least one column of children",
        )
    if not len(travel):
        raise _fault(sources.travel, "it has no rows, so the tree has no items")
    if travel.shape[1] != len(layers):
        raise _fault(
            sources.layers,
            f"it lists {len(layers)} layers (the root is left out), "
            f"but the paths in {sources.travel} have {travel.shape[1]}",
        )


def _check_layers(info: np.ndarray, layers: Sequence[np.ndarray], sources: Sources) -> None:
    listed = np.zeros(len(info), np.int64)
    for index, nodes in enumerate(layers):
        where = sources.layer(index)
        if not len(nodes):
            raise _fault(where, "the layer has no nodes")
        if not nodes.all():
            raise _fault(where, "node 0 is the root, which belongs to no layer")
        if nodes.max() >= len(info):
            raise _fault(
                where, f"there is no node {nodes.max()}: {sources.info} has {len(info)} rows"
            )
        if (at := _first_row(info[nodes, LAYER] != index + 1)) is not None:
            raise _fault(
                where,
                f"node {nodes[at]} is listed on layer {index + 1}, "
                f"but {sources.info} puts it on layer {info[nodes[at], LAYER]}",
            )
        np.add.at(listed, nodes, 1)
        if (at := _first_row(listed[nodes] > 1)) is not None:
            raise _fault(where, f"node {nodes[at]} is listed more than once")
    if (at := _first_row(listed[1:] == 0)) is not None:
        raise _fault(sources.layers, f"node {at + 1} of {sources.info} is on none of its layers")


def _check_links(info: np.ndarray, sources: Sources) -> None:
    def fault(node: int, cause: str) -> FormatError:
        return _fault(f"{sources.info}, row {node}", cause)

    depth, parent, children = info[:, LAYER], info[:, PARENT], info[:, CHILDREN:]
    if depth[0] or parent[0]:
        raise fault(0, "node 0 is the root, so its layer and its parent must be 0")
    if (node := _first_row(info[:, PARENT:] >= len(info))) is not None:
        raise fault(
            node, f"there is no node {info[node, PARENT:].max()}: the table has {len(info)} rows"
        )
    if (node := _first_row((children[:, :-1] == 0) & (children[:, 1:] != 0))) is not None:
        raise fault(node, f"the children {children[node].tolist()} have a 0 before their end")

    misplaced = depth[parent] + 1 != depth
    misplaced[0] = False
    if (node := _first_row(misplaced)) is not None:
        raise fault(
            node,
            f"node {node} is on layer {depth[node]}, "
            f"but its parent {parent[node]} is on layer {depth[parent[node]]}",
        )
    disowned = (children != 0) & (parent[children] != np.arange(len(info))[:, None])
    if (node := _first_row(disowned)) is not None:
        child = children[node, disowned[node].argmax()]
        raise fault(node, f"node {child} is listed as a child, but its parent is {parent[child]}")
    times = np.bincount(children.ravel(), minlength=len(info))
    if (at := _first_row(times[1:] != 1)) is not None:
        cause = "is listed more than once" if times[at + 1] else "is missing"
        raise fault(parent[at + 1], f"its child {at + 1} {cause}")


def _check_paths(paths: np.ndarray, start: int, info: np.ndarray, sources: Sources) -> None:
    def fault(row: int, cause: str) -> FormatError:
        where = f"{sources.travel}, row {start + row}"
        return _fault(where, f"the path {paths[row].tolist()} {cause}")

    if (row := _first_row(paths >= len(info))) is not None:
        raise fault(
            row, f"has node {paths[row].max()}, but {sources.info} has only {len(info)} rows"
        )
    real = paths != 0
    if (row := _first_row(~real[:, :-1] & real[:, 1:])) is not None:
        raise fault(row, "has a 0 before its end: leave the root out, and pad on the right")
    if (row := _first_row(~real[:, 0])) is not None:
        raise fault(row, f"is empty, so item {start + row} has no leaf")

    above = np.pad(paths[:, :-1], ((0, 0), (1, 0)))
    broken = real & (info[:, PARENT][paths] != above)
    if (row := _first_row(broken)) is not None:
        step = broken[row].argmax()
        node = paths[row, step]
        raise fault(
            row,
            f"reaches node {node} from node {above[row, step]}, "
            f"but its parent in {sources.info} is {info[node, PARENT]}",
        )
    rows = np.arange(len(paths))
    ends = paths[rows, real.sum(axis=1) - 1]
    if (row := _first_row(info[ends, CHILDREN] != 0)) is not None:
        raise fault(row, f"ends at node {ends[row]}, which has children in {sources.info}")
    if (row := _first_row(info[ends, ITEM] != start + rows)) is not None:
        raise fault(
            row,
            f"should end at item {start + row}, "
            f"but node {ends[row]} holds item {info[ends[row], ITEM]} in {sources.info}",
        )


def _check_leaves(travel: np.ndarray, info: np.ndarray, sources: Sources) -> None:
    is_leaf = info[:, CHILDREN] == 0
    if (node := _first_row(~is_leaf & (info[:, ITEM] != 0))) is not None:
        raise _fault(
            f"{sources.info}, row {node}",
            f"node {node} has children, so its item id must be 0, not {info[node, ITEM]}",
        )
    # Every path ends at a leaf of its own, so any leaves beyond that count are on no path.
    if is_leaf.sum() > len(travel):
        is_leaf[travel] = False
        node = is_leaf.argmax()
        raise _fault(
            f"{sources.info}, row {node}",
            f"node {node} is a leaf with item {info[node, ITEM]}, "
            f"but none of the {len(travel)} paths in {sources.travel} ends there",
        )


def _check_embeddings(embeddings: np.ndarray, n_nodes: int, sources: Sources) -> None:
    # The values are checked by whoever copies them, so that loading a tree does not read them all.
    if embeddings.ndim != 2 or embeddings.dtype.kind not in "iuf" or not embeddings.shape[1]:
        raise _fault(
            sources.embeddings,
            "expected numbers of shape [nodes, width], "
            f"but found {embeddings.dtype} of shape {list(embeddings.shape)}",
        )
    if len(embeddings) != n_nodes:
        raise _fault(
            sources.embeddings,
            f"it has {len(embeddings)} rows, "
            f"but {sources.info} has {n_nodes} nodes, the root included",
        )
