"""`max_loop_steps`, and what happens when a loop reaches it: an error, or else NaN."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid.errors import LoopBoundError
from jaxfluid.jit.flow._context import current


def check_overflow(overflow: Any, name: str, bound: int | None) -> None:
    """Raise if a loop hit its bound. Under an outer trace that is unknown; the result is NaN."""
    if isinstance(overflow, jax.core.Tracer):
        report_overflow(overflow)
    elif overflow:
        raise LoopBoundError(
            f"A loop in {name} was still running after max_loop_steps{f'={bound}' * bool(bound)} "
            "steps. Raise max_loop_steps, or check that the loop ends."
        )


def report_overflow(overflow: Any) -> None:
    """Tell the capture around us, if any, that a loop may have hit its bound."""
    if overflow is not False and (context := current()).is_reachable:
        context.flags["overflow"] |= overflow


def poison(tree: Any, overflow: Any) -> Any:
    """`tree`, but NaN in value and gradient if `overflow`. Signed integers become their minimum."""

    def spoil(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf * jnp.where(overflow, jnp.nan, 1.0)
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.signedinteger):
            return jnp.where(overflow, jnp.iinfo(leaf.dtype).min, leaf)
        return leaf

    return tree if overflow is False else jax.tree.map(spoil, tree)
