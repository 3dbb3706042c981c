"""Losses as layers, which hold the options of their functions."""

import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.nn._layer import Layer, options_of


class CrossEntropyLoss(Layer):
    """`F.cross_entropy` of logits `[..., classes]` and labels `[...]`; by default a scalar."""

    weight: ArrayLike | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    soft_label: bool = False
    axis: int = -1
    use_softmax: bool = True
    label_smoothing: float = 0.0

    def __call__(self, input: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.cross_entropy(input, label, **options_of(self, CrossEntropyLoss))


class NLLLoss(Layer):
    """`F.nll_loss` of `[batch, classes, ...]` and labels `[batch, ...]`; by default a scalar."""

    weight: ArrayLike | None = None
    ignore_index: int = -100
    reduction: str = "mean"

    def __call__(self, input: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.nll_loss(input, label, self.weight, self.ignore_index, self.reduction)


class MSELoss(Layer):
    """`F.mse_loss` of two arrays of one shape; by default a scalar."""

    reduction: str = "mean"

    def __call__(self, input: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.mse_loss(input, label, self.reduction)


class L1Loss(Layer):
    """`F.l1_loss` of two arrays of one shape; by default a scalar."""

    reduction: str = "mean"

    def __call__(self, input: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.l1_loss(input, label, self.reduction)


class SmoothL1Loss(Layer):
    """`F.smooth_l1_loss` of two arrays of one shape; by default a scalar."""

    reduction: str = "mean"
    delta: float = 1.0

    def __call__(self, input: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.smooth_l1_loss(input, label, self.reduction, self.delta)


class BCELoss(Layer):
    """`F.binary_cross_entropy` of two arrays of one shape; by default a scalar."""

    weight: ArrayLike | None = None
    reduction: str = "mean"

    def __call__(self, input: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.binary_cross_entropy(input, label, self.weight, self.reduction)


class BCEWithLogitsLoss(Layer):
    """`F.binary_cross_entropy_with_logits` of two arrays of one shape; by default a scalar."""

    weight: ArrayLike | None = None
    reduction: str = "mean"
    pos_weight: ArrayLike | None = None

    def __call__(self, logit: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.binary_cross_entropy_with_logits(
            logit, label, self.weight, self.reduction, self.pos_weight
        )


class KLDivLoss(Layer):
    """`F.kl_div` of two arrays of one shape; by default a scalar."""

    reduction: str = "mean"
    log_target: bool = False

    def __call__(self, input: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.kl_div(input, label, self.reduction, self.log_target)


class MarginRankingLoss(Layer):
    """`F.margin_ranking_loss` of three arrays of one shape; by default a scalar."""

    margin: float = 0.0
    reduction: str = "mean"

    def __call__(self, input: ArrayLike, other: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.margin_ranking_loss(input, other, label, self.margin, self.reduction)
