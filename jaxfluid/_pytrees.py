"""The functions of `jax.tree`, but keeping the order of dicts, whose keys JAX sorts."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from flax.core import FrozenDict
from jax.tree_util import DictKey, KeyPath, PyTreeDef

# Arrays in any nest of dicts, tuples and registered classes, which no static type can describe.
PyTree: TypeAlias = Any
IsLeaf = Callable[[PyTree], bool] | None

_SORTED_BY_JAX = frozenset((dict, collections.defaultdict, FrozenDict))
_Kind = tuple[type, Any]  # of a dict, with the factory of a defaultdict


class _InOrder(dict[Any, PyTree]):
    """Stands for a dict while it is flattened. It is unflattened as the dict that it stood for."""

    kind: _Kind


def _kind(mapping: object) -> _Kind:
    return type(mapping), getattr(mapping, "default_factory", None)


def _make(kind: _Kind, items: PyTree) -> PyTree:
    made, factory = kind
    return made(factory, items) if made is collections.defaultdict else made(items)


jax.tree_util.register_pytree_with_keys(
    _InOrder,
    lambda node: ([(DictKey(key), item) for key, item in node.items()], (node.kind, tuple(node))),
    lambda data, items: _make(data[0], zip(data[1], items, strict=True)),
    lambda node: (node.values(), (node.kind, tuple(node))),
)


def is_reordered(node: PyTree) -> bool:
    """Whether `node` is a dict that JAX would sort."""
    return type(node) in _SORTED_BY_JAX and len(node) > 1


def with_values(mapping: PyTree, values: Sequence[PyTree]) -> PyTree:
    """A dict of the same kind and keys as `mapping`."""
    return _make(_kind(mapping), zip(mapping, values, strict=True))


def _stops(is_leaf: IsLeaf) -> Callable[[PyTree], bool]:
    return is_reordered if is_leaf is None else lambda node: is_reordered(node) or is_leaf(node)


def _marked(tree: PyTree, is_leaf: IsLeaf) -> PyTree:
    parts, structure = jax.tree_util.tree_flatten(tree, _stops(is_leaf))
    return jax.tree.unflatten(structure, [_in_order(part, is_leaf) for part in parts])


def _in_order(part: PyTree, is_leaf: IsLeaf) -> PyTree:
    if not is_reordered(part) or (is_leaf and is_leaf(part)):
        return part
    is_flat = jax.tree_util.all_leaves(part.values())
    node = _InOrder(part if is_flat else {key: _marked(part[key], is_leaf) for key in part})
    node.kind = _kind(part)
    return node


def flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[PyTree], PyTreeDef]:
    """The leaves in their own order, and a structure that differs if the order of a dict does."""
    parts, structure = jax.tree_util.tree_flatten(tree, _stops(is_leaf))
    if _SORTED_BY_JAX.isdisjoint(map(type, parts)):
        return parts, structure
    marked = jax.tree.unflatten(structure, [_in_order(part, is_leaf) for part in parts])
    return jax.tree_util.tree_flatten(marked, is_leaf)


def leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[PyTree]:
    return flatten(tree, is_leaf)[0]


def leaves_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, PyTree]]:
    return jax.tree.leaves_with_path(_marked(tree, is_leaf), is_leaf)


def tree_map(
    function: Callable[..., PyTree], tree: PyTree, *rest: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    """`jax.tree.map`. Dicts are matched by key, and those of `tree` give the order."""

    def visit(node: PyTree, *others: PyTree) -> PyTree:
        if not is_reordered(node) or (is_leaf and is_leaf(node)):
            return function(node, *others)
        for other in others:
            if not isinstance(other, Mapping) or set(other) != set(node):
                found = list(other) if isinstance(other, Mapping) else type(other).__name__
                raise ValueError(f"Expected a dict with the keys {list(node)}, got {found}.")
        values = [walk(*(each[key] for each in (node, *others))) for key in node]
        return with_values(node, values)

    walk = functools.partial(jax.tree.map, visit, is_leaf=_stops(is_leaf))
    return walk(tree, *rest)


@jax.tree_util.register_pytree_node_class
class Packed:
    """Carries a tree into or out of `jax.jit` or `jax.grad`, with its order in the signature."""

    __slots__ = ("leaves", "structure")

    def __init__(self, leaves: Sequence[PyTree], structure: PyTreeDef) -> None:
        self.leaves, self.structure = leaves, structure

    def unpack(self) -> PyTree:
        return self.structure.unflatten(self.leaves)

    def tree_flatten(self) -> tuple[Sequence[PyTree], PyTreeDef]:
        return self.leaves, self.structure

    @classmethod
    def tree_unflatten(cls, structure: PyTreeDef, leaves: Sequence[PyTree]) -> "Packed":
        return cls(leaves, structure)


def pack(tree: PyTree) -> Packed:
    return Packed(*flatten(tree))
