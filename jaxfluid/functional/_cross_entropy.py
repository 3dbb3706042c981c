"""Losses and accuracy over class labels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._embedding import checked_ids
from jaxfluid.functional._loss import reduced
from jaxfluid.functional._precision import widened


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
    else:
        ids, counted, keep_axis = _hard_labels(label, jnp.shape(input), axis, ignore_index)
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
) -> jax.Array:
    """`cross_entropy` of log-probabilities `[batch, classes, ...]` and labels `[batch, ...]`."""
    x = jnp.moveaxis(widened(input), 1, -1)
    ids, counted, _ = _hard_labels(label, jnp.shape(input), 1, ignore_index)
    shares = jnp.take(_class_weights(weight, x.shape[-1]), ids, mode="fill")
    return _weighted(-_pick(x, ids), shares, counted, reduction)


def accuracy(input: ArrayLike, label: ArrayLike, k: int = 1) -> jax.Array:
    """The share of labels `[...]` or `[..., 1]` among the `k` best of scores `[..., classes]`.

    Of equal scores the lower class wins. A label whose score is NaN is a miss.
    """
    x = jnp.asarray(input)
    if not 1 <= k <= x.shape[-1]:
        raise ArgumentError(f"k must be from 1 to the number of classes, {x.shape[-1]}, got {k}.")
    ids, _, _ = _hard_labels(label, x.shape, -1, None)
    own = _pick(widened(x), ids)[..., None]
    earlier = jax.lax.broadcasted_iota(ids.dtype, x.shape, x.ndim - 1) < ids[..., None]
    hits = (jnp.where(earlier, x >= own, x > own).sum(-1) < k) & ~jnp.isnan(own[..., 0])
    return jnp.where(ids < x.shape[-1], hits, jnp.nan).mean()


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
    return _softmax_terms(logits, ids)[0]


@_softmax_loss.defjvp
def _softmax_loss_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # The backward pass is one loop over the logits; autodiff adds a scatter into a second copy.
    logits, ids = primals
    losses, exps, total = _softmax_terms(logits, ids)
    slopes = exps * (1 / total) - _one_hot(ids, logits.shape[-1])
    return losses, (slopes * tangents[0]).sum(-1)


def _softmax_terms(logits: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    exps = jnp.exp(logits - top)
    total = exps.sum(-1, keepdims=True)
    return jnp.log(total[..., 0]) + (top[..., 0] - _pick(logits, ids)), exps, total


def _pick(x: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, ids[..., None], -1, mode="fill", fill_value=0)[..., 0]


def _one_hot(ids: jax.Array, classes: int) -> jax.Array:
    return jax.nn.one_hot(ids, classes, dtype=jnp.float32)


def _hard_labels(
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
