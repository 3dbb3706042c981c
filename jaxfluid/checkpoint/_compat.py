"""Every use of a private or unsafe name of JAX or Python that checkpoints need."""

import concurrent.futures.thread  # noqa: F401 (registers its exit hook before any of ours)
import ctypes
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import distributed


def weaken(array: jax.Array) -> jax.Array:
    """The same values and dtype, weakly typed."""
    return jax.lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=True, sharding=None
    )


def writable_view(array: jax.Array) -> np.ndarray:
    """The memory of a new, unshared CPU array. The view does not keep the array alive."""
    address = array.block_until_ready().unsafe_buffer_pointer()
    memory = (ctypes.c_char * array.nbytes).from_address(address)
    return np.frombuffer(memoryview(memory), array.dtype).reshape(array.shape)


def on_device(device: Any, memory_kind: str | None) -> jax.sharding.Sharding:
    """The sharding of an array that is whole on `device`. Newer JAX deprecates the class."""
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device, memory_kind=memory_kind)


def coordination_client() -> Any:
    """The client of the key-value store that `jax.distributed` runs, or None if it does not."""
    return distributed.global_state.client


def before_exit(function: Callable[[], None]) -> None:
    """Like `atexit.register`, but early enough that thread pools still take work."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
