"""Penalties on the weights, added to the gradient before the optimizer sees it."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class L1Decay:
    """Adds `coeff * sign(weight)` to the gradient."""

    coeff: float = 0.0

    def __call__(self, weight: jax.Array) -> jax.Array:
        return self.coeff * jnp.sign(weight)


@dataclasses.dataclass(frozen=True)
class L2Decay:
    """Adds `coeff * weight` to the gradient."""

    coeff: float = 0.0

    def __call__(self, weight: jax.Array) -> jax.Array:
        return self.coeff * weight


WeightDecay = float | L1Decay | L2Decay | None
