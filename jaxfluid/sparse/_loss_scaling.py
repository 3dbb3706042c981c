"""Loss scaling, without which float16 rounds gradients below 6e-8 to zero.

Each backward pass finds its own scale: it starts high, and is repeated with less while it
overflows. So no step is skipped, and a checkpoint needs no scale to resume exactly.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

# Exponents of 2, which scale without rounding.
_START, _BACKOFF, _LOWEST, _MOST_EXTRA = 14, 4, -32, 48


def computes_in_float16(jaxpr: Any) -> bool:
    """Whether anything in `jaxpr`, at any depth, is float16."""
    return any(
        any(getattr(out.aval, "dtype", None) == jnp.float16 for out in eqn.outvars)
        or getattr(eqn.params.get("function"), "computes_in_float16", False)  # an export
        or any(map(computes_in_float16, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def with_scaled_loss(gradients: Callable[[jax.Array], Any], loss: jax.Array) -> Any:
    """`gradients(1)`, computed as `gradients(scale) / scale`. They are linear in their argument."""
    loss = jax.lax.stop_gradient(jnp.asarray(loss))
    # A small loss has small gradients: as its square root, near a minimum.
    extra = jnp.clip(-jnp.frexp(loss.astype(jnp.float32))[1] // 2, 0, _MOST_EXTRA)

    def attempt(carry: tuple[jax.Array, Any, Any]) -> tuple[jax.Array, Any, Any]:
        exponent = carry[0] - _BACKOFF
        grads = gradients(jnp.ldexp(jnp.float32(1), exponent).astype(loss.dtype))
        finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(grads)]
        return exponent, ~jnp.array(finite, bool).all() & jnp.isfinite(loss), grads

    def unscaled(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):  # the rows of a sparse gradient
            return leaf
        return (leaf * jnp.ldexp(jnp.float32(1), -exponent)).astype(leaf.dtype)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradients, loss))
    exponent, _, grads = jax.lax.while_loop(
        lambda carry: carry[1] & (carry[0] > _LOWEST),
        attempt,
        (_START + _BACKOFF + extra, jnp.array(True), zeros),
    )
    return jax.tree.map(unscaled, grads)
