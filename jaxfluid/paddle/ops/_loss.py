"""Losses and metrics. As in Paddle, most give their labels no gradient."""

import math

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Tensor
from jaxfluid.paddle.ops._table import OpContext, op

_LARGEST = 1e20  # what Paddle gives for the logarithm of 0
_FOR_SERVERS = "is_sparse remote_prefetch trainer_id height_sections epmap table_names"


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


@op("cross_entropy|cross_entropy2(X, Label) -> Y")
def cross_entropy(
    x: Tensor, label: Tensor, *, soft_label: bool = False, ignore_index: int = -100, axis: int = -1
) -> Tensor:
    options = ignore_index, "none", soft_label, axis
    losses = F.cross_entropy(x, stop_gradient(label), None, *options, use_softmax=False)
    return jnp.minimum(losses, _LARGEST).astype(x.dtype)


@op(
    "softmax_with_cross_entropy(Logits, Label) -> Softmax, Loss",
    pir="cross_entropy_with_softmax(x, label)",
    ignore="numeric_stable_mode",
)
def softmax_with_cross_entropy(
    x: Tensor,
    label: Tensor,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Tensor, Tensor]:
    if not use_softmax:
        losses = cross_entropy(
            x, label, soft_label=soft_label, ignore_index=ignore_index, axis=axis
        )
        return stop_gradient(x), losses
    losses = F.softmax_with_cross_entropy(
        x, stop_gradient(label), soft_label, ignore_index, axis=axis
    )
    return F.softmax(stop_gradient(x), axis).astype(x.dtype), losses.astype(x.dtype)


@op("nll_loss(X, Label, Weight) -> Out", pir="nll_loss(x, label, weight)")
def nll_loss(
    x: Tensor,
    label: Tensor,
    weight: Tensor = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    return F.nll_loss(x, label, stop_gradient(weight), ignore_index, reduction).astype(x.dtype)


@op("kldiv_loss(X, Target) -> Loss", pir="kldiv_loss(x, label)")
def kl_div(
    x: Tensor, label: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    label = stop_gradient(label if log_target else jnp.maximum(label, 0))
    return F.kl_div(x, label, reduction, log_target).astype(x.dtype)


@op("log_loss(Predicted, Labels) -> Loss", pir="log_loss(x, label)")
def log_loss(x: Tensor, label: Tensor, *, epsilon: float) -> Tensor:
    return F.log_loss(x, stop_gradient(label), epsilon).astype(x.dtype)


@op("bce_loss(X, Label) -> Out", pir="bce_loss(x, label)")
def bce_loss(x: Tensor, label: Tensor) -> Tensor:
    return F.bce_loss(x, stop_gradient(label))


@op(
    "sigmoid_cross_entropy_with_logits(X, Label, pos_weight) -> Out",
    pir="sigmoid_cross_entropy_with_logits(x, label, weight)",
)
def sigmoid_cross_entropy(
    x: Tensor,
    label: Tensor,
    weight: Tensor = None,
    *,
    ctx: OpContext,
    normalize: bool = False,
    ignore_index: int = -100,
) -> Tensor:
    label = stop_gradient(label)
    losses = F.sigmoid_cross_entropy_with_logits(x, label, ignore_index, normalize)
    if weight is not None:
        # The weight scales the loss that a label of 1 has. Paddle 2.6 scales only its smooth part.
        scaled = jnp.where(x < 0, -x, x) if ctx.release < (3, 0) else x
        positive = jnp.where(label == ignore_index, label, 1)
        extra = F.sigmoid_cross_entropy_with_logits(scaled, positive, ignore_index, normalize)
        losses += (stop_gradient(weight) - 1) * extra
    return losses.astype(x.dtype)


@op("huber_loss(X, Y) -> Out", pir="huber_loss(x, y)")
def huber_loss(x: Tensor, y: Tensor, *, delta: float) -> Tensor:
    return F.smooth_l1_loss(x, y, "none", delta).astype(x.dtype)


@op("smooth_l1_loss(X, Y, InsideWeight, OutsideWeight) -> Out")
def smooth_l1(
    x: Tensor, y: Tensor, inside: Tensor = None, outside: Tensor = None, *, sigma: float = 1.0
) -> Tensor:
    inside, outside = (1, 1) if inside is None or outside is None else (inside, outside)
    error = (x - y) * stop_gradient(inside)
    losses = F.smooth_l1_loss(error, 0.0, "none", sigma**-2) * sigma**2 * stop_gradient(outside)
    return _rows(losses).sum(1, keepdims=True)


@op("margin_rank_loss(X1, X2, Label) -> Out")
def margin_rank_loss(x: Tensor, y: Tensor, label: Tensor, *, margin: float = 0.0) -> Tensor:
    return F.margin_ranking_loss(x, y, stop_gradient(label), margin, "none")


@op("rank_loss(Left, Right, Label) -> Out")
def rank_loss(x: Tensor, y: Tensor, label: Tensor) -> Tensor:
    return F.sigmoid_cross_entropy_with_logits(x - y, stop_gradient(label))


@op("hinge_loss(Logits, Labels) -> Loss", pir="hinge_loss(x, label)")
def hinge_loss(x: Tensor, label: Tensor) -> Tensor:
    return F.margin_ranking_loss(x, 0.0, 2 * stop_gradient(label) - 1, 1.0, "none")


@op("bpr_loss(X, Label) -> Y")
def bpr_loss(x: Tensor, label: Tensor) -> Tensor:
    """The mean loss of ranking the label's score above each other one."""
    is_own = F.one_hot(label.squeeze(-1), x.shape[-1]) != 0
    losses = jax.nn.softplus(x - jnp.where(is_own, x, 0).sum(-1, keepdims=True))
    return jnp.where(is_own, 0, losses).sum(-1, keepdims=True) / (x.shape[-1] - 1)


@op("squared_l2_distance(X, Y) -> Out")
def squared_l2_distance(x: Tensor, y: Tensor) -> Tensor:
    return F.square_error_cost(_rows(x), _rows(y)).sum(1, keepdims=True)


@op("cos_sim(X, Y) -> Out", ignore="@ALL_KERNELS_MUST_COMPUTE_RUNTIME_SHAPE@")
def cos_sim(x: Tensor, y: Tensor) -> Tensor:
    return F.cosine_similarity(_rows(x), _rows(y), eps=0.0)[:, None]


@op("label_smooth(X, PriorDist) -> Out", pir="label_smooth(label, prior)")
def label_smooth(label: Tensor, prior: Tensor = None, *, epsilon: float = 0.0) -> Tensor:
    return F.label_smooth(label, stop_gradient(prior), epsilon)


@op(
    "accuracy(Indices, Label) -> Accuracy, Correct, Total",
    pir="accuracy(_, best, label)",
    ignore="Out",
)
def accuracy(best: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    hits = (best == label.reshape(best.shape[0], 1)).any(1)
    correct, total = hits.sum(dtype=jnp.int32), jnp.asarray(best.shape[0], jnp.int32)
    return (correct / jnp.maximum(total, 1)).astype(jnp.float32), correct, total


@op(
    "hierarchical_sigmoid(X, Label, W, Bias, PathTable, PathCode) -> Out, W_Out",
    pir="hsigmoid_loss(x, label, weight, bias, path, code) -> Out",
    ignore=_FOR_SERVERS,
)
def hsigmoid_loss(
    x: Tensor,
    label: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    path: Tensor = None,
    code: Tensor = None,
    *,
    num_classes: int = 2,
) -> tuple[Tensor, Tensor]:
    return F.hsigmoid_loss(x, label, num_classes, weight, bias, path, code), weight


@op(
    "margin_cross_entropy(Logits, Label) -> Softmax, Loss",
    pir="margin_cross_entropy(x, label)",
    only={"nranks": [1]},
    ignore="return_softmax ring_id rank",
)
def margin_cross_entropy(
    x: Tensor, label: Tensor, *, margin1: float, margin2: float, margin3: float, scale: float
) -> tuple[Tensor, Tensor]:
    margins = margin1, margin2, margin3, scale
    loss, softmax = F.margin_cross_entropy(x, label, *margins, return_softmax=True, reduction=None)
    return stop_gradient(softmax).astype(x.dtype), loss.astype(x.dtype)
