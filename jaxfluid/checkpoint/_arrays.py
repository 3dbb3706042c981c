"""Turns stored arrays into the NumPy or JAX arrays that were saved, or that a template asks for."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _compat
from jaxfluid._files import check_size
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import array_type
from jaxfluid.checkpoint import _chunks
from jaxfluid.checkpoint._chunks import Bounds, Shape
from jaxfluid.checkpoint._nodes import Node
from jaxfluid.errors import ArgumentError, JaxfluidWarning
from jaxfluid.sharding import RowSharded

BATCH_BYTES = 32 << 20
_BATCH_ARRAYS = 256
_BYTES_AHEAD = 128 << 20
_LEAST_COPIED = 1 << 16
_ALIGNMENT = 64  # at which a CPU array borrows NumPy's memory

# The shards to read, whose shape may have more rows than are stored. None reads all, to the host.
Target = jax.ShapeDtypeStruct | None


class Reader(Protocol):
    """The arrays of one checkpoint, by name."""

    def check_files(self, name: str) -> None:
        """Refuses an array that its files cannot fill, before it is given memory."""

    def read(self, targets: Mapping[str, Target]) -> list[Any]:
        """For each a JAX array like its target, or a NumPy array, or a function of `Bounds`."""


def batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """The names, in runs of up to `BATCH_BYTES`. A larger array is a run of its own."""
    batch, total = list[str](), 0
    for name, size in sizes.items():
        if batch and (total + size > BATCH_BYTES or len(batch) == _BATCH_ARRAYS):
            yield batch
            batch, total = [], 0
        batch, total = [*batch, name], total + size
    yield from [batch] if batch else []


def is_template(like: PyTree) -> bool:
    return isinstance(like, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | RowSharded)


def describe(node: Node, stored: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of the array that was saved."""
    data = jax.ShapeDtypeStruct(stored.shape, stored.dtype, weak_type=node.get("weak", False))
    if "key_impl" not in node:
        return data
    return jax.eval_shape(lambda x: jax.random.wrap_key_data(x, impl=node["key_impl"]), data)


@dataclasses.dataclass(frozen=True)
class Request:
    """An array to restore: its node, its stored shape and dtype, and its template or None."""

    node: Node
    stored: Any
    like: PyTree
    on_device: bool

    @classmethod
    def of(cls, node: Node, stored: Any, like: PyTree, where: str) -> "Request":
        """Nothing is cast or reshaped: a template that does not fit is refused."""
        if like is not None:
            if "key_impl" not in node and (impl := _impl_of_raw_keys(stored, like)):
                node = {**node, "key_impl": impl}
            saved = describe(node, stored) if "key_impl" in node else stored
            if saved.shape != like.shape or saved.dtype != like.dtype:
                raise ArgumentError(
                    f"{where} was saved as {array_type(saved)}, but like= has {array_type(like)}. "
                    "Use the model that was saved, or load without like=."
                )
        is_numpy = isinstance(_padded(like), np.ndarray | np.generic)
        on_device = node["kind"] == "jax" if like is None else not is_numpy
        if on_device and jax.dtypes.canonicalize_dtype(stored.dtype) != stored.dtype:
            warnings.warn(
                f"{where} is {stored.dtype}, which JAX would narrow, so it is loaded as a NumPy "
                "array. Enable jax_enable_x64 to get a JAX array.",
                JaxfluidWarning,
                stacklevel=2,
            )
            on_device = False
        return cls(node, stored, like, on_device)

    @property
    def shape(self) -> Shape:
        return self.like.array.shape if isinstance(self.like, RowSharded) else self.stored.shape

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        # Committing what the template leaves uncommitted would compile the caller's step again.
        like = _padded(self.like)
        if like is None or not self.on_device:
            return None
        return None if isinstance(like, jax.Array) and not like.committed else like.sharding

    @property
    def target(self) -> Target:
        if self.sharding is None or self.sharding.is_fully_replicated or "key_impl" in self.node:
            return None
        return jax.ShapeDtypeStruct(self.shape, self.stored.dtype, sharding=self.sharding)


def restore(reader: Reader, requests: Mapping[str, Request]) -> dict[str, PyTree]:
    """Threads read a little ahead, while this one, whose settings count, places the arrays."""
    sizes = {name: math.prod(r.shape) * r.stored.dtype.itemsize for name, r in requests.items()}

    def read(batch: list[str]) -> list[Any]:
        targets = {name: requests[name].target for name in batch}
        for name, target in targets.items():
            reader.check_files(name)
            parts = 1 if target is None else target.size // max(1, _shard_size(target))
            check_size("An array of the checkpoint", sizes[name] // max(1, parts))
        return reader.read(targets)

    found: dict[str, PyTree] = {}
    waiting = collections.deque[tuple[list[str], Future[list[Any]]]]()

    def place_first() -> None:
        batch, reading = waiting.popleft()
        for name, source in zip(batch, reading.result(), strict=True):
            found[name] = _place(requests[name], source)

    with ThreadPoolExecutor(3) as pool:
        for batch in batches(sizes):
            names = lambda: (name for some, _ in waiting for name in some)  # noqa: E731
            while waiting and sum(sizes[name] for name in (*names(), *batch)) > _BYTES_AHEAD:
                place_first()
            waiting.append((batch, pool.submit(read, batch)))
        while waiting:
            place_first()
    return found


def _shard_size(target: jax.ShapeDtypeStruct) -> int:
    return math.prod(target.sharding.shard_shape(target.shape))


def _padded(like: PyTree) -> PyTree:
    return like.array if isinstance(like, RowSharded) else like


def _place(request: Request, source: Any) -> PyTree:
    node, sharding, stored = request.node, request.sharding, request.stored
    whole = _chunks.bounds_of((), stored.shape)

    def read(bounds: Bounds) -> np.ndarray:
        """A part of the array, with zeros where it reaches past what is stored."""
        if (part := _chunks.overlap(bounds, whole)) is None:
            return np.zeros(_chunks.shape_of(bounds), stored.dtype)
        data = source(part) if callable(source) else source[_chunks.index_in(part, whole)]
        if part == bounds:
            return data
        padded = np.zeros(_chunks.shape_of(bounds), stored.dtype)
        padded[_chunks.index_in(part, bounds)] = data
        return padded

    if isinstance(source, jax.Array):
        array: Any = source
    elif not request.on_device:
        array = read(_chunks.bounds_of((), request.shape))
        array = array[()] if node["kind"] == "numpy_scalar" else array
    elif "key_impl" in node:
        array = keys = jax.random.wrap_key_data(jnp.asarray(read(whole)), impl=node["key_impl"])
        if sharding is not None:
            everything = _chunks.bounds_of((), keys.shape)
            take = lambda bounds, at: jax.device_put(keys[_chunks.index_in(bounds, everything)], at)  # noqa: E731
            array = _assemble(keys.shape, sharding, take)
    elif sharding is None:
        array = _to_device(read(_chunks.bounds_of((), request.shape)), None)
    else:
        array = _assemble(request.shape, sharding, lambda bounds, at: _to_device(read(bounds), at))
    array = _compat.weaken(array) if node.get("weak") and request.on_device else array
    return RowSharded(array, request.like.height) if isinstance(request.like, RowSharded) else array


def _to_device(host: np.ndarray, place: jax.sharding.Sharding | None) -> jax.Array:
    array = jax.device_put(host, place)
    if host.nbytes < _LEAST_COPIED:
        return array
    # An array that borrows its memory is copied when it is donated, and then all are at once.
    if host.ctypes.data % _ALIGNMENT == 0 and next(iter(array.devices())).platform == "cpu":
        array = jax.device_put(array, place, may_alias=False)
    return array.block_until_ready()  # Waiting frees this host copy before the next one is read.


def _assemble(
    shape: Shape,
    sharding: jax.sharding.Sharding,
    read: Callable[[Bounds, jax.sharding.Sharding], jax.Array],
) -> jax.Array:
    """Reads each of this process's shards once, straight to its device.

    `jax.device_put` would compare the processes' values, and hang if one had met damage.
    """
    first: dict[Bounds, jax.Array] = {}
    shards = []
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        place = jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind)
        if (bounds := _chunks.bounds_of(index or (), shape)) in first:
            shards.append(jax.device_put(first[bounds], place, may_alias=False))
        else:
            first[bounds] = read(bounds, place)
            shards.append(first[bounds])
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def _impl_of_raw_keys(stored: Any, like: PyTree) -> str | None:
    """The generator of `like`, if it is a key and `stored` is its data, as stock Orbax has it."""
    if not jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return None
    impls = []

    def inspect(keys: jax.Array) -> jax.Array:
        impls.append(str(jax.random.key_impl(keys)))
        return jax.random.key_data(keys)

    data = jax.eval_shape(inspect, jax.ShapeDtypeStruct(like.shape, like.dtype))
    return impls[0] if (data.shape, data.dtype) == (stored.shape, stored.dtype) else None
