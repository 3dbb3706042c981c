"""Losses over class labels, losses that compare two arrays, and accuracy. All are in float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._indexing import checked_ids


def cross_entropy(
    input: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    *,
    name: str | None = None,
) -> jax.Array:
    """The cross entropy of logits `[..., classes]`, in float32.

    Args:
        label: integers `[...]` or `[..., 1]`, which is also the shape of the unreduced loss. One
            that is no class is an error.
        weight: `[classes]`. The mean divides by the sum of the labels' weights.
        ignore_index: a label that adds no loss and does not count in the mean.
        reduction: "mean" or "sum" for a scalar, or "none".
        soft_label: `label` holds probabilities, in the shape of `input`.
        axis: where the classes are.
        use_softmax: if False, `input` holds probabilities, as for Fluid's `cross_entropy`.
        label_smoothing: the share of each label that is spread evenly over all classes.
    """
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be from 0 to 1, got {label_smoothing}.")
    x = jnp.moveaxis(widened(input), axis, -1)
    classes = x.shape[-1]
    scale = _class_weights(weight, classes)
    if soft_label:
        target, counted, keep_axis = _soft_labels(label, jnp.shape(input), axis), True, True
        losses, shares = _spread_loss(x, target, scale, label_smoothing, use_softmax)
        # Without weights a row counts once, even if its labels do not add up to 1.
        shares = jnp.ones_like(shares) if weight is None else shares
    else:
        ids, counted, keep_axis = hard_labels(label, jnp.shape(input), axis, ignore_index)
        shares = jnp.take(scale, ids, mode="fill")  # NaN for a label that is no class
        if label_smoothing:
            target = _one_hot(ids, classes)
            losses, spread = _spread_loss(x, target, scale, label_smoothing, use_softmax)
            shares = jnp.where(ids < classes, spread, jnp.nan)
        elif use_softmax:
            losses = _softmax_loss(x.reshape(ids.size, classes), ids.ravel()).reshape(ids.shape)
        else:
            losses = -jnp.log(jnp.where(counted, _pick(x, ids), 1))
    losses = _weighted(losses, shares, counted, reduction)
    return jnp.expand_dims(losses, axis) if keep_axis and reduction == "none" else losses


def softmax_with_cross_entropy(
    logits: ArrayLike,
    label: ArrayLike,
    soft_label: bool = False,
    ignore_index: int = -100,
    *,
    axis: int = -1,
) -> jax.Array:
    """Fluid's name for the unreduced `cross_entropy`: `[..., classes]` gives `[..., 1]`."""
    losses = cross_entropy(logits, label, None, ignore_index, "none", soft_label, axis)
    return losses if losses.ndim == jnp.ndim(logits) else jnp.expand_dims(losses, axis)


def nll_loss(
    input: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    *,
    name: str | None = None,
) -> jax.Array:
    """`cross_entropy` of log-probabilities `[batch, classes, ...]` and labels `[batch, ...]`."""
    x = jnp.moveaxis(widened(input), 1, -1)
    ids, counted, _ = hard_labels(label, jnp.shape(input), 1, ignore_index)
    shares = jnp.take(_class_weights(weight, x.shape[-1]), ids, mode="fill")
    return _weighted(-_pick(x, ids), shares, counted, reduction)


def accuracy(
    input: ArrayLike, label: ArrayLike, k: int = 1, *, name: str | None = None
) -> jax.Array:
    """The share of labels `[...]` or `[..., 1]` among the `k` best of scores `[..., classes]`.

    Of equal scores the lower class wins. A label whose score is NaN is a miss.
    """
    x = jnp.asarray(input)
    if not 1 <= k <= x.shape[-1]:
        raise ArgumentError(f"k must be from 1 to the number of classes, {x.shape[-1]}, got {k}.")
    ids, _, _ = hard_labels(label, x.shape, -1, None)
    own = _pick(widened(x), ids)[..., None]
    earlier = jax.lax.broadcasted_iota(ids.dtype, x.shape, x.ndim - 1) < ids[..., None]
    hits = (jnp.where(earlier, x >= own, x > own).sum(-1) < k) & ~jnp.isnan(own[..., 0])
    return jnp.where(ids < x.shape[-1], hits, jnp.nan).mean()


def mse_loss(
    input: ArrayLike, label: ArrayLike, reduction: str = "mean", *, name: str | None = None
) -> jax.Array:
    """The squared difference of two arrays of one shape, in float32.

    `reduction` is "mean" or "sum" for a scalar, or "none" for a loss of the input's shape.
    """
    input, label = _same_shape(input, label)
    return reduced(jnp.square(input - label), reduction)


def square_error_cost(input: ArrayLike, label: ArrayLike) -> jax.Array:
    """Fluid's name for the unreduced `mse_loss`; both arguments and the result have one shape."""
    return mse_loss(input, label, "none")


def l1_loss(
    input: ArrayLike, label: ArrayLike, reduction: str = "mean", *, name: str | None = None
) -> jax.Array:
    """The absolute difference of two arrays of one shape, reduced as by `mse_loss`."""
    input, label = _same_shape(input, label)
    error = input - label
    return reduced(error * jnp.sign(error), reduction)  # unlike abs, it has no slope at 0


def smooth_l1_loss(
    input: ArrayLike,
    label: ArrayLike,
    reduction: str = "mean",
    delta: float = 1.0,
    *,
    name: str | None = None,
) -> jax.Array:
    """Huber's loss of the difference d: `d**2 / 2` within `delta`, then of slope `delta`.

    The arrays have one shape, and `reduction` is that of `mse_loss`.
    """
    input, label = _same_shape(input, label)
    size = jnp.abs(input - label)
    return reduced(jnp.where(size <= delta, size**2 / 2, delta * (size - delta / 2)), reduction)


def binary_cross_entropy(
    input: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    *,
    name: str | None = None,
) -> jax.Array:
    """The cross entropy of probabilities and labels of one shape, both from 0 to 1.

    Logarithms stop at -100, so a certain and wrong prediction has a finite loss. `weight`
    broadcasts to that shape, and `reduction` is that of `mse_loss`.
    """
    input, label = _same_shape(input, label)
    return reduced(_scaled(bce_loss(input, _probabilities(label)), weight), reduction)


def bce_loss(input: jax.Array, label: jax.Array) -> jax.Array:
    """The unreduced `binary_cross_entropy`, for any labels."""
    return -(label * _bounded_log(input) + (1 - label) * _bounded_log(1 - input))


def log_loss(
    input: ArrayLike, label: ArrayLike, epsilon: float = 1e-4, *, name: str | None = None
) -> jax.Array:
    """The unreduced `binary_cross_entropy`, with `epsilon` added inside each logarithm."""
    input, label = _same_shape(input, label)
    return -label * jnp.log(input + epsilon) - (1 - label) * jnp.log(1 - input + epsilon)


def binary_cross_entropy_with_logits(
    logit: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """`binary_cross_entropy` of `sigmoid(logit)`, with the same shapes.

    `pos_weight`, such as `[classes]` for logits `[..., classes]`, scales the positive term.
    """
    logit, label = _same_shape(logit, label)
    label = _probabilities(label)
    positive = _scaled(label * jax.nn.softplus(-logit), pos_weight)
    return reduced(_scaled(positive + (1 - label) * jax.nn.softplus(logit), weight), reduction)


def sigmoid_cross_entropy_with_logits(
    x: ArrayLike, label: ArrayLike, ignore_index: int = -100, normalize: bool = False
) -> jax.Array:
    """Fluid's unreduced `binary_cross_entropy_with_logits`.

    A label of `ignore_index` has no loss. `normalize` divides by the number of the others.
    """
    x, label = _same_shape(x, label)
    counted = label != ignore_index
    losses = jnp.where(counted, label * jax.nn.softplus(-x) + (1 - label) * jax.nn.softplus(x), 0)
    return losses / jnp.maximum(counted.sum(), 1) if normalize else losses


def label_smooth(
    label: ArrayLike,
    prior_dist: ArrayLike | None = None,
    epsilon: float = 0.1,
    *,
    name: str | None = None,
) -> jax.Array:
    """One-hot `[..., classes]` with the share `epsilon` spread evenly, or as `prior_dist` is."""
    label = jnp.asarray(label)
    if prior_dist is None:
        return (1 - epsilon) * label + epsilon / label.shape[-1]
    prior = jnp.reshape(prior_dist, (1,) * (label.ndim - 1) + label.shape[-1:])
    return (1 - epsilon) * label + epsilon * prior


def kl_div(
    input: ArrayLike,
    label: ArrayLike,
    reduction: str = "mean",
    log_target: bool = False,
    *,
    name: str | None = None,
) -> jax.Array:
    """`label * (log(label) - input)` for log-probabilities `input` of the same shape.

    `reduction` is that of `mse_loss`, or "batchmean": the sum over the length of the first axis.
    """
    input, label = _same_shape(input, label)
    if log_target:
        losses = jnp.exp(label) * (label - input)
    else:
        absent = label == 0
        losses = label * jnp.where(absent, 0, jnp.log(jnp.where(absent, 1, label)) - input)
    if reduction == "batchmean":
        return losses.sum() / losses.shape[0]
    return reduced(losses, reduction)


def margin_ranking_loss(
    input: ArrayLike,
    other: ArrayLike,
    label: ArrayLike,
    margin: float = 0.0,
    reduction: str = "mean",
    *,
    name: str | None = None,
) -> jax.Array:
    """`max(0, margin - label * (input - other))`; `label` is 1 where `input` should be higher.

    The arrays have one shape, and `reduction` is that of `mse_loss`.
    """
    input, other = _same_shape(input, other)
    input, label = _same_shape(input, label)
    return reduced(jax.nn.relu(margin - label * (input - other)), reduction)


def _spread_loss(
    x: jax.Array, target: jax.Array, scale: jax.Array, smoothing: float, use_softmax: bool
) -> tuple[jax.Array, jax.Array]:
    """The losses against the distributions `target`, and the weight of each."""
    target = (1 - smoothing) * target + smoothing / x.shape[-1]
    # Where the target is 0, a probability of 0 or a logit of -inf must not give NaN.
    logs = jax.nn.log_softmax(x) if use_softmax else jnp.log(jnp.where(target == 0, 1, x))
    return -(target * jnp.where(target == 0, 0, logs)).sum(-1), target @ scale


@jax.custom_jvp
def _softmax_loss(logits: jax.Array, ids: jax.Array) -> jax.Array:
    return softmax_terms(logits, ids)[0]


@_softmax_loss.defjvp
def _softmax_loss_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # The backward pass is one loop over the logits; autodiff adds a scatter into a second copy.
    logits, ids = primals
    losses, exps, total = softmax_terms(logits, ids)
    slopes = exps * (1 / total) - _one_hot(ids, logits.shape[-1])
    return losses, (slopes * tangents[0]).sum(-1)


def softmax_terms(logits: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The losses of rows of logits, and the numerators and denominators of their softmax."""
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    exps = jnp.exp(logits - top)
    total = exps.sum(-1, keepdims=True)
    return jnp.log(total[..., 0]) + (top[..., 0] - _pick(logits, ids)), exps, total


def _pick(x: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, ids[..., None], -1, mode="fill", fill_value=0)[..., 0]


def _one_hot(ids: jax.Array, classes: int) -> jax.Array:
    return jax.nn.one_hot(ids, classes, dtype=jnp.float32)


def hard_labels(
    label: Any, shape: tuple[int, ...], axis: int, ignore_index: int | None
) -> tuple[jax.Array, Any, bool]:
    """The ids without a class axis, which of them count, and whether `label` had that axis."""
    ids = checked_ids(label, shape[axis], "label", allow=ignore_index)
    axis %= len(shape)
    plain, kept = (*shape[:axis], *shape[axis + 1 :]), (*shape[:axis], 1, *shape[axis + 1 :])
    if ids.shape not in (plain, kept):
        raise ArgumentError(
            f"An input of shape {shape} needs labels of shape {plain} or {kept}, not {ids.shape}."
        )
    if ignore_index is None:
        return ids.reshape(plain), True, ids.shape == kept
    counted = jnp.asarray(label).astype(jnp.int32).reshape(plain) != ignore_index
    return ids.reshape(plain), counted, ids.shape == kept


def _soft_labels(label: ArrayLike, shape: tuple[int, ...], axis: int) -> jax.Array:
    if jnp.shape(label) != shape:
        raise ArgumentError(f"Soft labels need the input's shape, {shape}, not {jnp.shape(label)}.")
    return jnp.moveaxis(widened(label), axis, -1)


def _class_weights(weight: ArrayLike | None, classes: int) -> jax.Array:
    if weight is None:
        return jnp.ones(classes, jnp.float32)
    if (weight := widened(weight)).shape != (classes,):
        raise ArgumentError(f"weight needs one value per class, ({classes},), not {weight.shape}.")
    return weight


def _weighted(losses: jax.Array, shares: jax.Array, counted: Any, reduction: str) -> jax.Array:
    shares = jnp.where(counted, shares, 0)
    losses = jnp.where(counted, losses, 0) * shares
    if reduction != "mean":
        return reduced(losses, reduction)
    total = shares.sum()
    return losses.sum() / jnp.where(total == 0, 1, total)


def reduced(losses: jax.Array, reduction: str) -> jax.Array:
    """The mean or the sum of `losses`, or all of them."""
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    return losses if reduction == "none" else getattr(losses, reduction)()


def _same_shape(input: ArrayLike, label: ArrayLike) -> tuple[jax.Array, jax.Array]:
    input, label = widened(input), widened(label)
    # [n, 1] against [n] would broadcast to [n, n] and train on nonsense.
    pairs = zip(label.shape[::-1], input.shape[::-1], strict=False)
    if label.ndim > input.ndim or any(size not in (1, wanted) for size, wanted in pairs):
        raise ArgumentError(
            f"The input has shape {input.shape} but the label has shape {label.shape}. "
            "Reshape one to match the other."
        )
    return input, jnp.broadcast_to(label, input.shape)


def _probabilities(label: jax.Array) -> jax.Array:
    message = "Binary labels must be from 0 to 1. Map labels of -1 to 0."
    return _faults.spoiled(label, _faults.check((label < 0) | (label > 1), message))


def _bounded_log(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, -100, jnp.log(jnp.where(x == 0, 1, x)))


def _scaled(losses: jax.Array, weight: ArrayLike | None) -> jax.Array:
    return losses if weight is None else losses * jnp.broadcast_to(widened(weight), losses.shape)
