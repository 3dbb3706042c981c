"""The keywords that every optimizer takes: `grad_clip`, `weight_decay` and `frozen`.

An optimizer leaves the frozen parameters out, merges a table's repeated rows, clips the gradients
and then adds the penalty.
"""

import dataclasses
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from optax import Params, Updates

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.optimizer._checks import check_arguments
from jaxfluid.sharding import is_row_sharded
from jaxfluid.sparse import SelectedRows, is_selected_rows

Frozen = str | Iterable[str] | Callable[[str], bool] | None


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


class Freezer:
    """Leaves out the parameters that `frozen` picks: by a function, keys, layer names or globs."""

    def __init__(self, frozen: Frozen) -> None:
        self._test = frozen if callable(frozen) else None
        names = () if callable(frozen) or frozen is None else frozen
        several = isinstance(names, Iterable) and not isinstance(names, str)
        self._patterns: tuple[Any, ...] = tuple(names) if several else (names,)
        for pattern in self._patterns:
            if not isinstance(pattern, str):
                raise ArgumentTypeError(
                    "frozen takes keys, layer names, globs or a function of the key, "
                    f"not {type(pattern).__name__}."
                )

    def __call__(self, key: str) -> bool:
        if self._test is not None:
            return bool(self._test(key))
        return any(_matches(key, pattern) for pattern in self._patterns)

    def check(self, params: Params) -> None:
        keys = keys_of(params)
        for pattern in self._patterns:
            if not any(_matches(key, pattern) for key in keys):
                raise ArgumentError(
                    f"frozen names {pattern!r}, which matches no parameter. "
                    f"The keys are {', '.join(keys[:8])}{', ...' * (len(keys) > 8)}."
                )

    def drop(self, tree: PyTree) -> PyTree:
        """`tree` with None for each frozen parameter, which so gets no moments and no decay."""
        return jax.tree.map(lambda frozen, leaf: None if frozen else leaf, by_key(self, tree), tree)

    def restore(self, updates: Updates, grads: Updates) -> Updates:
        """`updates` with an update of nothing for each frozen parameter."""

        def fill(frozen: bool, update: Updates, grad: Updates) -> Updates:
            if frozen and is_selected_rows(grad):
                return SelectedRows(grad.rows[:0], grad.values[:0], grad.height)
            return -jnp.zeros_like(grad) if frozen else update  # x + -0.0 is x, bit for bit

        return jax.tree.map(fill, by_key(self, grads), updates, grads)


def _matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")


def by_key(function: Callable[[str], object], tree: PyTree) -> PyTree:
    """`function` of the dotted key of each parameter in `tree`."""
    return jax.tree.map_with_path(
        lambda path, _: function(dotted(path)),
        tree,
        is_leaf=lambda leaf: is_selected_rows(leaf) or is_row_sharded(leaf),
    )


def keys_of(tree: PyTree) -> list[str]:
    return jax.tree.leaves(by_key(str, tree))


def dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


class DecoupledOptions(TypedDict, total=False):
    """The shared keywords of the optimizers that have a weight decay of their own."""

    grad_clip: ClipGradByValue | ClipGradByNorm | ClipGradByGlobalNorm | None
    frozen: Frozen


class Options(DecoupledOptions, total=False):
    """The keywords that every optimizer takes; see `Optimizer`."""

    weight_decay: float | L1Decay | L2Decay | None
