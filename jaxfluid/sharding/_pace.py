"""Keeping the queue of several CPU devices short."""

import functools
from typing import Any

import jax

from jaxfluid import _pytrees


def block_on_cpu_devices(tree: Any) -> None:
    """Waits for the arrays of `tree` if JAX runs on several CPU devices, and else does nothing.

    Those share a few threads. With dozens of calls queued, the waiting calls can take all the
    threads, and a collective then never gets its last device.
    """
    if _on_several_cpus():
        for leaf in _pytrees.leaves(tree):
            if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
                leaf.block_until_ready()


@functools.cache
def _on_several_cpus() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() > 1
