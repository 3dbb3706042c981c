"""Every use of a private or unsafe name of JAX or Python that checkpoints need."""

import concurrent.futures.thread  # noqa: F401 (registers its exit hook before any of ours)
import ctypes
import threading
from collections.abc import Callable

import jax
import numpy as np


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


def before_exit(function: Callable[[], None]) -> None:
    """Like `atexit.register`, but early enough that thread pools still take work."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
