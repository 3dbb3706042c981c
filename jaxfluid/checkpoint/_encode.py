"""Splits a pytree into a JSON description and named arrays, refusing what cannot be stored."""

import dataclasses
import math
import re
import unicodedata
from typing import Any

import jax
import numpy as np

from jaxfluid._files import Deferred
from jaxfluid._pytrees import PyTree
from jaxfluid.checkpoint import _chunks, _manifest, _nodes, _orbax
from jaxfluid.checkpoint._nodes import KeyPath, Node
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.sharding import RowSharded

_NAME_BYTES = 200  # File systems allow 255, and a repeated name gets a suffix.
_SCALAR_TYPES = (type(None), bool, str, int, float, complex, bytes)
# An array's folder must not take the name of another file, or of one that Orbax looks for.
_RESERVED = (
    _manifest.NAME,
    _orbax.INDEX,
    _orbax.STEP_INDEX,
    _orbax.FINISHED,
    _orbax.ITEM,
    "jaxfluid-generation",
    "checkpoint",
    "_sharding",
    "manifest.ocdbt",
    "array_metadatas",
)


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """An array to save. `shape` leaves out any rows of padding that `array` ends in."""

    array: Any
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_split(self) -> bool:
        """Whether it is written shard by shard. Otherwise the first process writes it whole."""
        array = self.array
        if not isinstance(array, jax.Array) or array.is_fully_replicated:
            return False
        # Among several processes, Orbax takes only the shards of arrays that all of them share.
        is_private = array.is_fully_addressable and jax.process_count() > 1
        return not (is_private or _chunks.is_raw(self.shape, self.dtype))

    @property
    def is_padded(self) -> bool:
        return self.is_split and self.array.shape != self.shape

    def for_orbax(self) -> Any:
        return self.array if self.is_split else _chunks.to_orbax(self._on_host())

    def copy(self) -> "Leaf":
        """The same, in host memory of its own."""
        if not self.is_split:
            return Leaf(self._on_host().copy(), self.shape)
        array, kind = self.array, "pinned_host"
        places = (
            jax.sharding.make_single_device_sharding(s.device, memory_kind=kind)
            for s in array.addressable_shards
        )
        shards = jax.device_put(
            [s.data for s in array.addressable_shards], list(places), may_alias=False
        )
        sharding = array.sharding.with_memory_kind(kind)
        copied = jax.make_array_from_single_device_arrays(array.shape, sharding, shards)
        return Leaf(copied.block_until_ready(), self.shape)

    def _on_host(self) -> np.ndarray:
        host = np.asarray(self.array)
        return host if host.shape == self.shape else host[: self.shape[0]]


def encode(
    tree: PyTree, attachment: PyTree = None, *, max_depth: float = _nodes.MAX_DEPTH
) -> tuple[Node, Node, dict[str, Leaf]]:
    """The descriptions of two trees, and their arrays."""
    encoder = _Encoder(max_depth)
    try:
        node, attached = encoder.encode(tree, ()), encoder.encode(attachment, ("attachment",))
    except RecursionError:
        raise ArgumentError(
            f"The tree contains itself, or is nested deeper than the limit of {_nodes.MAX_DEPTH} "
            "levels. Remove the cycle, or flatten it."
        ) from None
    return node, attached, encoder.arrays


def renamed(
    tree: Node, attachment: Node, arrays: dict[str, Leaf]
) -> tuple[Node, Node, dict[str, Leaf]]:
    """What `encode` gives, for trees that are encoded already, whose names it may change."""
    names = dict(zip(arrays, map(_Encoder(0).name, zip(arrays)), strict=True))

    for node in (*_nodes.array_nodes(tree), *_nodes.array_nodes(attachment)):
        node["name"] = names[node["name"]]
    return tree, attachment, {names[name]: leaf for name, leaf in arrays.items()}


class _Encoder:
    def __init__(self, max_depth: float) -> None:
        self._max_depth = max_depth
        self.arrays: dict[str, Leaf] = {}
        self._taken = {name.casefold() for name in _RESERVED}

    def encode(self, value: PyTree, path: KeyPath) -> Node:
        if len(path) > self._max_depth:
            raise RecursionError
        if type(value) in _SCALAR_TYPES:
            return _encode_scalar(value)
        if isinstance(value, jax.Array | np.ndarray | np.generic | Deferred):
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
        if isinstance(array, np.ma.MaskedArray) or _chunks.dtype_name(array.dtype) is None:
            raise ArgumentTypeError(
                f"Cannot save {_nodes.describe(path)}: a {type(array).__name__} of dtype "
                f"{array.dtype} is not plain data. Convert it to arrays of numbers or strings."
            )
        is_shared = isinstance(array, jax.Array) and not array.is_fully_addressable
        if is_shared and not array.is_fully_replicated and _chunks.is_raw(array.shape, array.dtype):
            raise ArgumentTypeError(
                f"Cannot save {_nodes.describe(path)}: Orbax cannot write {array.dtype} from "
                "several processes. Cast it to a wider type first."
            )
        node["name"] = self.name(path)
        shape = array.shape if height is None else (height, *array.shape[1:])
        self.arrays[node["name"]] = Leaf(array, shape)
        return node

    def name(self, path: KeyPath) -> str:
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


def _check_readable(array: jax.Array, path: KeyPath) -> None:
    if isinstance(array, jax.core.Tracer):
        cause = "it is being traced. Save outside jit, grad and vmap"
    elif array.is_deleted():
        cause = "it was donated or deleted. Save the state that the last step returned"
    else:
        return
    raise ArgumentError(f"Cannot save {_nodes.describe(path)}: {cause}.")
