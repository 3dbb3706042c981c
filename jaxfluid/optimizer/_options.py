"""The keywords that every optimizer takes, such as `grad_clip`, `weight_decay` and `frozen`.

An optimizer leaves the frozen parameters out, merges a table's repeated rows, clips the gradients
and then adds the penalty.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypedDict

import jax
import jax.numpy as jnp
from optax import Updates

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.optimizer._checks import check_arguments
from jaxfluid.optimizer._patterns import (
    ByPattern,
    Picked,
    Picker,
    Table,
    by_key,
    keys_of,
    map_keys,
    only,
)
from jaxfluid.sparse import SelectedRows, is_selected_rows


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

    def __call__(self, grads: Updates) -> Updates:
        return jax.tree.map(lambda grad: jnp.clip(grad, self.min, self.max), grads)


@dataclasses.dataclass(frozen=True)
class _NormClip:
    clip_norm: float

    def __post_init__(self) -> None:
        check_arguments(type(self).__name__, vars(self))

    def _scale_together(self, grads: Updates) -> Updates:
        # In float32 at least, since squares overflow float16.
        wide = (g.astype(jnp.promote_types(g.dtype, jnp.float32)) for g in jax.tree.leaves(grads))
        norm = jnp.sqrt(sum(jnp.square(grad).sum() for grad in wide))
        scale = self.clip_norm / jnp.maximum(norm, self.clip_norm)
        return jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), grads)


class ClipGradByNorm(_NormClip):
    """Scales each parameter's gradient down to an L2 norm of at most `clip_norm`; shapes stay."""

    def __call__(self, grads: Updates) -> Updates:
        return jax.tree.map(self._scale_together, grads)


class ClipGradByGlobalNorm(_NormClip):
    """Scales all gradients down together to a joint L2 norm of at most `clip_norm`; shapes stay."""

    def __call__(self, grads: Updates) -> Updates:
        return self._scale_together(grads)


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


def as_penalty(name: str, decay: Any) -> L1Decay | L2Decay | None:
    if callable(decay) and not isinstance(decay, L1Decay | L2Decay):
        raise ArgumentTypeError(
            f"{name} must be a number, or like L1Decay(1e-4) or L2Decay(1e-4), not {decay!r}."
        )
    return decay if decay is None or callable(decay) else L2Decay(decay)


class Clipper(Table):
    """Applies `grad_clip`. Each entry of a dict clips its own parameters, apart from the others."""

    def __init__(self, grad_clip: object) -> None:
        super().__init__("grad_clip", grad_clip, None, self._checked)

    @staticmethod
    def _checked(clip: object) -> object:
        if clip is not None and (isinstance(clip, type) or not callable(clip)):
            raise ArgumentTypeError(
                f"grad_clip must be like ClipGradByGlobalNorm(1.0), not {clip!r}."
            )
        return clip

    def apply(self, grads: Updates) -> Updates:
        def clipped(index: int) -> Updates:
            part, clip = only(lambda key: self.entry(key) == index, grads), self.values[index]
            return part if clip is None or not keys_of(part) else clip(part)

        parts = map(clipped, range(len(self.values)))
        return map_keys(lambda key, _, *own: own[self.entry(key)], grads, *parts)


class Freezer(Picker):
    """Leaves out the parameters that `frozen` picks."""

    def __init__(self, frozen: Picked) -> None:
        super().__init__("frozen", frozen)

    def drop(self, tree: PyTree) -> PyTree:
        """`tree` with None for each frozen parameter, which so gets no moments and no decay."""
        return only(lambda key: not self(key), tree)

    def restore(self, updates: Updates, grads: Updates) -> Updates:
        """`updates` with an update of nothing for each frozen parameter."""

        def fill(frozen: bool, update: Updates, grad: Updates) -> Updates:
            if frozen and is_selected_rows(grad):
                return SelectedRows(grad.rows[:0], grad.values[:0], grad.height)
            return -jnp.zeros_like(grad) if frozen else update  # x + -0.0 is x, bit for bit

        return jax.tree.map(fill, by_key(self, grads), updates, grads)


class SharedOptions(TypedDict, total=False):
    """The keywords that every optimizer takes; see `Optimizer`."""

    grad_clip: ClipGradByValue | ClipGradByNorm | ClipGradByGlobalNorm | ByPattern | None
    frozen: Picked
    lr_ratio: ByPattern | Callable[[str], float] | None
    groups: ByPattern | None
    skip_unused: Picked | Literal[True]
    multi_precision: bool
    paddle_sparse: Literal["cpu", "gpu"] | None


class DecoupledOptions(SharedOptions, total=False):
    """The keywords of the optimizers that have a weight decay of their own."""

    regularizer: float | L1Decay | L2Decay | ByPattern | None


class Options(SharedOptions, total=False):
    """The keywords of the optimizers whose weight decay is added to the gradient."""

    weight_decay: float | L1Decay | L2Decay | ByPattern | None
