"""Every use of a private or unsafe name of JAX or Python: the file to check after an upgrade.

Nothing private of flax, optax or Orbax is used. ruff keeps private imports out of other files.
"""

import concurrent.futures.thread  # noqa: F401 (registers its exit hook before any of ours)
import ctypes
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.extend.backend import register_backend_factory

# What `jax.distributed` knows: `client` (its key-value store, or None), `process_id` and
# `num_processes`. Unlike `jax.process_index()`, reading them starts no backend.
cluster = distributed.global_state
has_computed = xla_bridge.backends_are_initialized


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


def bind_cpu_collectives(address: str) -> None:
    """Makes Gloo listen on `address`. Left alone, it takes whatever the host's name resolves to."""

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(cluster.client, hostname=address)
        return xla_bridge.make_cpu_client(gloo)

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        register_backend_factory("cpu", make_client, fail_quietly=False)


def before_exit(function: Callable[[], None]) -> None:
    """Like `atexit.register`, but early enough that thread pools still take work."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
