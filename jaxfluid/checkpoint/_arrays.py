"""Turns one stored array into the NumPy or JAX array that was saved, without a second copy."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.checkpoint import _compat, _zarr
from jaxfluid.checkpoint._nodes import Node
from jaxfluid.errors import ArgumentError, JaxfluidWarning


@dataclasses.dataclass(frozen=True)
class Source:
    """An array that has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Callable[[np.ndarray], None]


def is_template(like: Any) -> bool:
    return isinstance(like, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)


def fit(node: Node, source: Source, like: Any, where: str) -> Node:
    """The node to restore for `like`. Nothing is cast or reshaped: a misfit is refused."""
    if "key_impl" not in node and (impl := _impl_of_raw_keys(source, like)):
        node = {**node, "key_impl": impl}
    saved: Any = source
    if "key_impl" in node:
        data = jax.ShapeDtypeStruct(source.shape, source.dtype)
        saved = jax.eval_shape(lambda x: jax.random.wrap_key_data(x, impl=node["key_impl"]), data)
    if saved.shape != like.shape or saved.dtype != like.dtype:
        raise ArgumentError(
            f"{where} was saved as {saved.dtype}{list(saved.shape)}, but like= has "
            f"{like.dtype}{list(like.shape)}. Use the model that was saved, or load without like=."
        )
    return node


def restore(node: Node, source: Source, like: Any, where: str) -> Any:
    """Reads the array, and puts it where `like` is, or where it came from if `like` is None."""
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
        return jax.device_put(keys, sharding)
    array = _read_to_device(source, sharding)
    return _compat.weaken(array) if node.get("weak") else array


def _impl_of_raw_keys(source: Source, like: Any) -> str | None:
    """The generator of `like`, if it is a key and `source` is its data, as stock Orbax has it."""
    if not jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return None
    impls = []

    def inspect(keys: jax.Array) -> jax.Array:
        impls.append(str(jax.random.key_impl(keys)))
        return jax.random.key_data(keys)

    data = jax.eval_shape(inspect, jax.ShapeDtypeStruct(like.shape, like.dtype))
    return impls[0] if (data.shape, data.dtype) == (source.shape, source.dtype) else None


def _is_numpy(like: Any) -> bool:
    return isinstance(like, np.ndarray | np.generic)


def _sharding(like: Any) -> jax.sharding.Sharding | None:
    # Committing what the template leaves uncommitted would compile the caller's step again.
    if like is None or (isinstance(like, jax.Array) and not like.committed):
        return None
    return like.sharding


def _read(source: Source) -> np.ndarray:
    host = np.empty(source.shape, source.dtype)
    source.fill(host)
    return host


def _read_to_device(source: Source, sharding: jax.sharding.Sharding | None) -> jax.Array:
    # JAX either copies a NumPy array, or borrows it and then copies it when it is donated. So a
    # large CPU array is read straight into memory that JAX owns. Narrower dtypes are packed there.
    large = math.prod(source.shape) * source.dtype.itemsize > _zarr.CHUNK_BYTES
    if large and jax.dtypes.itemsize_bits(source.dtype) >= 8 and _is_one_cpu(sharding):
        array = jnp.zeros(source.shape, source.dtype, device=sharding)
        source.fill(_compat.writable_view(array))
        return array
    # Waiting frees this host copy before the next one is read.
    return jax.device_put(_read(source), sharding).block_until_ready()


def _is_one_cpu(sharding: jax.sharding.Sharding | None) -> bool:
    devices: set[Any] = (sharding or jnp.zeros(()).sharding).device_set
    return [device.platform for device in devices] == ["cpu"]
