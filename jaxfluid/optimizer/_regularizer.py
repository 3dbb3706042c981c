"""Penalties on the weights, added to the gradient after clipping."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxfluid.optimizer._checks import check_arguments


@dataclasses.dataclass(frozen=True)
class _Decay:
    coeff: float = 0.0

    def __post_init__(self) -> None:
        check_arguments(f"weight_decay {type(self).__name__}", vars(self))


class L1Decay(_Decay):
    """Adds `coeff * sign(weight)`, of the weight's shape, to the gradient."""

    def __call__(self, weight: jax.Array) -> jax.Array:
        return self.coeff * jnp.sign(weight)


class L2Decay(_Decay):
    """Adds `coeff * weight`, of the weight's shape, to the gradient; so does a plain number."""

    def __call__(self, weight: jax.Array) -> jax.Array:
        return self.coeff * weight


WeightDecay = float | L1Decay | L2Decay | None
