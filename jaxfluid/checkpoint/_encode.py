"""Splits a pytree into a JSON description and named arrays, refusing what cannot be stored."""

import re
import unicodedata
from typing import Any

import jax
import numpy as np

from jaxfluid._pytrees import PyTree
from jaxfluid.checkpoint import _nodes, _zarr
from jaxfluid.checkpoint._nodes import KeyPath, Node
from jaxfluid.checkpoint._shards import Shards
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.sharding import RowSharded

_NAME_BYTES = 200  # File systems allow 255, and a repeated name gets a suffix.
_SCALAR_TYPES = (type(None), bool, str, int, float, complex, bytes)


def encode(
    tree: PyTree, attachment: PyTree = None, *, max_depth: float = _nodes.MAX_DEPTH
) -> tuple[Node, Node, dict[str, Any]]:
    """The descriptions of two trees, and their arrays, as `Shards` or as NumPy views."""
    encoder = _Encoder(max_depth)
    try:
        node, attached = encoder.encode(tree, ()), encoder.encode(attachment, ("attachment",))
    except RecursionError:
        raise ArgumentError(
            f"The tree contains itself, or is nested deeper than the limit of {_nodes.MAX_DEPTH} "
            "levels. Remove the cycle, or flatten it."
        ) from None
    for array in encoder.arrays.values():
        # A CPU has nothing to copy, and JAX 0.11 could then no longer donate the array.
        if isinstance(array, jax.Array) and {d.platform for d in array.devices()} != {"cpu"}:
            array.copy_to_host_async()
    arrays = {n: a if isinstance(a, Shards) else np.asarray(a) for n, a in encoder.arrays.items()}
    return node, attached, arrays


class _Encoder:
    def __init__(self, max_depth: float) -> None:
        self._max_depth = max_depth
        self.arrays: dict[str, Any] = {}
        self._taken: set[str] = set()

    def encode(self, value: PyTree, path: KeyPath) -> Node:
        if len(path) > self._max_depth:
            raise RecursionError
        if type(value) in _SCALAR_TYPES:
            return _encode_scalar(value)
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return self._encode_array(value, path)
        if isinstance(value, RowSharded) and isinstance(value.array, jax.Array | np.ndarray):
            return self._encode_array(value.array, path, value.height)
        if (parts := _nodes.split(value)) is None:
            raise ArgumentTypeError(
                f"Cannot save {_nodes.describe(path)}: {type(value).__name__} is not an array, a "
                "number, a string, bytes or a pytree. Convert it to one, or leave it out."
            )
        kind, items = parts
        node: dict[str, Any] = {"type": kind}
        if kind not in _nodes.MAPPINGS and kind not in _nodes.SEQUENCES:
            node["class"] = _nodes.class_name(type(value))
        node["items"] = [
            [self._encode_key(key, path), self.encode(child, (*path, key))] for key, child in items
        ]
        if kind == "dataclass":
            children = dict(items)
            node["static"] = {
                name: self._encode_static(getattr(value, name), (*path, name))
                for name in _nodes.field_names(value)
                if name not in children
            }
        return node

    def _encode_key(self, key: object, path: KeyPath) -> Node:
        if len(path) > self._max_depth:
            raise RecursionError
        if type(key) in _SCALAR_TYPES:
            return _encode_scalar(key)
        if type(key) is tuple:
            items = [[i, self._encode_key(part, (*path, i))] for i, part in enumerate(key)]
            return {"type": "tuple", "items": items}
        raise ArgumentTypeError(
            f"Cannot save {_nodes.describe(path)}: its key {key!r} is a {type(key).__name__}. "
            "Use Python strings, numbers or tuples of them as keys."
        )

    def _encode_static(self, value: PyTree, path: KeyPath) -> Node:
        """A field that is not data, such as a function, is left for `like=` to supply."""
        known = set(self.arrays)
        try:
            node = self.encode(value, path)
        except ArgumentTypeError:
            node = None
        else:
            if not _needs_template(node):
                return node
        self.arrays = {name: array for name, array in self.arrays.items() if name in known}
        return {"type": "unstored"}

    def _encode_array(self, array: Any, path: KeyPath, height: int | None = None) -> Node:
        node: dict[str, Any] = {"type": "array", "kind": "numpy"}
        if isinstance(array, jax.Array):
            _check_readable(array, path)
            node["kind"] = "jax"
            if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
                node["key_impl"] = str(jax.random.key_impl(array))
                array = jax.random.key_data(array)
            elif array.weak_type:
                node["weak"] = True
        elif isinstance(array, np.generic):
            node["kind"] = "numpy_scalar"
            array = np.asarray(array)
        if isinstance(array, np.ma.MaskedArray) or _zarr.dtype_name(array.dtype) is None:
            raise ArgumentTypeError(
                f"Cannot save {_nodes.describe(path)}: a {type(array).__name__} of dtype "
                f"{array.dtype} is not plain data. Convert it to arrays of numbers or strings."
            )
        if isinstance(array, jax.Array) and (height is not None or not _is_whole(array)):
            shape = array.shape if height is None else (height, *array.shape[1:])
            array = Shards.of(array, shape)
        elif height is not None:
            array = array[:height]
        node["name"] = self._name(path)
        self.arrays[node["name"]] = array
        return node

    def _name(self, path: KeyPath) -> str:
        """The dotted key path, as a folder name that is unique even where case is ignored."""
        stem = re.sub(r"[^\w.@+=-]", "_", ".".join(map(str, path)))
        stem = stem.encode()[:_NAME_BYTES].decode(errors="ignore").strip(".") or "array"
        stem = stem.replace(".__lock", "._lock")  # TensorStore keeps that suffix for itself.
        name, count = stem, 1
        while (folded := unicodedata.normalize("NFKD", name).casefold()) in self._taken:
            count += 1
            name = f"{stem}~{count}"
        self._taken.add(folded)
        return name


def _encode_scalar(value: PyTree) -> Node:
    kind = type(value).__name__
    if kind not in _nodes.SCALARS or (kind == "int" and value.bit_length() < 64):
        return value
    return {"type": kind, "value": _nodes.SCALARS[kind][0](value)}


def _needs_template(node: Node) -> bool:
    if not isinstance(node, dict):
        return False
    children = [*(child for _, child in node.get("items", ())), *node.get("static", {}).values()]
    return node["type"] in ("custom", "unstored") or any(map(_needs_template, children))


def _is_whole(array: jax.Array) -> bool:
    return array.sharding.is_fully_addressable and array.sharding.is_fully_replicated


def _check_readable(array: jax.Array, path: KeyPath) -> None:
    if isinstance(array, jax.core.Tracer):
        cause = "it is being traced. Save outside jit, grad and vmap"
    elif array.is_deleted():
        cause = "it was donated or deleted. Save the state that the last step returned"
    else:
        return
    raise ArgumentError(f"Cannot save {_nodes.describe(path)}: {cause}.")
