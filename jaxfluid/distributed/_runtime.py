"""The parts of JAX's runtime that have no public name."""

from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.extend.backend import register_backend_factory

state = distributed.global_state
has_computed = xla_bridge.backends_are_initialized


def bind_cpu_collectives(address: str) -> None:
    """Makes Gloo listen on `address`. Left alone, it takes whatever the host's name resolves to."""

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(state.client, hostname=address)
        return xla_bridge.make_cpu_client(gloo)

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        register_backend_factory("cpu", make_client, fail_quietly=False)
