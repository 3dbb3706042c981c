"""Rebuilds a pytree from its description, on its own or in the shape of a template."""

import dataclasses
import difflib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax

from jaxfluid._pytrees import PyTree
from jaxfluid._storage import Location
from jaxfluid.checkpoint import _arrays, _nodes
from jaxfluid.checkpoint._nodes import KeyPath, Node
from jaxfluid.errors import ArgumentError
from jaxfluid.sharding import RowSharded

# Fields that say what a state has been through, so no template may supply or constrain them.
# They are None if a file lacks them.
_AS_STORED = {"jaxfluid.optimizer:OptimizerState": ("origin",)}


@dataclasses.dataclass(frozen=True)
class Decoder:
    folder: Location
    # What stands for an array, given its node, its template or None, and its place in words.
    array: Callable[[Node, PyTree, str], PyTree]

    def select(self, node: Node, wanted: Iterable[KeyPath], path: KeyPath = ()) -> Node:
        """Prunes `node` to the wanted key paths. The containers above them become dicts."""
        below: dict[Hashable, list[KeyPath]] = {}
        for keys in wanted:
            if not keys:
                return node
            below.setdefault(keys[0], []).append(keys[1:])
        items = node["items"] if _is_container(node) else []
        stored = {self.decode(key): (key, child) for key, child in items}
        for key in below:
            if key not in stored:
                close = difflib.get_close_matches(str(key), list(map(str, stored)), n=1)
                raise ArgumentError(
                    f"{self._where(path)} has no key {key!r}. Choose from "
                    f"{_some(close or list(stored))}; a nested key is a tuple of keys."
                )
        return {
            "type": "dict",
            "items": [
                [stored[key][0], self.select(stored[key][1], rest, (*path, key))]
                for key, rest in below.items()
            ],
        }

    def decode(self, node: Node, path: KeyPath = ()) -> PyTree:
        if not isinstance(node, dict):
            return node
        kind = node["type"]
        if kind in _nodes.SCALARS:
            return _nodes.SCALARS[kind][1](node["value"])
        if kind == "array":
            return self.array(node, None, self._where(path))
        if kind in ("custom", "unstored"):
            what = node.get("class", "a static field that is not data, such as a function")
            raise ArgumentError(
                f"{self._where(path)} is {what}, which a file cannot rebuild. Pass like= with a "
                "tree of the same structure, or keys= to read the parts that you need."
            )
        children = dict.fromkeys(_AS_STORED.get(node.get("class", ""), ()))
        children |= self._children(node) | node.get("static", {})
        cls = self._class(node, list(children), path) if "class" in node else None
        values = {key: self.decode(child, (*path, key)) for key, child in children.items()}
        return _build(kind, cls, values)

    def decode_like(self, node: Node, like: PyTree, path: KeyPath = ()) -> PyTree:
        """Takes containers and placement from `like`, and every stored value from the file."""
        parts = None if isinstance(like, RowSharded) else _nodes.split(like)
        if parts is None:
            if _is_container(node) or (node is None) != (like is None):
                raise self._mismatch(path, f"is {_kind(node)}, but like= has {type(like).__name__}")
            if _kind(node) != "array" or not _arrays.is_template(like):
                return self.decode(node, path)
            return self.array(node, like, self._where(path))

        kind, items = parts
        if node is None and not items:  # How stock Orbax stores an empty named tuple.
            return like
        if not _is_container(node):
            raise self._mismatch(path, f"is {_kind(node)}, but like= has {type(like).__name__}")
        own = dict.fromkeys(_AS_STORED.get(_nodes.class_name(type(like)), ()))
        children = self._match(own | self._children(node), [key for key, _ in items], path)
        values = {
            key: self.decode(children[key], (*path, key))
            if key in own
            else self.decode_like(children[key], sub, (*path, key))
            for key, sub in items
        }
        if kind == "custom":
            return _nodes.flatten_once(like)[1].unflatten(values.values())
        if kind != "dataclass":
            return _build(kind, type(like), values)
        # Stored static fields win: they say what the stored arrays mean.
        for name, child in node.get("static", {}).items():
            if name in _nodes.field_names(like) and _kind(child) != "unstored":
                values[name] = self._decode_static(child, getattr(like, name), (*path, name))
        kept = {name: getattr(like, name) for name in _nodes.field_names(like)}
        return _build(kind, type(like), kept | values)

    def _decode_static(self, node: Node, fallback: object, path: KeyPath) -> PyTree:
        try:
            return self.decode(node, path)
        except ArgumentError:  # It holds a class that only the template has.
            return self.decode_like(node, fallback, path)

    def _children(self, node: Node) -> dict[Hashable, Node]:
        return {self.decode(key): child for key, child in node["items"]}

    def _match(
        self, children: dict[Hashable, Node], keys: list[Hashable], path: KeyPath
    ) -> dict[Hashable, Node]:
        # Stock Orbax turns integer keys into strings.
        names = {key: key if key in children else str(key) for key in keys}
        used = set(names.values())
        missing = [key for key, name in names.items() if name not in children]
        extra = [key for key in children if key not in used]
        problems = [f"lacks {_some(missing)}, which like= has"] if missing else []
        problems += [f"has {_some(extra)}, which like= lacks"] if extra else []
        if problems:
            raise self._mismatch(path, ", and ".join(problems))
        return {key: children[name] for key, name in names.items()}

    def _class(self, node: Node, stored: list[str], path: KeyPath) -> type:
        cls: Any = _nodes.find_class(node["class"])
        module, _, name = node["class"].partition(":")
        if cls is None:
            raise ArgumentError(
                f"{self._where(path)} is a {name} from the module {module}, which is not imported "
                "or has no such class at its top level. Import it first, or pass like=."
            )
        if node["type"] == "named_tuple":
            fields = list(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else None
        else:
            is_pytree = jax.tree_util.is_tree_node(cls) and dataclasses.is_dataclass(cls)
            fields = _nodes.field_names(cls) if is_pytree else None
        if fields is None or sorted(fields) != sorted(stored):
            raise ArgumentError(
                f"{self._where(path)} is a {node['type']} {name} with the fields {stored}, which "
                f"{module}.{name} is not. Pass like= with those fields, or keys= to read some."
            )
        return cls

    def _mismatch(self, path: KeyPath, problem: str) -> ArgumentError:
        return ArgumentError(
            f"{self._where(path)} {problem}. Use the model and optimizer that were saved, or load "
            "without like=."
        )

    def _where(self, path: KeyPath) -> str:
        return f"In {self.folder}, {_nodes.describe(path)}"


def _build(kind: str, cls: Any, values: dict[Any, PyTree]) -> PyTree:
    """Makes a container without calling its class's constructor."""
    if kind == "named_tuple":
        return tuple.__new__(cls, [values[name] for name in cls._fields])
    if kind == "dataclass":
        instance = object.__new__(cls)
        for name, value in values.items():
            object.__setattr__(instance, name, value)
        return instance
    if kind in _nodes.SEQUENCES:
        return _nodes.SEQUENCES[kind](values.values())
    return _nodes.MAPPINGS[kind](values)


def _is_container(node: Node) -> bool:
    return isinstance(node, dict) and "items" in node


def _kind(node: Node) -> str:
    return node["type"] if isinstance(node, dict) else type(node).__name__


def _some(keys: Sequence[Hashable], limit: int = 8) -> str:
    more = f" and {len(keys) - limit} more" if len(keys) > limit else ""
    return f"{keys[:limit]}{more}"
