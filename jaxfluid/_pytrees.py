"""The functions of `jax.tree`, but keeping the order of dicts, whose keys JAX sorts."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from flax.core import FrozenDict
from jax.tree_util import DictKey, PyTreeDef

# Arrays in any nest of dicts, tuples and registered classes, which no static type can describe.
PyTree: TypeAlias = Any
IsLeaf = Callable[[Any], bool] | None

_SORTED_BY_JAX = frozenset((dict, collections.defaultdict, FrozenDict))


class _InOrder(dict[Any, Any]):
    """Stands for a dict while it is flattened. It is unflattened as the dict that it stood for."""

    kind: tuple[type, Any]


def _kind(mapping: Any) -> tuple[type, Any]:
    return type(mapping), getattr(mapping, "default_factory", None)


def _make(kind: tuple[type, Any], items: Any) -> Any:
    made, factory = kind
    return made(factory, items) if made is collections.defaultdict else made(items)


jax.tree_util.register_pytree_with_keys(
    _InOrder,
    lambda node: ([(DictKey(key), item) for key, item in node.items()], (node.kind, tuple(node))),
    lambda data, items: _make(data[0], zip(data[1], items, strict=True)),
    lambda node: (node.values(), (node.kind, tuple(node))),
)


def is_reordered(node: Any) -> bool:
    """Whether `node` is a dict that JAX would sort."""
    return type(node) in _SORTED_BY_JAX and len(node) > 1


def with_values(mapping: Any, values: Sequence[Any]) -> Any:
    """A dict of the same kind and keys as `mapping`."""
    return _make(_kind(mapping), zip(mapping, values, strict=True))


def _stops(is_leaf: IsLeaf) -> Callable[[Any], bool]:
    return is_reordered if is_leaf is None else lambda node: is_reordered(node) or is_leaf(node)


def _marked(tree: Any, is_leaf: IsLeaf) -> Any:
    parts, structure = jax.tree_util.tree_flatten(tree, _stops(is_leaf))
    return jax.tree.unflatten(structure, [_in_order(part, is_leaf) for part in parts])


def _in_order(part: Any, is_leaf: IsLeaf) -> Any:
    if not is_reordered(part) or (is_leaf and is_leaf(part)):
        return part
    is_flat = jax.tree_util.all_leaves(part.values())
    node = _InOrder(part if is_flat else {key: _marked(part[key], is_leaf) for key in part})
    node.kind = _kind(part)
    return node


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """The leaves in their own order, and a structure that differs if the order of a dict does."""
    parts, structure = jax.tree_util.tree_flatten(tree, _stops(is_leaf))
    if _SORTED_BY_JAX.isdisjoint(map(type, parts)):
        return parts, structure
    marked = jax.tree.unflatten(structure, [_in_order(part, is_leaf) for part in parts])
    return jax.tree_util.tree_flatten(marked, is_leaf)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    return flatten(tree, is_leaf)[0]


def leaves_with_path(tree: Any, is_leaf: IsLeaf = None) -> list[tuple[Any, Any]]:
    return jax.tree.leaves_with_path(_marked(tree, is_leaf), is_leaf)


def tree_map(function: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """`jax.tree.map`. Dicts are matched by key, and those of `tree` give the order."""

    def visit(node: Any, *others: Any) -> Any:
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

    def __init__(self, leaves: Sequence[Any], structure: PyTreeDef) -> None:
        self.leaves, self.structure = leaves, structure

    def unpack(self) -> Any:
        return self.structure.unflatten(self.leaves)

    def tree_flatten(self) -> tuple[Sequence[Any], PyTreeDef]:
        return self.leaves, self.structure

    @classmethod
    def tree_unflatten(cls, structure: PyTreeDef, leaves: Sequence[Any]) -> "Packed":
        return cls(leaves, structure)


def pack(tree: Any) -> Packed:
    return Packed(*flatten(tree))
