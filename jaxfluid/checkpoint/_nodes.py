"""What encoding and decoding share: the nodes of a stored tree, and names for their classes.

A stored tree is JSON. None, booleans, strings and 64-bit integers stand for themselves, and every
other node is an object with a `type`. A container lists `items`, as `[key, node]` pairs.
"""

import base64
import dataclasses
import importlib
import re
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from flax.core import FrozenDict

from jaxfluid._pytrees import PyTree

Node = Any
KeyPath = tuple[Hashable, ...]

# A level is three of JSON's, and Python 3.11 parses under a thousand of those.
MAX_DEPTH = 256
MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "frozen_dict": FrozenDict}
SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
# Values that JSON would change or refuse, as (to text, from text).
SCALARS: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    "int": (hex, lambda text: int(text, 16)),
    "float": (repr, float),
    "complex": (repr, complex),
    "bytes": (lambda value: base64.b64encode(value).decode(), base64.b64decode),
}
_BUILT_IN = {cls: kind for kind, cls in (MAPPINGS | SEQUENCES).items()}
# The only modules that a file can have imported. Not all of JAX and flax, because some of their
# modules import TensorFlow or parse the command line; nor all of ours, for pyarrow and pydantic.
_IMPORTABLE = re.compile(
    r"jaxfluid\.(nn|optimizer|sparse|training)(\.(?!__)\w+)*|optax(\.contrib)?"
    r"|flax\.(linen|training\.(train_state|dynamic_scale))"
)
# Names in stored checkpoints, and where those classes are now.
_MOVED = {"jaxfluid.jit:TrainState": "jaxfluid.training:TrainState"}


def describe(path: KeyPath) -> str:
    """A key path as a message shows it."""
    return "tree" + "".join(f"[{key!r}]" for key in path)


def array_nodes(node: Node) -> Iterator[Node]:
    waiting = [node]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield from [node] if node["type"] == "array" else []
            waiting += [part for item in node.get("items", ()) for part in item]
            waiting += node.get("static", {}).values()


def check_arrays_used_once(node: Node) -> None:
    """Raises ValueError otherwise, since a small file could then fill any amount of memory."""
    for name, count in Counter(array["name"] for array in array_nodes(node)).items():
        if count > 1:
            raise ValueError(f"the array {name!r} is used twice")


def split(value: PyTree) -> tuple[str, list[tuple[Hashable, PyTree]]] | None:
    """The kind of container that `value` is and its (key, child) pairs, or None for a leaf."""
    kind = _BUILT_IN.get(type(value))
    if kind in MAPPINGS:
        return kind, list(value.items())
    if kind in SEQUENCES:
        return kind, list(enumerate(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "named_tuple", list(zip(value._fields, value, strict=True))
    if value is None or not jax.tree_util.is_tree_node(type(value)):
        return None
    items = [(_plain_key(path[0]), child) for path, child in flatten_once(value)[0]]
    return ("dataclass" if _is_only_fields(value, items) else "custom"), items


def flatten_once(
    value: PyTree,
) -> tuple[list[tuple[jax.tree_util.KeyPath, PyTree]], jax.tree_util.PyTreeDef]:
    return jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)


def field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def _is_only_fields(value: PyTree, items: list[tuple[Hashable, PyTree]]) -> bool:
    """Whether setting the fields of a bare instance gives `value` back."""
    if not dataclasses.is_dataclass(value):
        return False
    fields = set(field_names(value))
    # A name that the class has too is a cached property, which will be computed again.
    attributes = {name for name in getattr(value, "__dict__", ()) if not hasattr(type(value), name)}
    return fields >= attributes | {key for key, _ in items}


def _plain_key(key: object) -> Hashable:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return key.name
    if isinstance(key, jax.tree_util.SequenceKey):
        return key.idx
    if isinstance(key, jax.tree_util.DictKey | jax.tree_util.FlattenedIndexKey):
        return key.key
    return str(key)


# Naming classes, and finding them again without running a file's code


def class_name(cls: type) -> str:
    """`module:QualifiedName`. Our classes and optax's go by their public export, if any."""
    parts = cls.__module__.split(".")
    # jaxfluid's top level re-exports lazily, so its names start at the subpackage.
    first = {"jaxfluid": 2, "optax": 1}.get(parts[0], len(parts))
    for length in range(first, len(parts)):
        module = ".".join(parts[:length])
        if _look_up(module, cls.__qualname__) is cls:
            return f"{module}:{cls.__qualname__}"
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: str) -> type | None:
    """The class that `class_name` named, if its module is imported or is one of the trusted few."""
    module, _, qualname = _MOVED.get(name, name).partition(":")
    trusted = "optax" if module.startswith("optax.") else module  # It imports all its modules.
    if _IMPORTABLE.fullmatch(trusted):
        try:
            importlib.import_module(trusted)
        except ModuleNotFoundError:
            return None
    found = _look_up(module, qualname)
    return found if issubclass(type(found), type) else None


def _look_up(module: str, qualname: str) -> Any:
    # Not getattr: a module's __getattr__, or a lazy module, could import or run anything.
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        lookup = type.__getattribute__ if issubclass(type(found), type) else object.__getattribute__
        try:
            found = lookup(found, "__dict__")[part]
        except (AttributeError, KeyError):
            return None
    return found
