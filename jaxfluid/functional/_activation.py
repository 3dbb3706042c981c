"""Activation functions, and finding one by Fluid's `act=` name."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxfluid.errors import ArgumentError

Activation = Callable[[jax.Array], jax.Array]

_BY_NAME: dict[str, Activation] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "leaky_relu": jax.nn.leaky_relu,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
    "tanh": jnp.tanh,
}


def activation(act: str | Activation | None) -> Activation:
    """The function for an `act=` argument: a name, a function, or None for the identity."""
    if act is None:
        return lambda x: x
    if callable(act):
        return act
    if act not in _BY_NAME:
        raise ArgumentError(f"Unknown act {act!r}. Choose from {', '.join(sorted(_BY_NAME))}.")
    return _BY_NAME[act]
