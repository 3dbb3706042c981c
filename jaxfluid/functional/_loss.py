"""Losses that compare two arrays element by element. All compute in float32."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._precision import widened


def mse_loss(input: ArrayLike, label: ArrayLike, reduction: str = "mean") -> jax.Array:
    """The squared difference of two arrays of one shape, in float32.

    `reduction` is "mean" or "sum" for a scalar, or "none" for a loss of the input's shape.
    """
    input, label = _same_shape(input, label)
    return reduced(jnp.square(input - label), reduction)


def square_error_cost(input: ArrayLike, label: ArrayLike) -> jax.Array:
    """Fluid's name for the unreduced `mse_loss`; both arguments and the result have one shape."""
    return mse_loss(input, label, "none")


def l1_loss(input: ArrayLike, label: ArrayLike, reduction: str = "mean") -> jax.Array:
    """The absolute difference of two arrays of one shape, reduced as by `mse_loss`."""
    input, label = _same_shape(input, label)
    error = input - label
    return reduced(error * jnp.sign(error), reduction)  # unlike abs, it has no slope at 0


def smooth_l1_loss(
    input: ArrayLike, label: ArrayLike, reduction: str = "mean", delta: float = 1.0
) -> jax.Array:
    """Huber's loss of the difference d: `d**2 / 2` within `delta`, then of slope `delta`.

    The arrays have one shape, and `reduction` is that of `mse_loss`.
    """
    input, label = _same_shape(input, label)
    size = jnp.abs(input - label)
    return reduced(jnp.where(size <= delta, size**2 / 2, delta * (size - delta / 2)), reduction)


def binary_cross_entropy(
    input: ArrayLike, label: ArrayLike, weight: ArrayLike | None = None, reduction: str = "mean"
) -> jax.Array:
    """The cross entropy of probabilities and labels of one shape, both from 0 to 1.

    Logarithms stop at -100, so a certain and wrong prediction has a finite loss. `weight`
    broadcasts to that shape, and `reduction` is that of `mse_loss`.
    """
    input, label = _same_shape(input, label)
    label = _probabilities(label)
    losses = -(label * _bounded_log(input) + (1 - label) * _bounded_log(1 - input))
    return reduced(_scaled(losses, weight), reduction)


def binary_cross_entropy_with_logits(
    logit: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> jax.Array:
    """`binary_cross_entropy` of `sigmoid(logit)`, with the same shapes.

    `pos_weight`, such as `[classes]` for logits `[..., classes]`, scales the positive term.
    """
    logit, label = _same_shape(logit, label)
    label = _probabilities(label)
    positive = _scaled(label * jax.nn.softplus(-logit), pos_weight)
    return reduced(_scaled(positive + (1 - label) * jax.nn.softplus(logit), weight), reduction)


def kl_div(
    input: ArrayLike, label: ArrayLike, reduction: str = "mean", log_target: bool = False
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
) -> jax.Array:
    """`max(0, margin - label * (input - other))`; `label` is 1 where `input` should be higher.

    The arrays have one shape, and `reduction` is that of `mse_loss`.
    """
    input, other = _same_shape(input, other)
    input, label = _same_shape(input, label)
    return reduced(jax.nn.relu(margin - label * (input - other)), reduction)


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
