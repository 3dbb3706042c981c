"""Turns one stored array into the NumPy or JAX array that was saved, without a second copy."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _compat
from jaxfluid._files import check_size
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import array_type
from jaxfluid.checkpoint import _zarr
from jaxfluid.checkpoint._nodes import Node
from jaxfluid.errors import ArgumentError, JaxfluidWarning
from jaxfluid.sharding import RowSharded


@dataclasses.dataclass(frozen=True)
class Source:
    """An array that has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Callable[[np.ndarray], None]
    fill_part: Callable[[_zarr.IndexRange, np.ndarray], None]
    check: Callable[[], None] = lambda: None  # Raises if the data cannot fill the shape.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def is_template(like: PyTree) -> bool:
    return isinstance(like, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | RowSharded)


def describe(node: Node, source: Source) -> jax.ShapeDtypeStruct:
    """The shape and dtype of the array that was saved."""
    data = jax.ShapeDtypeStruct(source.shape, source.dtype, weak_type=node.get("weak", False))
    if "key_impl" not in node:
        return data
    return jax.eval_shape(lambda x: jax.random.wrap_key_data(x, impl=node["key_impl"]), data)


def fit(node: Node, source: Source, like: PyTree, where: str) -> Node:
    """The node to restore for `like`. Nothing is cast or reshaped: a misfit is refused."""
    if "key_impl" not in node and (impl := _impl_of_raw_keys(source, like)):
        node = {**node, "key_impl": impl}
    saved = describe(node, source) if "key_impl" in node else source
    if saved.shape != like.shape or saved.dtype != like.dtype:
        raise ArgumentError(
            f"{where} was saved as {array_type(saved)}, but like= has {array_type(like)}. "
            "Use the model that was saved, or load without like=."
        )
    return node


def restore(node: Node, source: Source, like: PyTree, where: str) -> PyTree:
    """Reads the array, and puts it where `like` is, or where it came from if `like` is None."""
    source.check()
    if isinstance(like, RowSharded):
        padded = _part(source, tuple((0, n) for n in source.shape), like.array.shape)
        return RowSharded(restore(node, padded, like.array, where), like.height)
    on_device = node["kind"] == "jax" if like is None else not _is_numpy(like)
    if on_device and jax.dtypes.canonicalize_dtype(source.dtype) != source.dtype:
        warnings.warn(
            f"{where} is {source.dtype}, which JAX would narrow, so it is loaded as a NumPy array. "
            "Enable jax_enable_x64 to get a JAX array.",
            JaxfluidWarning,
            stacklevel=2,
        )
        on_device = False
    if not on_device:
        host = _read(source)
        return host[()] if node["kind"] == "numpy_scalar" else host

    sharding = _sharding(like)
    if "key_impl" in node:
        keys = jax.random.wrap_key_data(jnp.asarray(_read(source)), impl=node["key_impl"])
        if sharding is None or sharding.is_fully_addressable:
            return jax.device_put(keys, sharding)
        return _assemble(keys.shape, sharding, lambda index, at: jax.device_put(keys[index], at))

    def read_shard(index: Any, place: jax.sharding.Sharding) -> jax.Array:
        bounds = _zarr.range_of(index, source.shape)
        return _read_to_device(_part(source, bounds, _zarr.shape_of(bounds)), place)

    if sharding is None or (sharding.is_fully_addressable and sharding.is_fully_replicated):
        array = _read_to_device(source, sharding)
    else:
        array = _assemble(source.shape, sharding, read_shard)
    return _compat.weaken(array) if node.get("weak") else array


def _part(source: Source, bounds: _zarr.IndexRange, shape: tuple[int, ...]) -> Source:
    """One part of `source`, followed by zeros up to `shape`."""

    def fill_part(wanted: _zarr.IndexRange, out: np.ndarray) -> None:
        moved = tuple((at + a, at + b) for (at, _), (a, b) in zip(bounds, wanted, strict=True))
        stored = _zarr.overlap(moved, bounds)
        if stored != moved:
            out[...] = 0
        if stored is not None:
            source.fill_part(stored, out[_zarr.within(stored, moved)])

    whole = tuple((0, n) for n in shape)
    return Source(shape, source.dtype, functools.partial(fill_part, whole), fill_part)


def _assemble(
    shape: tuple[int, ...],
    sharding: jax.sharding.Sharding,
    read: Callable[[Any, jax.sharding.Sharding], jax.Array],
) -> jax.Array:
    """Reads each of this process's shards once, straight to its device.

    `jax.device_put` would compare the processes' values, and hang if one had met damage.
    """
    first: dict[_zarr.IndexRange, jax.Array] = {}
    shards = []
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        place = jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind)
        if (bounds := _zarr.range_of(index or (), shape)) in first:
            shards.append(jax.device_put(first[bounds], place, may_alias=False))
        else:
            first[bounds] = read(index, place)
            shards.append(first[bounds])
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def _impl_of_raw_keys(source: Source, like: PyTree) -> str | None:
    """The generator of `like`, if it is a key and `source` is its data, as stock Orbax has it."""
    if not jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return None
    impls = []

    def inspect(keys: jax.Array) -> jax.Array:
        impls.append(str(jax.random.key_impl(keys)))
        return jax.random.key_data(keys)

    data = jax.eval_shape(inspect, jax.ShapeDtypeStruct(like.shape, like.dtype))
    return impls[0] if (data.shape, data.dtype) == (source.shape, source.dtype) else None


def _is_numpy(like: PyTree) -> bool:
    return isinstance(like, np.ndarray | np.generic)


def _sharding(like: PyTree) -> jax.sharding.Sharding | None:
    # Committing what the template leaves uncommitted would compile the caller's step again.
    if like is None or (isinstance(like, jax.Array) and not like.committed):
        return None
    return like.sharding


def _read(source: Source) -> np.ndarray:
    check_size("An array of the checkpoint", source.nbytes)
    host = np.empty(source.shape, source.dtype)
    source.fill(host)
    return host


def _read_to_device(source: Source, sharding: jax.sharding.Sharding | None) -> jax.Array:
    # JAX either copies a NumPy array, or borrows it and then copies it when it is donated. So a
    # large CPU array is read straight into memory that JAX owns. Narrower dtypes are packed there.
    check_size("An array of the checkpoint", source.nbytes)
    large = source.nbytes > _zarr.CHUNK_BYTES
    if large and jax.dtypes.itemsize_bits(source.dtype) >= 8 and _is_one_cpu(sharding):
        array = jnp.zeros(source.shape, source.dtype, device=sharding)
        source.fill(_compat.writable_view(array))
        return array
    # Waiting frees this host copy before the next one is read.
    return jax.device_put(_read(source), sharding).block_until_ready()


def _is_one_cpu(sharding: jax.sharding.Sharding | None) -> bool:
    devices: set[Any] = (sharding or jnp.zeros(()).sharding).device_set
    return [device.platform for device in devices] == ["cpu"]
