"""Losses as layers, which hold the options of their functions."""

import jax
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.nn._layer import FunctionLayer, Layer


class _Loss(FunctionLayer):
    def __call__(self, input: ArrayLike, label: ArrayLike) -> jax.Array:
        return self._function(input, label)


class CrossEntropyLoss(_Loss, function=F.cross_entropy):
    """`F.cross_entropy` of logits `[..., classes]` and labels `[...]`; by default a scalar."""

    weight: ArrayLike | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    soft_label: bool = False
    axis: int = -1
    use_softmax: bool = True
    label_smoothing: float = 0.0


class NLLLoss(_Loss, function=F.nll_loss):
    """`F.nll_loss` of `[batch, classes, ...]` and labels `[batch, ...]`; by default a scalar."""

    weight: ArrayLike | None = None
    ignore_index: int = -100
    reduction: str = "mean"


class MSELoss(_Loss, function=F.mse_loss):
    """`F.mse_loss` of two arrays of one shape; by default a scalar."""

    reduction: str = "mean"


class L1Loss(_Loss, function=F.l1_loss):
    """`F.l1_loss` of two arrays of one shape; by default a scalar."""

    reduction: str = "mean"


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss):
    """`F.smooth_l1_loss` of two arrays of one shape; by default a scalar."""

    reduction: str = "mean"
    delta: float = 1.0


class BCELoss(_Loss, function=F.binary_cross_entropy):
    """`F.binary_cross_entropy` of two arrays of one shape; by default a scalar."""

    weight: ArrayLike | None = None
    reduction: str = "mean"


class BCEWithLogitsLoss(Layer):
    """`F.binary_cross_entropy_with_logits` of two arrays of one shape; by default a scalar."""

    weight: ArrayLike | None = None
    reduction: str = "mean"
    pos_weight: ArrayLike | None = None

    def __call__(self, logit: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.binary_cross_entropy_with_logits(
            logit, label, self.weight, self.reduction, self.pos_weight
        )


class KLDivLoss(_Loss, function=F.kl_div):
    """`F.kl_div` of two arrays of one shape; by default a scalar."""

    reduction: str = "mean"
    log_target: bool = False


class MarginRankingLoss(Layer):
    """`F.margin_ranking_loss` of three arrays of one shape; by default a scalar."""

    margin: float = 0.0
    reduction: str = "mean"

    def __call__(self, input: ArrayLike, other: ArrayLike, label: ArrayLike) -> jax.Array:
        return F.margin_ranking_loss(input, other, label, self.margin, self.reduction)


class CTCLoss(Layer):
    """`F.ctc_loss` of logits `[time, batch, classes]` and labels `[batch, longest]`.

    An input too short for its labels has a loss of 0, with or without `zero_infinity`.
    """

    blank: int = 0
    reduction: str = "mean"
    zero_infinity: bool = False

    def __call__(
        self,
        log_probs: ArrayLike,
        labels: ArrayLike,
        input_lengths: ArrayLike,
        label_lengths: ArrayLike,
        norm_by_times: bool = False,
    ) -> jax.Array:
        lengths = input_lengths, label_lengths
        return F.ctc_loss(log_probs, labels, *lengths, self.blank, self.reduction, norm_by_times)
