"""Gradient clipping. An optimizer merges a table's repeated rows before it clips them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid.errors import ArgumentError
from jaxfluid.optimizer._checks import check_arguments


@dataclasses.dataclass(frozen=True)
class ClipGradByValue:
    """Limits each element to `[min, max]`; `min` defaults to `-max`. Shapes are kept."""

    max: float
    min: float | None = None

    def __post_init__(self) -> None:
        if self.min is None:
            object.__setattr__(self, "min", -self.max)
        if not self.min <= self.max:  # type: ignore[operator]
            raise ArgumentError(f"ClipGradByValue: min {self.min} is above max {self.max}.")

    def __call__(self, grads: Any) -> Any:
        return jax.tree.map(lambda grad: jnp.clip(grad, self.min, self.max), grads)


@dataclasses.dataclass(frozen=True)
class _NormClip:
    clip_norm: float

    def __post_init__(self) -> None:
        check_arguments(type(self).__name__, vars(self))

    def _scale_together(self, grads: Any) -> Any:
        # In float32 at least, since squares overflow float16.
        wide = (g.astype(jnp.promote_types(g.dtype, jnp.float32)) for g in jax.tree.leaves(grads))
        norm = jnp.sqrt(sum(jnp.square(grad).sum() for grad in wide))
        scale = self.clip_norm / jnp.maximum(norm, self.clip_norm)
        return jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), grads)


class ClipGradByNorm(_NormClip):
    """Scales each parameter's gradient down to an L2 norm of at most `clip_norm`; shapes stay."""

    def __call__(self, grads: Any) -> Any:
        return jax.tree.map(self._scale_together, grads)


class ClipGradByGlobalNorm(_NormClip):
    """Scales all gradients down together to a joint L2 norm of at most `clip_norm`; shapes stay."""

    def __call__(self, grads: Any) -> Any:
        return self._scale_together(grads)


GradClip = ClipGradByValue | ClipGradByNorm | ClipGradByGlobalNorm | None
